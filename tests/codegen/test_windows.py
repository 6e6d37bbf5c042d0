"""Window attention, its selector and Engram. `deepseek/test_golden.py` holds their ops to the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from recipec import ops
from recipec.codegen.tuning import attention_tiles
from recipec.compiler.ir.rows import Lanes
from recipec.compiler.layers.windows import Reach, WindowLayers, WindowShape
from recipec.compiler.models.deepseek import engram
from recipec.compiler.models.deepseek.engram import EngramShape, add_engram
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.ops.attention.rounding import ROUNDINGS
from recipec.schema import records
from recipec.schema.buffers import PAGE_TOKENS, pages_for
from tests.support.kernels.matrices import declare, small_float
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case, needs_gpu
from tests.support.kernels.rows import given_rows, keep, rows_at

TINY = WindowShape(4, 64, 32, 2, 32, 8, 16, 32, 6, 3, 4, rounds_caches=True)
ODD = WindowShape(19, 96, 40, 1, 8, 5, 3, 96, 5, 3, 3, rounds_caches=False)  # two tiles of heads, and every size padded
# Of the many values at this size, one would lie near a tie, and round the other way.
REAL = WindowShape(64, 512, 1280, 8, 1024, 128, 32, 128, 512, 2048, 8, rounds_caches=False)
EIGHTH = replace(REAL, heads=8, output_groups=1)  # of one rank
STACK = (Reach(), Reach(2, True, True), Reach(1, True, True, nominates=True), Reach(1, selects=True))
MIXED = (Lanes(1, 1), Lanes(1, 64, prompt=True))


def give_weights(case, shape, reaches, context, slots):
    """A matmul's weight only has to say how many outputs it has, since `skip_matmuls` invents those."""
    case.given(records.PAGE_TABLE, torch.zeros(slots, pages_for(context), dtype=torch.int32), "slots")
    case.given(records.TEXT, torch.zeros(slots, context + 1, dtype=torch.int32), "slots")
    rotary = {512: 64, 96: 12, 64: 16}[shape.head_size]
    for name, theta in (("rope_frequencies", 1e4), ("far_frequencies", 1.6e5)):
        case.given(f"net.{name}", theta ** -(torch.arange(0, rotary, 2) / rotary), dtype="float32")
    for index, reach in enumerate(reaches):
        outputs = {
            "latents": shape.query_rank + shape.head_size,
            "queries": shape.heads * shape.head_size + reach.selects * shape.selector_heads * shape.selector_head_size,
            "compressor": reach.compresses * min(reach.group, 2) * shape.head_size + shape.selector_heads,
            "selector_k": shape.selector_head_size,
            "o_down": 1,
            "o": 1,
        }
        for name, size in outputs.items():
            case.given(f"net.{index}.{name}", torch.zeros(size, 1))
        norms = {"q": shape.query_rank, "kv": shape.head_size, "compressed": shape.head_size}
        for name, size in (norms | {"selector_k": shape.selector_head_size}).items():
            case.given(f"net.{index}.{name}_norm", 1 + case.noise(size, scale=0.2))
        case.given(f"net.{index}.sink", case.noise(shape.heads, scale=3), dtype="float32")


def skip_matmuls(case, live):
    """Noise stands for their outputs. A row gets the same noise whatever follows it."""
    matmuls = [op for op in case.graph.ops if op.name == "linear"]
    case.graph.ops = [op for op in case.graph.ops if op.name != "linear"]
    for seed, op in enumerate(matmuls):
        out = case.graph.buffers.pop(op.writes["out"])
        values = torch.full(out.shape, torch.nan)
        values[:live] = torch.from_numpy(np.random.default_rng(seed).normal(0, 2, (live, out.shape[1])))
        case.given(out.name, values, dtype=out.dtype)


def invent_history(case, lanes):
    """Noise in all that each lane's request would have stored before it, and poison elsewhere. Slot i is lane i's."""
    graph, needs = case.graph, [pages_for(lane[1] + lane[2]) if lane else 0 for lane in lanes]
    pages = torch.randperm(sum(needs), generator=case.generator).split(needs)
    table = torch.zeros(len(lanes), *graph[records.PAGE_TABLE].shape, dtype=torch.int32)
    for state in [buffer for buffer in graph.storage.buffers.values() if buffer.arena in ("pages", "recurrent")]:
        values = torch.full((sum(needs) if state.arena == "pages" else len(lanes), *state.shape), torch.nan)
        for slot, position, _ in filter(None, lanes):
            table[slot, : needs[slot]], past = pages[slot], torch.arange(position)
            if state.arena == "pages":
                group = PAGE_TOKENS // state.shape[0]
                closing = past[group - 1 :: group]
                places = pages[slot][closing // PAGE_TOKENS], closing % PAGE_TOKENS // group
                values[places] = case.noise(len(closing), state.shape[1])
            else:
                layers, entries, columns = state.shape
                recent = past[records.MAX_WIDTH - entries :]
                values[slot, :, recent % entries] = case.noise(layers, len(recent), columns)
        case.given(state.name, values, state.arena, state.dtype)
    case.given(records.PAGE_TABLE, table, "slots")


def attended(case, shape, reaches, layout, lanes, block=False):
    """Each layer's output of attention."""
    give_weights(case, shape, reaches, max(lane[1] + lane[2] for lane in lanes if lane), len(lanes))
    net, _ = rows_at(case, "step", layout, lanes)
    layers, x = WindowLayers(net, shape, len(reaches), 1e-20, block), net.scratch("unread", 1)
    for index, reach in enumerate(reaches):
        layers(net.within(str(index)), reach, x)
    skip_matmuls(case, sum(lane[2] for lane in lanes if lane))
    invent_history(case, lanes)
    fuse_attention(case.graph)
    names = dict.fromkeys(op.writes["out"] for op in case.graph.ops if op.name == "attend_window")
    return [keep(case, case.graph[name]) for name in names]


@pytest.mark.slow(but=["interpreter-shape2-reaches2-layout2-lanes2"])
@pytest.mark.gpu_tier("gpu-bfloat16-shape0-*", "gpu-bfloat16-shape1-*")
@pytest.mark.parametrize(
    ("shape", "reaches", "layout", "lanes"),
    [
        (TINY, STACK, (Lanes(3, 3),), [(0, 11, 3), None, (2, 127, 2)]),  # rows on both sides of every budget
        (ODD, STACK[2:], MIXED, [(0, 0, 1), (1, 62, 3)]),
        (TINY, STACK[1:2], MIXED[1:], [(0, 3, 18)]),  # the rings wrap
        (REAL, STACK, (Lanes(2, 8),), [(0, 1022, 8), (1, 17001, 3)]),
        (REAL, STACK, MIXED, [(0, 100, 1), (1, 16370, 40)]),
        (EIGHTH, STACK[:2], (Lanes(1, 1), Lanes(1, 192, prompt=True)), [(0, 3001, 1), (1, 0, 150)]),
    ],
)
def test_kernels(backend, shape, reaches, layout, lanes):
    case, live = Case(backend), sum(lane[2] for lane in lanes if lane)
    needs_gpu(case, shape.head_size > 100)
    outs = attended(case, shape, reaches, layout, lanes)
    for result in map(case.check(), outs):
        assert result[:live].isfinite().all()
        assert result[live:].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_round_merges_its_own_kv_splits(backend, monkeypatch):
    """Of two splits, one takes a second page's worth of entries."""
    monkeypatch.setattr(attention_tiles, "_CHOSEN_SPLITS", 2)
    shape = WindowShape(18, 64, 32, 2, 32, 70, 2, 32, 80, 3, 4, rounds_caches=False)
    test_kernels(backend, shape, STACK[:2], (Lanes(3, 2),), [(0, 11, 2), None, (2, 200, 1)])
    test_a_block_sees_the_window_and_leaves_it(backend, shape, 3)


@pytest.mark.gpu_tier("gpu-bfloat16-shape0-3")
@pytest.mark.parametrize(("shape", "size"), [(TINY, 3), (REAL, 7)])
def test_a_block_sees_the_window_and_leaves_it(backend, shape, size):
    case = Case(backend)
    needs_gpu(case, shape.head_size > 100)
    [out] = attended(case, shape, STACK[:1], (Lanes(3, size),), [(0, 5, size), None, (2, 300, size)], block=True)
    before, view = case._given[case.graph["net.windows"]], case.check()
    assert view(out)[: 2 * size].isfinite().all()
    assert torch.equal(view(case.graph["net.windows"]).isnan(), before.isnan())


@pytest.mark.gpu_tier("gpu-bfloat16")
def test_a_row_has_the_same_bits_at_every_batch_and_width(backend):
    results = []
    for layout, rows in (((Lanes(2, 1),), 1), ((Lanes(2, 8),), 7), (MIXED, 1)):
        case = Case(backend)
        needs_gpu(case, True)
        outs = attended(case, replace(REAL, rounds_caches=True), STACK, layout, [(0, 16401, rows), None])
        results.append(torch.cat([result[:1] for result in map(case.check(kernels_only=True), outs)]))
    assert all(torch.equal(other, results[0]) for other in results[1:])


@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_rounding_gives_the_nearest_code_and_ties_go_to_the_even_one(backend, name):
    """Every run holds the largest code, so its scale is the power of two by which its row was multiplied."""
    bits, run = (4, 3) if name == "mxfp8" else (2, 1), ROUNDINGS[name].run
    codes = small_float(np.arange(127 if name == "mxfp8" else 8), *bits)
    low, high, gaps = codes[:-1], codes[1:], np.diff(codes)
    given = np.concatenate([low + gaps * share for share in (0, 3 / 8, 1 / 2, 5 / 8)])
    nearest = np.concatenate([low, low, np.where(np.arange(len(low)) % 2, high, low), high])

    def rows(values):
        runs = np.resize(values, (512 // run + 1, run - 1))
        row = np.pad(runs, ((0, 0), (1, 0)), constant_values=codes[-1]).flatten()
        return torch.from_numpy(row * np.array([[1], [-(2**-5)], [8], [0]])).float()

    case, x = Case(backend), rows(given)
    out = case.graph.result("out", x.shape, case.dtype)
    still = case.given("angles", torch.tensor([[1.0, 0.0]] * 4), dtype="float32")
    operands = {"x": given_rows(case, "x", x, 4), "angles": still, "count": case.given("count", [4]), "out": out}
    case.graph.emit(ops.attention.windows.rope_latents, size=32 if run == 32 else 16, rounding=name, **operands)
    assert torch.equal(case.check()(out).float(), rows(nearest))
    assert torch.equal(case.check(kernels_only=True)(out).float(), rows(nearest))


@pytest.mark.gpu_tier("gpu-bfloat16-40-2-32")
@pytest.mark.parametrize(("hidden", "heads", "size"), [(40, 2, 32), (5120, 8, 256)])
def test_engram(backend, hidden, heads, size):
    case, shape = Case(backend), EngramShape(4, heads, size, pad=2, classes=99092, token_classes=())
    needs_gpu(case, hidden > 100)
    text = torch.randint(9, (2, 80), generator=case.generator)  # the pad token is among them
    case.given(records.TEXT, text, "slots")
    primes = torch.arange(shape.heads) + 41
    hashing = {"primes": primes, "offsets": primes.cumsum(0) - primes, "token_map": 99091 - torch.arange(9) // 2}
    for name, values in (hashing | {"multipliers": engram.multipliers(1, 4, shape.classes)}).items():
        case.given(f"net.{name}", values, dtype="int64")
    declare(case, "table", "mxfp8", int(primes.sum()), size)
    case.given("net.key_value", torch.zeros(5 * hidden, 1))
    for name in ("key_norm", "query_norm"):
        case.given(f"net.{name}", 1 + case.noise(4, hidden, scale=0.2), dtype="float32")
    net, _ = rows_at(case, "step", (Lanes(2, 4),), [(0, 0, 4), (1, 70, 2)])
    out = keep(case, add_engram(net, given_rows(case, "x", case.noise(6, 4 * hidden), 8), shape, 1e-20))
    skip_matmuls(case, 6)
    assert case.check()(out)[:6].isfinite().all()
