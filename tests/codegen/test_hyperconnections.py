"""Hyperconnections: the ops against transformers, and the kernels against the ops."""

from dataclasses import replace

import pytest
import torch
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextConfig, Glm5NextTextHyperConnection
from transformers.models.qwen4_exp.configuration_qwen4_exp import Qwen4ExpTextConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextGatedResidual

from recipec import ops
from recipec.compiler.ir.rows import Lanes, Rows
from recipec.compiler.layers import Blocks, hyperconnections
from recipec.compiler.layers.hyperconnections import HyperconnectionShape, MhcShape
from recipec.compiler.passes import fusion
from recipec.compiler.passes.programs import finish
from recipec.schema import records
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case, assert_agree, needs_gpu
from tests.support.kernels.rows import given_rows, keep, rows_at

EPS = 1e-6
TINY = HyperconnectionShape(4, 16)


def blocks_of(case, capacity, live):
    """These blocks ask only how many rows there are."""
    table = case.given("rows", torch.zeros(capacity, 1, dtype=torch.int32))
    return Blocks(case.graph, Rows(table, table, case.given("count", [live]), (Lanes(1, capacity),)), "net")


def give_mixer(case, scope, hidden, shape, final=False):
    columns = shape.streams * hidden
    outputs = shape.rank + (0 if final else shape.streams)
    weights = {
        "norm": 1 + case.noise(columns, scale=0.3),
        "down": case.noise(outputs, columns, scale=shape.streams * columns**-0.5),
        "up": case.noise(columns, shape.rank, scale=2 * shape.rank**-0.5),
    }
    for name, values in weights.items():
        case.given(f"net.{scope}.{name}", values, dtype="float32" if name == "norm" else None)
    return weights


def two_mixers(backend, capacity, live, hidden, shape, fused, seam=False):
    """A mixer whose block is the identity, then a final one. The first rows are the same at every `live`."""
    case = Case(backend)
    needs_gpu(case, hidden > 1000)
    net = blocks_of(case, capacity, live)
    weights = [give_mixer(case, "first", hidden, shape), give_mixer(case, "final", hidden, shape, final=True)]
    sizes = torch.logspace(-1, 1, shape.streams).repeat_interleave(hidden)  # so that one mean for all would show
    values = torch.cat([case.noise(1, len(sizes)) for _ in range(live)]) * sizes
    residual = given_rows(case, "residual", values, capacity)
    mixed = hyperconnections.mix(net.within("first"), residual, shape, EPS)
    injected = hyperconnections.inject(net, residual, mixed.x, mixed)
    final = hyperconnections.mix(net.within("final"), injected, shape, EPS)
    assert final.gains is None
    out = case.graph.result("out", (capacity, (shape.streams + 1) * hidden), case.dtype)
    case.graph.emit(ops.layers.hyperconnections.join_rows, x=injected, y=final.x, count=net.rows.count, out=out)
    if seam:
        case.graph.seams.add(injected.name)
    if fused:
        fusion.fuse(case.graph)
    return case, weights, values, out


def reference_mixer(weights, hidden, shape):
    config = Qwen4ExpTextConfig(hidden_size=hidden, hc_count=shape.streams, hc_lowrank=shape.rank, rms_norm_eps=EPS)
    mixer = Qwen4ExpTextGatedResidual(config, use_combine=len(weights["down"]) > shape.rank).requires_grad_(False)
    mixer.hc_norm.weight.copy_(weights["norm"] - 1)
    mixer.input_mix_weight_down.weight.copy_(weights["down"][: shape.rank])
    mixer.input_mix_weight_up.weight.copy_(weights["up"])
    if mixer.block_inject_weight:
        mixer.block_inject_weight.weight.copy_(weights["down"][shape.rank :])
    return mixer


@pytest.mark.slow(but=["interpreter-8-5-40-shape2-True"])
@pytest.mark.gpu_tier("gpu-bfloat16-*-shape2-*", "gpu-bfloat16-*-shape4-*")
@pytest.mark.parametrize(
    ("capacity", "live", "hidden", "shape", "fused"),
    [
        (1, 1, 64, TINY, True),
        (16, 9, 64, TINY, False),
        (8, 5, 40, HyperconnectionShape(3, 72), True),  # no size is a multiple of a tile
        (40, 34, 40, HyperconnectionShape(3, 72), True),
        (192, 70, 64, TINY, True),  # a tile of padding
        (1, 1, 2560, HyperconnectionShape(4, 320), True),
        (32, 27, 2560, HyperconnectionShape(4, 320), False),
        (516, 300, 2560, HyperconnectionShape(4, 320), True),
        (2048, 1100, 2560, HyperconnectionShape(4, 320), True),
    ],
)
def test_mixers_match_transformers(backend, capacity, live, hidden, shape, fused):
    case, weights, values, out = two_mixers(backend, capacity, live, hidden, shape, fused)
    result = case.check()(out)
    assert result[live:].isnan().all()
    if case.dtype == "float32":
        first, final = (reference_mixer(each, hidden, shape) for each in weights)
        x, residual, gains = first(values)
        residual = residual + (gains[:, :, None] * x[:, None]).flatten(1)
        assert_agree(result[:live, :-hidden], residual, "float32", "the residual")
        assert_agree(result[:live, -hidden:], final(residual), "float32", "the final mix")


@pytest.mark.slow(but=["emulated-4-3-40", "emulated-16-9-160"])
@pytest.mark.parametrize("hidden", [40, 160])
@pytest.mark.parametrize(("capacity", "live"), [(1, 1), (4, 3), (16, 9)])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_mixers_for_few_rows(backend, capacity, live, hidden):
    """They have no float32 form. A stream of 160 has a rest."""
    case, _, _, out = two_mixers(backend, capacity, live, hidden, HyperconnectionShape(3, 72), fused=True)
    assert case.check()(out)[live:].isnan().all()


@pytest.mark.gpu
@pytest.mark.gpu_tier("160")
@pytest.mark.parametrize("hidden", [160, 2560, 4096])
def test_a_mixer_gives_a_row_the_same_bits_among_few_and_many(hidden):
    rows = []
    for capacity in (1, 16, 64):
        case, _, _, out = two_mixers(("gpu", "bfloat16"), capacity, 1, hidden, HyperconnectionShape(4, 72), fused=True)
        rows.append(case.check(kernels_only=True)(out)[0])
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.gpu_tier("gpu-bfloat16-40-18-136-3")
@pytest.mark.parametrize(
    ("capacity", "live", "hidden", "count"),
    [(1, 1, 64, 4), (40, 18, 136, 3), (8, 6, 4096, 4), (516, 70, 4096, 4)],
)
def test_blending_matches_transformers(backend, capacity, live, hidden, count):
    """Two blocks that are the identity. The first injection joins the next collapse, and the second stands alone."""
    case, shape = Case(backend), MhcShape(count, 20, 1e-6)
    needs_gpu(case, hidden > 1000)
    config = Glm5NextTextConfig(hidden_size=hidden, hc_mult=count, rms_norm_eps=EPS)
    net, expected = (
        blocks_of(case, capacity, live),
        case.noise(1, live, count, hidden) * torch.logspace(-1, 1, count)[:, None],
    )
    residual = given_rows(case, "residual", expected[0].flatten(1), capacity)
    for scope in ("first", "second"):
        layer, norm = Glm5NextTextHyperConnection(config).requires_grad_(False), 1 + case.noise(hidden, scale=0.2)
        case.given(f"net.{scope}.norm", norm)
        case.given(f"net.{scope}.weight", layer.fn.copy_(case.noise(*layer.fn.shape, scale=(count * hidden) ** -0.5)))
        case.given(f"net.{scope}.base", layer.base.copy_(case.noise(len(layer.base))), dtype="float32")
        case.given(f"net.{scope}.scale", layer.scale.copy_(torch.tensor([0.5, 1, 2])), dtype="float32")
        mixed = hyperconnections.collapse(net.within(scope), residual, shape, EPS)
        residual = hyperconnections.inject(net, residual, mixed.x, mixed)
        gains, blend, x = layer(expected)
        expected = gains[..., None] * torch.rms_norm(x, (hidden,), norm, EPS)[:, :, None] + blend.mT @ expected
    out = keep(case, hyperconnections.average(net, residual, shape))
    fusion.fuse(case.graph)
    assert [op.name for op in case.graph.ops] == ["collapse_streams"] * 2 + ["inject", "average_streams"]
    result = case.check()(out)
    assert result[live:].isnan().all()
    if case.dtype == "float32":
        assert_agree(result[:live], expected[0].mean(1), "float32", "the mean")


@pytest.mark.gpu_tier("gpu-bfloat16-4-3-72")
@pytest.mark.parametrize(("capacity", "live", "hidden"), [(4, 3, 72), (8, 6, 5120), (516, 70, 5120)])
def test_shares_are_carried_to_the_next_block(backend, capacity, live, hidden):
    """The first block reads the first stream. The weights stay in float32."""
    case, shape = Case(backend), MhcShape(4, 20, 1e-6, carried=True)
    needs_gpu(case, hidden > 1000)
    net, values, shares = blocks_of(case, capacity, live), case.noise(live, 4 * hidden).bfloat16().float(), None
    residual, inputs = given_rows(case, "residual", values, capacity), []
    case.given("net.norm", torch.ones(hidden))
    weights = {"weight": case.noise(24, 4 * hidden, scale=hidden**-0.5), "base": case.noise(24), "scale": torch.ones(3)}
    for name, weight in weights.items():
        case.given(f"net.{name}", weight, dtype="float32")
    for _ in range(2):
        mixed = hyperconnections.collapse(net, residual, shape, EPS, shares)
        residual, shares = hyperconnections.inject(net, residual, mixed.x, mixed), mixed.shares
        inputs.append(keep(case, mixed.x))
    hyperconnections.average(net, residual, shape, shares)
    fusion.fuse(case.graph)
    expected = torch.rms_norm(values[:, :hidden], (hidden,), eps=EPS)
    assert_agree(case.check()(inputs[0])[:live], expected, case.dtype, "the first input")


def test_a_join_can_blank_one_position(backend):
    case = Case(backend)
    case.given(records.TEXT, torch.zeros(1, 8, dtype=torch.int32), "slots")
    net, _ = rows_at(case, "step", (Lanes(1, 4),), [(0, 0, 3)])
    ones = given_rows(case, "ones", torch.ones(3, 16), 4)
    out = keep(case, hyperconnections.join(net, ones, ones, blank=1))
    assert case.check()(out)[:3, ::16].tolist() == [[1, 1], [0, 1], [1, 1]]


@pytest.mark.gpu_tier("gpu-bfloat16-xy")
@pytest.mark.parametrize("normed", ["xy", "y"])
def test_a_join_takes_in_the_norms_before_it(backend, normed):
    case, sides, expected = Case(backend), [], []
    case.given(records.TEXT, torch.zeros(1, 8, dtype=torch.int32), "slots")
    net, _ = rows_at(case, "step", (Lanes(1, 4),), [(0, 0, 3)])
    for side, size in (("x", 40), ("y", 1100)):
        values, weight = 3 * case.noise(3, size), 1 + case.noise(size, scale=0.2)
        case.given(f"{net.scope}.{side}", weight)
        given = given_rows(case, f"given_{side}", values, 4)
        sides.append(net.rms_norm(given, side, EPS) if side in normed else given)
        expected.append(torch.rms_norm(values, (size,), weight, EPS) if side in normed else values)
    expected[0][1] = 0
    out = keep(case, hyperconnections.join(net, *sides, blank=1))
    fusion.fuse(case.graph)
    assert "rms_norm" not in [op.name for op in case.graph.ops]
    assert_agree(case.check()(out)[:3], torch.cat(expected, 1), case.dtype, "the joined rows")


@pytest.mark.parametrize(("seam", "launches"), [(False, 5), (True, 6)])
def test_an_injection_joins_the_next_norm_except_at_a_seam(seam, launches):
    case, *_ = two_mixers(("cpu", "bfloat16"), 1, 1, 64, TINY, fused=True, seam=seam)
    program = finish("case", case.graph, {"sm_90": {}})
    assert len(program.launches["sm_90"]) == launches
    assert all(launch.dependent for launch in program.launches["sm_90"][1:])


def test_a_lone_norm_gives_each_stream_its_own_mean(backend):
    case = Case(backend)
    net, values, weight = (
        blocks_of(case, 4, 3),
        case.noise(3, 4, 40) * torch.logspace(-1, 1, 4)[:, None],
        case.noise(160),
    )
    case.given("net.norm", weight, dtype="float32")
    residual = given_rows(case, "residual", values.flatten(1), 4)
    out = keep(case, hyperconnections.norm_streams(net, residual, "norm", TINY, EPS))
    expected = torch.rms_norm(values, (40,), eps=EPS).flatten(1) * weight
    assert_agree(case.check()(out)[:3], expected, case.dtype, "the normed streams")


def test_a_final_mixer_over_other_rows_keeps_its_own_norm():
    case = Case(("cpu", "float32"))
    net = blocks_of(case, 4, 3)
    give_mixer(case, "first", 64, TINY)
    residual = given_rows(case, "residual", case.noise(3, 256), 4)
    mixed = hyperconnections.mix(net.within("first"), residual, TINY, EPS)
    fewer = replace(net, rows=replace(net.rows, count=case.given("fewer", [1])))
    hyperconnections.mix(fewer.within("first"), hyperconnections.inject(net, residual, mixed.x, mixed), TINY, EPS)
    fusion.fuse(case.graph)
    assert "inject" in [op.name for op in case.graph.ops]


@pytest.mark.gpu_tier("gpu-bfloat16-40-3")
@pytest.mark.parametrize("live", [0, 3])
@pytest.mark.parametrize("hidden", [40, 2560])
def test_spreading_and_feeding_back(backend, hidden, live):
    case = Case(backend)
    needs_gpu(case, hidden > 1000)
    net, shape = blocks_of(case, 5, live), HyperconnectionShape(3, 16)
    residual = given_rows(case, "residual", case.noise(live, 3 * hidden), 5)
    embedding = given_rows(case, "embedding", case.noise(live, hidden), 5)
    weight = case.given("net.hidden", case.noise(hidden, hidden, scale=hidden**-0.5))
    fed = hyperconnections.feed_back(net, residual, embedding, shape, "hidden")
    joined = keep(case, hyperconnections.join(net, hyperconnections.spread(net, embedding, shape), fed))
    view = case.check()
    copies, fed = view(joined)[:live].float().view(live, 2, 3, hidden).unbind(1)
    added = view(embedding)[:live, None].float()
    assert torch.equal(copies, added.expand_as(copies))
    expected = view(residual)[:live].float().view(live, 3, hidden) @ view(weight).float().T + added
    assert_agree(fed, expected, case.dtype, "the feedback")
