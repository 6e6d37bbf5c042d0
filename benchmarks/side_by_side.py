"""A bundle's costliest matmuls and its prompt attention beside other libraries'.

A round's matmuls wait for memory, and are timed in their graphs. A prompt's kernels run at the GPU's power limit, so
their clock would depend on their neighbours. Each of those is sustained alone, as its peers are.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import libraries
from benchmarks.floors import sustained_seconds
from benchmarks.libraries import Heads, Weight
from benchmarks.pieces import pausing
from benchmarks.profile_ops import Cost
from benchmarks.steady import SteadyEngine
from recipec.codegen.kernels.matmul.multiply import matmul_of
from recipec.runtime.bundle import Bundle
from recipec.schema.buffers import Buffer
from recipec.schema.layouts import LAYOUTS
from recipec.schema.manifest import Entry
from recipec.schema.program import Op
from recipec.tools.bench.arms import part_of

COLUMNS = ("Kernel", "Rows", "Ours, us", "Peer", "Its us", "Ours / its")
_COSTLIEST = 5  # a dense layer's four matmuls, and the head


Rounds = dict[Weight, dict[int, list[float]]]  # by shape and rows: the microseconds of each of the target's matmuls


@dataclass(frozen=True)
class Prompt:
    """Microseconds of one of the target's ops of each shape, with all its launches."""

    tokens: int
    chunk: int  # rows
    matmuls: dict[Weight, float]  # of a chunk
    attention: dict[Heads, float]  # of all chunks, in a layer that sees the whole prompt


def in_rounds(bundle: Bundle, graphs: dict[Entry, list[Cost]]) -> Rounds:
    matmuls = defaultdict[Weight, dict[int, list[float]]](dict)
    for entry, costs in graphs.items():
        totals = Counter[int]()
        for cost in costs:
            totals[cost.op] += statistics.median(cost.microseconds)
        for index, weight, rows in _matmuls(bundle, entry):
            matmuls[weight].setdefault(rows, []).append(totals[index])
    return dict(matmuls)


def in_prompt(engine: SteadyEngine, prefill: Entry, tokens: int) -> Prompt:
    """Each op is repeated on the inputs that it has in a prompt of so many tokens."""
    bundle, device, program = engine.bundle, engine.device, engine.bundle.program(prefill)
    matmuls, attention = defaultdict[Weight, list[int]](list), dict[Heads, int]()
    for index, weight, rows in _matmuls(bundle, prefill):
        if rows == prefill.width:  # and not the head, for which only a prompt's last chunk has a row
            matmuls[weight].append(index)
    for index, op, buffers in _target_ops(bundle, prefill, "attention"):
        *_, keys, _, size = buffers["cache"].shape
        if "window" not in op.attributes and size <= libraries.WIDEST_HEAD:
            attention[Heads(buffers["queries"].shape[1] // size, keys, size)] = index
    typical = {weight: statistics.median_low(ops) for weight, ops in matmuls.items()}  # the outer layers fuse less
    totals = Counter[int]()
    for index in (timed := [*typical.values(), *attention.values()]):
        device.load(part_of(program, f"op {index}", [other == index for other in range(len(program.ops))]))

    def sustain(index: int) -> None:
        if index in attention.values() or index not in totals:
            totals[index] += 1e6 * sustained_seconds(partial(device.launch, f"op {index}", 0), partial(device.wait, 0))

    with pausing(device, program, timed, sustain):
        engine.time_prefill(prefill, tokens)
    by_weight = {weight: totals[index] for weight, index in typical.items()}
    return Prompt(tokens, prefill.width, by_weight, {heads: totals[index] for heads, index in attention.items()})


def report(rounds: Rounds, prompt: Prompt) -> None:
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    blas, attends = ("cuBLAS, BF16", "cuDNN") if torch.cuda.is_available() else ("torch, BF16", "torch")
    for weight, by_rows in sorted(rounds.items(), key=lambda item: -sum(item[1][min(item[1])]))[:_COSTLIEST]:
        kernel = f"{weight.outputs} x {weight.inputs}, {LAYOUTS[weight.layout].title}"
        for peer, make in (("Humming", libraries.humming_products), (blas, libraries.blas_products)):
            if not (products := make(weight)):
                continue
            for rows, each in sorted(by_rows.items()):
                theirs = libraries.round_microseconds(products, rows, weight.inputs)
                _print_row(kernel, rows, statistics.fmean(each), peer, theirs)
            if weight in prompt.matmuls:
                theirs = libraries.prompt_microseconds(products[0], prompt.chunk, weight.inputs)
                _print_row(kernel, prompt.chunk, prompt.matmuls[weight], peer, theirs)
    for heads, ours in prompt.attention.items():
        kernel = f"attention, {heads.queries} and {heads.keys} heads of {heads.size}"
        theirs = libraries.attention_microseconds(heads, prompt.tokens)
        _print_row(kernel, prompt.tokens, ours, attends, theirs)
    torch.cuda.empty_cache()  # the engines allocate from the driver


def _print_row(kernel: str, rows: int, ours: float, peer: str, theirs: float) -> None:
    print(f"| {kernel} | {rows:,} | {ours:,.1f} | {peer} | {theirs:,.1f} | {ours / theirs:.2f} |", flush=True)


def _matmuls(bundle: Bundle, entry: Entry) -> Iterator[tuple[int, Weight, int]]:
    """The index, the shape and the rows of each."""
    for index, op, buffers in _target_ops(bundle, entry, "linear"):
        if "sections" not in op.attributes:
            shape = matmul_of(op, buffers)
            yield index, Weight(shape.outputs, shape.inputs, shape.layout), shape.rows


def _target_ops(bundle: Bundle, entry: Entry, name: str) -> list[tuple[int, Op, dict[str, Buffer]]]:
    """Those of one name, each with its index and its buffers by parameter."""
    program = bundle.program(entry)
    buffers = {buffer.name: buffer for buffer in (*bundle.manifest.buffers, *program.buffers)}
    return [
        (index, op, {parameter: buffers[own] for parameter, own in op.buffers.items()})
        for index, op in enumerate(program.ops)
        if op.name == name and op.phase == "verify"
    ]
