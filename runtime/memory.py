"""How many pages fit, and so how long a context."""

from dataclasses import dataclass

from recipec.runtime.devices.base import Device
from recipec.schema.buffers import PAGE_TOKENS, Arena, pages_for
from recipec.schema.errors import DeviceError
from recipec.schema.manifest import Manifest

_MAX_SNAPSHOTS = 256
_SNAPSHOT_SHARE = 0.05  # of the budget, at most
_CACHED_CONTEXTS = 4  # the pool's largest size, as a multiple of what the slots can hold


@dataclass(frozen=True)
class MemoryPlan:
    blocks: dict[Arena, int]
    context: int  # tokens


def plan_memory(manifest: Manifest, budget: int, device: Device, prefix_cache: bool) -> MemoryPlan:
    """Takes the pages that full contexts in every slot and the prefix cache could use, or what the budget leaves."""
    serving, sizes = manifest.serving, manifest.arenas
    snapshots = min(_MAX_SNAPSHOTS, int(budget * _SNAPSHOT_SHARE) // sizes["carried"]) if prefix_cache else 0
    blocks: dict[Arena, int] = dict.fromkeys(sizes, 1)
    blocks |= {
        "slots": serving.concurrency,
        "carried": serving.concurrency + snapshots,
        "frames": device.depth,
        "pages": 0,
    }
    fixed = sum(size * blocks[arena] for arena, size in sizes.items())
    fitting = max(0, budget - fixed) // sizes["pages"]
    needed = 1 if serving.context_is_default else pages_for(serving.context)
    if fitting < needed:
        rows = {
            "weights": sizes["weights"],
            "scratch and results": sizes.get("scratch", 0) + sizes.get("results", 0),
            "requests and snapshots": sum(sizes[arena] * blocks[arena] for arena in ("slots", "carried", "frames")),
            f"KV pages for {needed * PAGE_TOKENS} tokens": sizes["pages"] * needed,
            "needed": fixed + sizes["pages"] * needed,
            "available": budget,
        }
        table = "\n".join(f"  {label:<32}{size / 2**20:>12,.1f} MiB" for label, size in rows.items())
        remedy = f"\nA capacities.context of {fitting * PAGE_TOKENS} would fit." if fitting else ""
        raise DeviceError(f"{manifest.name} does not fit on the {device.name}:\n{table}{remedy}")
    blocks["pages"] = min(
        fitting, serving.concurrency * pages_for(serving.context) * (_CACHED_CONTEXTS if prefix_cache else 1)
    )
    return MemoryPlan(blocks, min(serving.context, blocks["pages"] * PAGE_TOKENS))
