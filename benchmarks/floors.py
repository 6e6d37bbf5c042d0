"""The least time that a graph could take: the weights that it must read, at the rate of a large copy."""

from collections.abc import Mapping

import torch

from benchmarks.engines import median_of
from recipec.runtime.bundle import Bundle
from recipec.schema.manifest import Entry

_LOOKUPS = ("embed", "embed_ngrams")  # they read a few rows of a table


def copy_rate() -> float:
    """Bytes read and written per second."""
    source = torch.randint(255, (4 << 30,), dtype=torch.uint8, device="cuda")
    target, (begin, end) = torch.empty_like(source), (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds() -> float:
        begin.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / 1000

    return 2 * len(source) / median_of(15, seconds)


def weight_bytes(bundle: Bundle, entry: Entry, experts_read: Mapping[str, float] | None = None) -> float:
    """`experts_read` gives the distinct experts behind each buffer of chosen ids; by default, one row's."""
    program = bundle.program(entry)
    sizes = {buffer.name: buffer.size for buffer in bundle.manifest.buffers if buffer.kind == "weight"}
    columns = {buffer.name: buffer.shape[-1] for buffer in program.buffers}
    total = 0.0
    for op in program.ops:
        share = float(op.name not in _LOOKUPS)
        if op.name == "expert_linear":
            share = (experts_read or columns)[op.reads["chosen"]] / int(op.attributes["experts"])
        total += share * sum(sizes.get(name, 0) for name in op.reads.values())
    return total
