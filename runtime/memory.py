"""How many pages and snapshots fit, and so how long a context."""

from collections.abc import Mapping
from dataclasses import dataclass

from recipec.runtime.devices.base import Device
from recipec.schema.buffers import PAGE_TOKENS, Arena, pages_for
from recipec.schema.errors import DeviceError
from recipec.schema.manifest import Manifest, Serving

_MAX_SNAPSHOTS = 256
_SNAPSHOT_SHARE = 0.05  # of the budget, at most
_FEW_SNAPSHOTS = 8  # a recurrent model has no prefix cache without them, so it gets this many if it can
_RECURRENT_SHARES = 0.25, 0.5  # of the memory that is left over: for its snapshots, and at most for those few
_CACHED_CONTEXTS = 4  # the pool's largest size, as a multiple of what the slots can hold


@dataclass(frozen=True)
class MemoryPlan:
    blocks: dict[Arena, int]
    context: int  # tokens


def plan_memory(manifest: Manifest, budget: int, device: Device, prefix_cache: bool) -> MemoryPlan:
    """Takes the pages that full contexts in every slot and the prefix cache could use, or what the budget leaves."""
    serving = manifest.serving
    sizes = {arena: size for arena, size in manifest.arenas.items() if arena != "host" or device.is_host}
    blocks: dict[Arena, int] = dict.fromkeys(manifest.arenas, 1)
    blocks |= {"slots": serving.concurrency, "carried": serving.concurrency, "frames": device.depth}
    blocks["pages"] = needed = 1 if serving.context_is_default else pages_for(serving.context)
    if prefix_cache and serving.recurrent:
        blocks["carried"] += serving.concurrency  # the spares
        blocks["carried"] += _recurrent_snapshots(max(0, budget - _total(sizes, blocks)), sizes["carried"])
    elif prefix_cache:
        blocks["carried"] += min(_MAX_SNAPSHOTS, int(budget * _SNAPSHOT_SHARE) // sizes["carried"])
    fitting = max(0, budget - _total(sizes, blocks | {"pages": 0})) // sizes["pages"]
    if fitting < needed:
        table = _table(serving, sizes, blocks, budget)
        remedy = f"\nA capacities.context of {fitting * PAGE_TOKENS} would fit." if fitting else ""
        raise DeviceError(f"{manifest.name} does not fit on the {device.name}:\n{table}{remedy}")
    blocks["pages"] = min(
        fitting, serving.concurrency * pages_for(serving.context) * (_CACHED_CONTEXTS if prefix_cache else 1)
    )
    return MemoryPlan(blocks, min(serving.context, blocks["pages"] * PAGE_TOKENS))


def _recurrent_snapshots(left: int, size: int) -> int:
    usual, most = (int(left * share) // size for share in _RECURRENT_SHARES)
    return min(max(usual, _FEW_SNAPSHOTS), most, _MAX_SNAPSHOTS)


def _total(sizes: Mapping[Arena, int], blocks: Mapping[Arena, int]) -> int:
    return sum(size * blocks[arena] for arena, size in sizes.items())


def _table(serving: Serving, sizes: Mapping[Arena, int], blocks: Mapping[Arena, int], budget: int) -> str:
    def taken(*arenas: Arena) -> int:
        return sum(sizes[arena] * blocks[arena] for arena in arenas if arena in sizes)

    copies = (blocks["carried"] - serving.concurrency) * sizes["carried"]
    rows = {
        "weights": taken("weights", "host"),
        "scratch and results": taken("scratch", "results"),
        f"state of {serving.concurrency} requests": taken("slots", "carried", "frames") - copies,
        "spares and snapshots" if serving.recurrent else "snapshots": copies,
        f"KV pages for {blocks['pages'] * PAGE_TOKENS} tokens": taken("pages"),
        "needed": _total(sizes, blocks),
        "available": budget,
    }
    return "\n".join(f"  {label:<32}{size / 2**20:>12,.1f} MiB" for label, size in rows.items())
