"""How many pages fit, and so how long a context."""

from dataclasses import dataclass

from recipec.schema.buffers import FRAMES, PAGE_TOKENS, Arena, pages_for
from recipec.schema.errors import DeviceError
from recipec.schema.manifest import Manifest


@dataclass(frozen=True)
class MemoryPlan:
    blocks: dict[Arena, int]
    context: int  # tokens


def plan_memory(manifest: Manifest, budget: int, device: str) -> MemoryPlan:
    """Takes the pages that full contexts in every slot would need, or as many as the budget leaves."""
    serving, sizes = manifest.serving, manifest.arenas
    blocks: dict[Arena, int] = dict.fromkeys(sizes, 1)
    blocks |= {"slots": serving.concurrency, "frames": FRAMES, "pages": 0}
    fixed = sum(size * blocks[arena] for arena, size in sizes.items())
    fitting = max(0, budget - fixed) // sizes["pages"]
    needed = 1 if serving.context_is_default else pages_for(serving.context)
    if fitting < needed:
        rows = {
            "weights": sizes["weights"],
            "scratch and results": sizes.get("scratch", 0) + sizes.get("results", 0),
            f"state of {serving.concurrency} requests": sizes["slots"] * serving.concurrency,
            f"KV pages for {needed * PAGE_TOKENS} tokens": sizes["pages"] * needed,
            "needed": fixed + sizes["pages"] * needed,
            "available": budget,
        }
        table = "\n".join(f"  {label:<32}{size / 2**20:>12,.1f} MiB" for label, size in rows.items())
        remedy = f"\nA capacities.context of {fitting * PAGE_TOKENS} would fit." if fitting else ""
        raise DeviceError(f"{manifest.name} does not fit on the {device}:\n{table}{remedy}")
    blocks["pages"] = min(fitting, serving.concurrency * pages_for(serving.context))
    return MemoryPlan(blocks, min(serving.context, blocks["pages"] * PAGE_TOKENS))
