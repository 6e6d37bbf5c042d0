"""A bundle's costliest matmuls and its prompt attention, as they run in its graphs, beside other libraries'."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from benchmarks import libraries
from benchmarks.libraries import Heads, Weight
from benchmarks.profile_ops import Cost
from recipec.codegen.kernels.matmul.multiply import matmul_of
from recipec.runtime.bundle import Bundle
from recipec.schema.buffers import Buffer
from recipec.schema.layouts import LAYOUTS
from recipec.schema.manifest import Entry
from recipec.schema.program import Op

COLUMNS = ("Kernel", "Rows", "Ours, us", "Peer", "Its us", "Ours / its")
_COSTLIEST = 5  # a dense layer's four matmuls, and the head


@dataclass(frozen=True)
class Ours:
    """Microseconds of each of the target's ops, with all their launches, by shape."""

    matmuls: dict[Weight, dict[int, list[float]]]  # and then by rows
    attention: dict[Heads, list[float]]  # over a whole prompt, in layers that see all of it
    prompt_tokens: int


def ours(bundle: Bundle, graphs: dict[Entry, list[Cost]], prefill: Entry, tokens: int) -> Ours:
    """The replays of `prefill` are the chunks of one prompt of so many tokens."""
    replays, chunks = len(graphs[prefill][0].microseconds), math.ceil(tokens / prefill.width)
    if replays != chunks:
        raise RuntimeError(f"the profiler saw {replays} of the prompt's {chunks} chunks")
    matmuls, attention = defaultdict[Weight, dict[int, list[float]]](dict), defaultdict[Heads, list[float]](list)
    for entry, costs in graphs.items():
        for op, buffers, microseconds in _target_ops(bundle, entry, costs, "linear", statistics.median):
            shape = matmul_of(op, buffers)
            # Only a prompt's last chunk has a row for the head.
            if "sections" not in op.attributes and (entry != prefill or shape.rows == prefill.width):
                by_rows = matmuls[Weight(shape.outputs, shape.inputs, shape.layout)]
                by_rows.setdefault(shape.rows, []).append(microseconds)
    for op, buffers, microseconds in _target_ops(bundle, prefill, graphs[prefill], "attention", sum):
        *_, keys, _, size = buffers["cache"].shape
        if "window" not in op.attributes and size <= libraries.WIDEST_HEAD:
            attention[Heads(buffers["queries"].shape[1] // size, keys, size)].append(microseconds)
    return Ours(dict(matmuls), dict(attention), tokens)


def report(own: Ours) -> None:
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    on_gpu = torch.cuda.is_available()
    for weight, by_rows in sorted(own.matmuls.items(), key=lambda item: -sum(item[1][min(item[1])]))[:_COSTLIEST]:
        counts = sorted(by_rows)
        peers = {"Humming": libraries.humming_microseconds(weight, counts)}
        peers["cuBLAS, BF16" if on_gpu else "torch, BF16"] = libraries.blas_microseconds(weight, counts)
        for peer, times in peers.items():
            for rows, theirs in zip(counts, times, strict=True) if times else ():
                _print_row(
                    f"{weight.outputs} x {weight.inputs}, {LAYOUTS[weight.layout].title}",
                    rows,
                    by_rows[rows],
                    peer,
                    theirs,
                )
    for heads, each in own.attention.items():
        theirs = libraries.attention_microseconds(heads, own.prompt_tokens)
        kernel = f"attention, {heads.queries} and {heads.keys} heads of {heads.size}"
        _print_row(kernel, own.prompt_tokens, each, "cuDNN" if on_gpu else "torch", theirs)
    torch.cuda.empty_cache()  # the engines allocate from the driver


def _print_row(kernel: str, rows: int, each: list[float], peer: str, theirs: float) -> None:
    mean = statistics.fmean(each)
    print(f"| {kernel} | {rows:,} | {mean:,.1f} | {peer} | {theirs:,.1f} | {mean / theirs:.2f} |", flush=True)


def _target_ops(
    bundle: Bundle, entry: Entry, costs: list[Cost], name: str, over_replays: Callable[[Sequence[float]], float]
) -> list[tuple[Op, dict[str, Buffer], float]]:
    """Those of one name, each with its buffers by parameter and its microseconds."""
    program, totals = bundle.program(entry), Counter[int]()
    buffers = {buffer.name: buffer for buffer in (*bundle.manifest.buffers, *program.buffers)}
    for cost in costs:
        totals[cost.op] += over_replays(cost.microseconds)
    return [
        (op, {parameter: buffers[own] for parameter, own in op.buffers.items()}, totals[index])
        for index, op in enumerate(program.ops)
        if op.name == name and op.phase == "verify"
    ]
