"""Norms after a block, GeGLU, capped logits, normed values and a borrowed cache."""

import pytest
import torch

from recipec import ops
from recipec.compiler.ir.rows import Lanes, Spans, pack_rows
from recipec.compiler.layers import Blocks
from recipec.compiler.layers.attention import AttentionShape, attention, borrowed_attention, rope_angles
from recipec.compiler.layers.moe import ExpertShape, mixture
from recipec.compiler.passes import fusion
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.schema import records
from tests.support.kernels.matrices import declare, take_48_columns
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case, needs_gpu
from tests.support.kernels.rows import blocks_over, given_rows, keep, rows_of


def sandwich(backend, capacity, live, hidden, wide, kind="plain", fused=True):
    """Two blocks and a head, whose first rows do not depend on the capacity. Returns the case and the logits."""
    case = Case(backend)
    net = rows_of(case, capacity, live)
    for name, shape in {"o": (hidden, hidden), "up": (2 * wide, hidden), "down": (hidden, wide)}.items():
        declare(case, name, kind, *shape)
    declare(case, "head", "plain", 203, hidden)
    for name in ("first", "second", "third", "last"):
        case.given(f"net.{name}", 1 + case.noise(hidden, scale=0.2))
    scale, x = (
        case.given("scale", [0.6], dtype="float32"),
        given_rows(case, "x", case.noise(80, hidden)[:live], capacity),
    )
    x = net.add_normed(x, net.linear(x, "o"), "first", 1e-6)
    inner = net.geglu(net.linear(net.rms_norm(x, "second", 1e-6), "up"))
    x = net.add_normed(x, net.linear(inner, "down"), "third", 1e-6, scale)
    logits = net.logits(net.rms_norm(x, "last", 1e-6), "head", "logits", cap=2.0)
    if fused:
        fusion.fuse(case.graph)
        assert [op.name for op in case.graph.ops if op.name != "fill_bytes"] == ["linear"] * 4
    return case, logits


@pytest.mark.gpu_tier("gpu-bfloat16-5376-*")
@pytest.mark.parametrize(("hidden", "wide", "kind"), [(72, 100, "plain"), (5376, 512, "int4/32/bfloat16/symmetric")])
def test_a_last_block_and_a_second_launch_finish_a_row_with_equal_bits(backend, hidden, wide, kind):
    needs_gpu(Case(backend), hidden > 100)
    found = []
    for capacity, live in ((2, 2), (2, 1), (8, 3), (128, 70))[: 4 if backend[0] == "gpu" else 3]:
        case, logits = sandwich(backend, capacity, live, hidden, wide, kind)
        assert any("arrivals" in op.reads for op in case.graph.ops) == (capacity == 2)
        assert case.check()(logits)[:live].isfinite().all()
        found.append(case.check(kernels_only=True)(logits)[0].clone())
    assert all(map(found[0].equal, found))


@pytest.mark.gpu_tier("gpu-bfloat16-8")
@pytest.mark.parametrize("capacity", [2, 8])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_tiles_of_48_columns_change_no_bit(backend, monkeypatch, capacity):
    case, logits = sandwich(backend, capacity, capacity - 1, 128, 64, "nvfp4")
    expected = case.check(kernels_only=True)(logits)[: capacity - 1].clone()
    take_48_columns(monkeypatch)
    case.check()
    assert torch.equal(case.check(kernels_only=True)(logits)[: capacity - 1], expected)


def test_the_ops_stand_alone_and_after_a_sum_of_ranks(backend):
    case, _ = sandwich(backend, 4, 3, 72, 16, fused=False)
    case.check()
    case = Case(backend)
    net, x = rows_of(case, 4, 3), given_rows(case, "x", case.noise(3, 72), 4)
    case.given("net.norm", 1 + case.noise(72, scale=0.2))
    y = net.apply(ops.layers.ranks.sum_ranks, "summed", 72, parts=case.given("parts", case.noise(2, 4, 72)))
    y = net.add_normed(x, net.add_normed(x, y, "norm", 1e-6), "norm", 1e-6, case.given("scale", [0.6], dtype="float32"))
    net.rms_norm(y, "norm", 1e-5)
    fusion.fuse(case.graph)
    assert [op.name for op in case.graph.ops] == ["sum_ranks", "add_normed"]
    case.check()


@pytest.mark.gpu_tier("gpu-bfloat16-2-True")
@pytest.mark.parametrize("sandwiched", [True, False])
@pytest.mark.parametrize("capacity", [2, 8])
def test_a_matmul_starts_three_norms_of_its_result(backend, capacity, sandwiched):
    case = Case(backend)
    net, x = rows_of(case, capacity, 2), given_rows(case, "x", case.noise(2, 72), capacity)
    declare(case, "o", "plain", 72, 72)
    for index in range(5):
        case.given(f"net.norm {index}", 1 + case.noise(72, scale=0.2))
    x = net.add_normed(x, net.linear(x, "o"), "norm 4", 1e-6) if sandwiched else net.linear(x, "o")
    for index in range(4):
        net.logits(net.rms_norm(x, f"norm {index}", 1e-6), "o", f"out {index}")
    fusion.fuse(case.graph)
    assert [op.reads["weight"] for op in case.graph.ops if op.name == "rms_norm"] == ["net.norm 3"]
    case.check()


@pytest.mark.gpu_tier("gpu-bfloat16")
def test_experts_with_scales_of_their_own(backend):
    case, shape = Case(backend), ExpertShape(5, 2, 32, 0, True, logit_scale=0.3, activation="gelu_gated")
    net, x = rows_of(case, 2, 2), given_rows(case, "x", case.noise(2, 64), 2)
    declare(case, "router", "plain", 5, 64)
    declare(case, "experts.gate_up", "plain", 5 * 64, 64, 32, 5)
    declare(case, "experts.down", "plain", 5 * 64, 32, 64, 5)
    case.given("net.expert_scales", 1 + case.noise(5, scale=0.3), dtype="float32")
    mixture(net, x, shape)
    case.check()


@pytest.mark.gpu_tier("gpu-bfloat16-*256*", "gpu-bfloat16-*512*")
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 1, 24), (32, 16, 256), (32, 4, 512)])
def test_normed_values_are_read_again_from_the_position_before(backend, heads, kv_heads, size):
    case, shape = Case(backend), AttentionShape(heads, kv_heads, size, value_norm=True, window=3, scale=size**-0.5)
    needs_gpu(case, size > 100)
    net = blocks_over(case, [(0, 5)], 8)
    case.given(records.PAGE_TABLE, [[0]], "slots")
    case.given("net.kv", torch.full((1, 2, kv_heads, 64, size), torch.nan), "pages")
    case.given("net.frequencies", 10000 ** -torch.linspace(0, 1, size // 2), dtype="float32")
    case.given("net.table", case.noise(50, (heads + 2 * kv_heads) * size, scale=1.5))
    for name in ("net.q_norm", "net.k_norm", "guest.q_norm"):
        case.given(name, 1 + case.noise(size, scale=0.2))
    attention(net, net.embed("table"), rope_angles(net, "frequencies"), shape, 1e-6)
    table = torch.zeros(1, records.Span.SIZE, dtype=torch.int32)
    table[0, :3] = torch.tensor([0, 5, 3])  # the pending token and two drafts
    guest = Blocks(
        case.graph, pack_rows(case.graph, Spans(case.given("round", table), (Lanes(1, 3),)), "cached", 1), "guest"
    )
    angles, queries = rope_angles(guest.at("net"), "frequencies", -1), case.given("q", case.noise(1, heads * size))
    mixed = keep(case, borrowed_attention(guest, "net", queries, angles, shape, 1e-6))
    fuse_attention(case.graph)
    assert case.graph.ops[-1].attributes["borrows"]
    assert case.check()(mixed).isfinite().all()
