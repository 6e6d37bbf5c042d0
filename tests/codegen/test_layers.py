"""Matmuls, norms and attention at awkward shapes, and at real ones on a GPU."""

import pytest
import torch

from recipec import ops
from recipec.codegen.kernels.attention import dense as lowering
from recipec.codegen.tuning import attention_tiles
from recipec.compiler.layers.attention import AttentionShape, attention, rope_angles
from recipec.compiler.passes import fusion
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.schema import records
from recipec.schema.buffers import PAGE_TOKENS, pages_for
from tests.support.kernels.matrices import take_48_columns
from tests.support.kernels.rig import BFLOAT16_BACKENDS, TORCH, Case, needs_gpu
from tests.support.kernels.rows import blocks_over


@pytest.mark.gpu_tier("gpu-bfloat16-8-7-576-1536-*", "gpu-bfloat16-128-70-80-48-True")
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("capacity", "live", "hidden", "wide"),
    [
        (1, 1, 64, 96),
        (8, 5, 72, 100),  # no size is a multiple of a tile
        (24, 19, 96, 64),
        (128, 70, 80, 48),  # a tile of padding, and sums of squares in a launch of their own
        (8, 7, 576, 1536),
        (1, 1, 4096, 14336),
        (32, 30, 2048, 8192),
        (64, 41, 4096, 14336),
        (512, 300, 2048, 8192),
        (4096, 2100, 1024, 3072),
    ],
)
def test_a_gated_layer(backend, fused, capacity, live, hidden, wide):
    case = Case(backend)
    needs_gpu(case, hidden > 100)
    if hidden > 1000 and not (fused and case.dtype == "bfloat16"):
        pytest.skip("real sizes run fused and in bfloat16")
    net = blocks_over(case, [(0, live)], capacity)
    for name, shape in {
        "o": (hidden, hidden),
        "up": (2 * wide, hidden),
        "down": (hidden, wide),
        "head": (203, hidden),
    }.items():
        case.given(f"net.{name}", case.noise(*shape, scale=shape[1] ** -0.5))
    case.given("net.up_bias", case.noise(2 * wide))
    case.given("net.table", case.noise(50, hidden))
    case.given("net.norm", 1 + case.noise(hidden, scale=0.2))
    x = net.embed("table")
    x = net.add(x, net.linear(x, "o"))
    x = net.add(x, net.linear(net.swiglu(net.linear(net.rms_norm(x, "norm", 1e-5), "up")), "down"))
    logits = net.logits(net.rms_norm(x, "norm", 1e-5), "head", "logits")
    if fused:
        fusion.fuse(case.graph)
        assert [op.name for op in case.graph.ops] == ["pack_rows", "embed", *["linear"] * 4]
    result = case.check()(logits)
    assert result[:live].isfinite().all()
    assert result[live:].isnan().all()


@pytest.mark.slow(but=["interpreter-4-1-32-64-lanes3"])
@pytest.mark.gpu_tier("gpu-bfloat16-*-lanes7", "gpu-bfloat16-*-lanes10")
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "width", "lanes"),
    [
        (4, 2, 16, 1, [(0, 1), None, (63, 1), (64, 1)]),
        (6, 2, 24, 8, [(60, 8), (127, 3)]),  # groups of three, a padded head, and rows on both sides of a page's end
        (32, 32, 16, 2, [(9 * PAGE_TOKENS - 1, 2)]),  # more pages than KV splits
        (4, 1, 32, 64, [(64, 50)]),
        (4, 2, 16, 128, [(128, 97)]),
        (32, 8, 128, 1, [(70 * lane, 1) if lane % 5 else None for lane in range(32)]),  # several KV splits to a block
        (9, 3, 64, 8, [(500, 8), (0, 1), None, (1023, 2)]),
        (32, 8, 128, 8, [(5000, 8), (2047, 5)]),
        (28, 4, 128, 512, [(192, 500)]),
        (32, 8, 64, 512, [(0, 333)]),
        (8, 2, 256, 128, [(64, 128)]),
    ],
)
def test_attention(backend, heads, kv_heads, size, width, lanes):
    case = Case(backend)
    needs_gpu(case, size >= 64)
    net = blocks_over(case, lanes, width)
    per_slot = pages_for(max(sum(lane) for lane in lanes if lane))
    table = torch.randperm(len(lanes) * per_slot, generator=case.generator).view(len(lanes), per_slot)
    cache = torch.full((table.numel(), 2, kv_heads, PAGE_TOKENS, size), torch.nan)
    for pages, lane in zip(table.flip(0), lanes, strict=True):
        past = torch.arange(lane[0] if lane else 0)
        cache[pages[past // PAGE_TOKENS], :, :, past % PAGE_TOKENS] = case.noise(len(past), 2, kv_heads, size)
    case.given(records.PAGE_TABLE, table, "slots")
    case.given("another layer", torch.zeros(table.numel(), 64), "pages")
    case.given("net.kv", cache, "pages")
    case.given("net.frequencies", 10000 ** -torch.linspace(0, 1, size // 2), dtype="float32")
    case.given("net.table", case.noise(50, (heads + 2 * kv_heads) * size, scale=1.5))
    if heads % 3:
        case.given("net.q_norm", 1 + case.noise(size, scale=0.2))
        case.given("net.k_norm", 1 + case.noise(size, scale=0.2))
    attention(net, net.embed("table"), rope_angles(net, "frequencies"), AttentionShape(heads, kv_heads, size), 1e-6)
    fuse_attention(case.graph)
    case.check()


def test_a_block_that_takes_kv_splits_in_turn_covers_them_all(backend, monkeypatch):
    monkeypatch.setattr(attention_tiles, "_CROWDED_BLOCKS", 1)
    monkeypatch.setattr(lowering, "MAX_KV_SPLITS", 8)
    test_attention(backend, 2, 1, 16, 2, [(9 * PAGE_TOKENS - 1, 2), None, (0, 1), (200, 2), (6 * PAGE_TOKENS, 1)])


def rotated_heads(backend, fused, heads, kv_heads, size, width, lanes, hidden, rotary=None, normed=False):
    """A matmul and the rotation of its heads. Returns the case, the queries and the cache."""
    case = Case(backend)
    net, outputs = blocks_over(case, lanes, width), (heads + 2 * kv_heads) * size
    per_slot = pages_for(max(sum(lane) for lane in lanes if lane))
    table = torch.randperm(len(lanes) * per_slot, generator=case.generator).view(len(lanes), per_slot)
    case.given(records.PAGE_TABLE, table, "slots")
    case.given("another layer", torch.zeros(table.numel(), 64), "pages")
    cache = case.given("net.kv", torch.zeros(table.numel(), 2, kv_heads, PAGE_TOKENS, size), "pages")
    case.given("net.frequencies", 10000 ** -torch.linspace(0, 1, (rotary or size) // 2), dtype="float32")
    case.given("net.table", case.noise(50, hidden))
    case.given("net.qkv", case.noise(outputs, hidden, scale=hidden**-0.5))
    case.given("net.qkv_bias", case.noise(outputs, scale=0.3))
    norms = {name: case.given(name, torch.ones(size)) for name in ("q_norm", "k_norm") if normed}
    queries = case.graph.result("queries", (net.rows.capacity, heads * size), case.dtype)
    case.graph.emit(
        ops.attention.dense.rope_store,
        angles=rope_angles(net, "frequencies"),
        qkv=net.linear(net.embed("table"), "qkv"),
        rows=net.rows.table,
        count=net.rows.count,
        page_table=case.graph[records.PAGE_TABLE],
        queries=queries,
        cache=cache,
        eps=1e-6,
        **norms,
    )
    if fused:
        fusion.fuse(case.graph)
    return case, queries, cache


@pytest.mark.gpu_tier("gpu-bfloat16-shape4", "gpu-bfloat16-shape7")
@pytest.mark.parametrize(
    "shape",
    [
        (4, 2, 16, 1, [(0, 1), None, (63, 1), (64, 1)], 32),
        (3, 1, 24, 8, [(60, 8), (127, 3)], 40),  # tiles that end inside a head, and past the last
        (2, 1, 16, 128, [(64, 97)], 32),
        (4, 2, 64, 4, [(62, 4), (7, 1)], 2048),  # in slices
        (32, 8, 128, 8, [(2047, 5)], 4096),
        (32, 8, 64, 512, [(192, 500)], 2048),
        (32, 8, 128, 4096, [(0, 1100)], 1024),
        (4, 4, 96, 8, [(61, 5)], 256),  # Phi-3's heads
    ],
)
def test_a_matmul_turns_and_caches_its_heads_with_the_bits_of_two_launches(backend, shape):
    if shape[2] >= 64 and backend != ("gpu", "bfloat16"):
        pytest.skip("real sizes run on a GPU and in bfloat16")
    (apart, *_), (joined, queries, cache) = (rotated_heads(backend, fused, *shape) for fused in (False, True))
    assert [op.name for op in joined.graph.ops] == ["pack_rows", "rope_angles", "embed", "linear"]
    assert joined.check()(cache).any()
    theirs, ours = apart.check(kernels_only=True), joined.check(kernels_only=True)
    for buffer in (queries, cache):
        assert torch.equal(ours(buffer).view(torch.uint8), theirs(buffer).view(torch.uint8))


@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_tile_of_48_columns_caches_only_its_own_pairs(backend, monkeypatch):
    take_48_columns(monkeypatch)
    case, _, cache = rotated_heads(backend, True, 3, 1, 32, 8, [(60, 8), (127, 3)], 64)
    assert case.check()(cache).any()


@pytest.mark.parametrize("options", [{"rotary": 8}, {"normed": True}])
def test_heads_that_are_normed_or_partly_turned_keep_their_own_launch(options):
    case, *_ = rotated_heads(TORCH, True, 4, 2, 16, 1, [(5, 1)], 32, **options)
    assert case.graph.ops[-1].name == "rope_store"


def test_fill_has_the_asked_moments(backend):
    case = Case(backend)
    out = case.graph.result("out", (100, 201), case.dtype)
    case.graph.emit(ops.layers.fill.fill, out=out, seed=2**31 - 5, mean=1.0, deviation=0.5)
    values = case.check()(out).float()
    assert float(values.mean()) == pytest.approx(1, abs=0.02)
    assert float(values.std()) == pytest.approx(0.5, abs=0.01)
    assert abs(float(torch.corrcoef(torch.stack([values[:, 1:].flatten(), values[:, :-1].flatten()]))[0, 1])) < 0.03
