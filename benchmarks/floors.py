"""The least time that a graph could take: the bytes that it must read, at the rate of a large copy."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from benchmarks.engines import median_of, torch_device
from recipec.runtime.bundle import Bundle
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.manifest import Entry

_LOOKUPS = ("embed", "embed_ngrams")  # they read a few rows of a table
_BY_EXPERT = ("weight", "scales", "factors", "order", "bias")  # operands of which each expert has a share
_COPIED_BYTES = {"cuda": 4 << 30, "cpu": 256 << 20}  # several times any cache
_SUSTAINED_BATCHES = {"cuda": 30, "cpu": 1}
_BATCH_SECONDS = 0.02


def copy_rate() -> float:
    """Bytes read and written per second. It is printed too, with the device's name."""
    device = torch_device()
    source = torch.randint(255, (_COPIED_BYTES[device],), dtype=torch.uint8, device=device)
    rate = 2 * len(source) / device_seconds(partial(torch.empty_like(source).copy_, source))
    del source
    torch.cuda.empty_cache()  # the engines allocate from the driver
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, device copy: {rate / 1e9:,.0f} GB/s", flush=True)
    return rate


def device_seconds(work: Callable[[], object], runs: int = 15) -> float:
    """The median for something that torch does, on the device's own clock."""

    def on_host() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def on_gpu() -> float:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        work()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / 1000

    return median_of(runs, on_gpu if torch_device() == "cuda" else on_host)


def sustained_seconds(work: Callable[[], object], finish: Callable[[], object]) -> float:
    """The median for work that runs back to back, for long enough that a GPU's power limit sets its clock.

    An H100 runs a large matmul a tenth quicker for its first 50 ms. `finish` waits for all that has been started.
    """

    def batch(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            work()
        finish()
        return (time.perf_counter() - began) / count

    count = math.ceil(_BATCH_SECONDS / median_of(1, partial(batch, 1)))
    return statistics.median(batch(count) for _ in range(_SUSTAINED_BATCHES[torch_device()]))


def weight_bytes(bundle: Bundle, entry: Entry, experts_read: Mapping[str, float] | None = None) -> float:
    """`experts_read` gives the distinct experts behind each buffer of chosen ids; by default, one row's."""
    program = bundle.program(entry)
    sizes = {buffer.name: buffer.size for buffer in bundle.manifest.buffers if buffer.kind == "weight"}
    columns = {buffer.name: buffer.shape[-1] for buffer in program.buffers}
    total = 0.0
    for op in program.ops:
        total += (op.name not in _LOOKUPS) * sum(sizes.get(name, 0) for name in op.reads.values())
        if "experts" in op.attributes and "weight" in op.reads:
            unread = 1 - (experts_read or columns)[op.buffers["chosen"]] / int(op.attributes["experts"])
            total -= unread * sum(sizes.get(op.reads.get(operand, ""), 0) for operand in _BY_EXPERT)
    return total


def cache_bytes(bundle: Bundle, entry: Entry, tokens: float) -> float:
    """The keys and values that a round of dense attention reads, if its lanes have so many tokens together."""
    buffers, total = {buffer.name: buffer for buffer in bundle.manifest.buffers}, 0.0
    for op in bundle.program(entry).ops:
        if op.name in ("attention", "rope_attention"):
            cache, seen = buffers[op.reads["cache"]], entry.batch * float(op.attributes.get("window", math.inf))
            total += min(tokens, seen) * cache.size / math.prod(cache.shape[:-4]) / PAGE_TOKENS
    return total
