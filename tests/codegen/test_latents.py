"""The kernels of latent attention and its selector. `models/test_hybrids.py` holds their ops to transformers."""

import pytest
import torch

from recipec.compiler.ir.rows import Lanes
from recipec.compiler.layers.attention import LatentShape, latent_attention, store_latents
from recipec.compiler.layers.selection import PoolingSelector, SelectorShape
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.schema import records
from recipec.schema.buffers import PAGE_TOKENS, pages_for
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case, needs_gpu
from tests.support.kernels.rows import given_rows, keep, rows_at, rows_of

TINY = (LatentShape(4, 32, 32, 16, 16), SelectorShape(32, 16, 4, 8))
ODD = (LatentShape(19, 40, 72, 24, 20), SelectorShape(3, 24, 2, 5))  # two tiles of heads, and every size padded
REAL = (LatentShape(64, 1536, 512, 256, 256), SelectorShape(32, 128, 4, 512))
EIGHTH = (LatentShape(8, 1536, 512, 256, 256), REAL[1])  # of one rank


def invent_history(case, shape, selector, lanes, shift):
    """Noise in all that each lane's request would have stored before it, and poison elsewhere. Slot i is lane i's."""
    context = max(position + rows for _, position, rows in filter(None, lanes))
    table = torch.randperm(len(lanes) * pages_for(context), generator=case.generator).view(len(lanes), -1)
    cache = torch.full((table.numel(), 1, 1, PAGE_TOKENS, shape.rank), torch.nan)
    keys = torch.full((table.numel(), PAGE_TOKENS // selector.group, selector.head_size), torch.nan)
    ring = torch.full((len(lanes), 1, selector.group + records.MAX_WIDTH, 2 * selector.head_size), torch.nan)
    for slot, position, _ in filter(None, lanes):
        past = torch.arange(position)[shift:]
        closing, recent = past[selector.group - 1 :: selector.group], past[1 - selector.group :]
        cache[table[slot, past // PAGE_TOKENS], 0, 0, past % PAGE_TOKENS] = case.noise(len(past), shape.rank)
        places = table[slot, closing // PAGE_TOKENS], closing % PAGE_TOKENS // selector.group
        keys[places] = case.noise(len(closing), selector.head_size)
        ring[slot, 0, recent % ring.shape[2]] = case.noise(len(recent), ring.shape[3])
    case.given(records.PAGE_TABLE, table, "slots")
    case.given(records.TEXT, torch.zeros(len(lanes), context + 1, dtype=torch.int32), "slots")
    case.given("net.kv", cache, "pages")
    case.given("net.compressed_keys", keys, "pages")
    case.given("net.raw_keys", ring, "recurrent")


@pytest.mark.slow(but=["interpreter-geometry0-*"])
@pytest.mark.gpu_tier("gpu-bfloat16-geometry0-*", "gpu-bfloat16-geometry1-*")
@pytest.mark.parametrize(
    ("geometry", "shift", "layout", "lanes"),
    [
        (TINY, 0, (Lanes(3, 8),), [(0, 33, 6), None, (2, 262, 2)]),  # rows on both sides of the budget
        (ODD, 1, (Lanes(1, 1), Lanes(1, 64, prompt=True)), [(0, 127, 1), (1, 0, 14)]),  # the ring wraps
        (REAL, 0, (Lanes(2, 8),), [(0, 2047, 8), (1, 70001, 3)]),
        (REAL, 1, (Lanes(1, 1), Lanes(1, 64, prompt=True)), [(0, 5000, 1), (1, 2030, 40)]),
        (EIGHTH, 0, (Lanes(1, 1), Lanes(1, 64, prompt=True)), [(0, 3000, 1), (1, 0, 20)]),
    ],
)
def test_kernels(backend, geometry, shift, layout, lanes):
    case, (shape, selector) = Case(backend), geometry
    needs_gpu(case, shape.rank > 100)
    invent_history(case, shape, selector, lanes, shift)
    sizes = {"q_norm": shape.query_rank, "kv_norm": shape.rank, "selector_k_norm": selector.head_size}
    for name, size in sizes.items():
        case.given(f"net.{name}", 1 + case.noise(size, scale=0.2))
    case.given("net.selector_k_bias", case.noise(selector.head_size, scale=0.2), dtype="float32")
    case.given("net.selector_places", case.noise(selector.group, selector.head_size))
    for name, rows in (("keys", shape.key_size), ("values", shape.value_size)):
        case.given(f"net.{name}", case.noise(shape.heads * rows, shape.rank, scale=shape.rank**-0.5))

    net, _ = rows_at(case, "step", layout, lanes)
    live, capacity = sum(lane[2] for lane in lanes if lane), net.rows.capacity
    columns = shape.query_rank + shape.rank + 2 * selector.head_size + selector.heads
    projected = given_rows(case, "projected", case.noise(live, columns), capacity)
    columns = shape.heads * shape.key_size + selector.heads * selector.head_size
    queries = given_rows(case, "queries", case.noise(live, columns, scale=2), capacity)
    store_latents(net, projected, shape, 1e-5)
    selection = PoolingSelector(net, selector, 1, shift)(net, projected, queries)
    out = keep(case, latent_attention(net, queries, shape, selection))
    fuse_attention(case.graph)
    result = case.check()(out)
    assert result[:live].isfinite().all()
    assert result[live:].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_round_merges_its_own_kv_splits(backend):
    test_kernels(backend, (ODD[0], SelectorShape(3, 24, 2, 40)), 1, (Lanes(2, 2),), [(0, 0, 2), (1, 127, 1)])


@pytest.mark.gpu_tier("gpu-bfloat16-True")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_matmul_by_head_gives_a_row_the_same_bits_in_every_tile(backend, transposed):
    case = Case(backend)
    needs_gpu(case, True)
    case.given("net.weight", case.noise(8 * 256, 512, scale=0.05))
    x, outs = case.noise(3, 8 * (256 if transposed else 512)), []
    for capacity in (4, 32, 516):
        rows = given_rows(case, f"x {capacity}", x, capacity)
        outs.append(rows_of(case, capacity, 3).linear_by_head(rows, "weight", 8, transposed=transposed))
    outs = [keep(case, out) for out in outs]  # only now, or all three would get one name
    first, *others = map(case.check(kernels_only=True), outs)
    assert all(torch.equal(other[:3], first[:3]) for other in others)
