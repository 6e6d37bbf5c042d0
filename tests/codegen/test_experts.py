"""The mixture of experts: its ops against transformers' blocks, and its kernels against its ops."""

from dataclasses import replace

import pytest
import torch

from recipec import ops
from recipec.compiler.layers.moe import ExpertShape, mixture
from recipec.compiler.passes import fusion
from recipec.compiler.passes.programs import finish
from tests.support.kernels.matrices import declare
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case, needs_gpu
from tests.support.kernels.rows import given_rows, rows_of

TINY = ExpertShape(experts=8, chosen=3, width=32, shared_width=32, renormalized=True)
ODD = ExpertShape(experts=5, chosen=2, width=48, shared_width=0, renormalized=False)
# Real widths. Fewer experts than the models have keep the weights small; routing is tested with all of them.
FLASH = ExpertShape(experts=32, chosen=10, width=640, shared_width=640, renormalized=True)
QWEN35 = ExpertShape(experts=16, chosen=8, width=512, shared_width=512, renormalized=True)
GLM = ExpertShape(experts=10, chosen=8, width=2048, shared_width=2048, renormalized=True, biased=True, scale=2.5)
DEEPSEEK = replace(GLM, experts=7, chosen=6, width=2304, shared_width=2304, scoring="sqrtsoftplus")
QWEN3 = ExpertShape(experts=16, chosen=8, width=768, shared_width=0, renormalized=True)
GPT_OSS = ExpertShape(experts=5, chosen=4, width=2880, shared_width=0, renormalized=True, activation="interleaved")


def declare_mixture(case, hidden, shape, kind, shared_kind):
    declare(case, "router", "plain", shape.experts + (shape.shared_width > 0 and not shape.biased), hidden)
    case.given("net.preference", case.noise(shape.experts, scale=0.2), dtype="float32")
    declare(case, "experts.gate_up", kind, shape.experts * 2 * shape.width, hidden, shape.width, shape.experts)
    declare(case, "experts.down", kind, shape.experts * hidden, shape.width, hidden, shape.experts)
    if shape.activation == "interleaved":
        for name, rows in {"router": 1, "experts.gate_up": 2 * shape.width, "experts.down": hidden}.items():
            case.given(f"net.{name}_bias", case.noise(shape.experts * rows, scale=0.5))
    if shape.shared_width:
        declare(case, "shared.gate_up", shared_kind, 2 * shape.shared_width, hidden)
        declare(case, "shared.down", shared_kind, hidden, shape.shared_width)


def kept(case, name):
    """Has the last op write its output where it can be read afterwards."""
    op = case.graph.ops[-1]
    out = case.graph.result(name, case.graph[op.writes["out"]].shape, case.dtype)
    case.graph.ops[-1] = replace(op, writes={"out": out.name})
    return out


def reference_block(family, shape):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3
    from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen4

    sizes = {
        "hidden_size": 64,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.chosen,
        "moe_intermediate_size": shape.width,
        "norm_topk_prob": shape.renormalized,
    }
    if family == "qwen3_moe":
        return qwen3.Qwen3MoeSparseMoeBlock(qwen3.Qwen3MoeConfig(**sizes))
    config = qwen4.Qwen4ExpTextConfig(**sizes, shared_expert_intermediate_size=shape.shared_width)
    return qwen4.Qwen4ExpTextSparseMoeBlock(config)


@pytest.mark.parametrize(("family", "shape"), [("qwen4_exp", TINY), ("qwen3_moe", ODD)])
@torch.no_grad()
def test_the_ops_match_transformers(family, shape):
    case, block = Case(("interpreter", "float32")), reference_block(family, shape)
    for parameter in block.parameters():
        parameter.copy_(case.noise(*parameter.shape, scale=0.2))
    weights = {
        "router": [block.gate.weight],
        "experts.gate_up": [*block.experts.gate_up_proj],
        "experts.down": [*block.experts.down_proj],
    }
    if shape.shared_width:
        shared = block.shared_expert
        weights["router"].append(block.shared_expert_gate.weight)
        weights["shared.gate_up"] = [shared.gate_proj.weight, shared.up_proj.weight]
        weights["shared.down"] = [shared.down_proj.weight]
    for name, parts in weights.items():
        case.given(f"net.{name}", torch.cat(parts))
    x = case.noise(7, 64)
    mixture(rows_of(case, 8, 7), given_rows(case, "x", x, 8), shape)
    out = kept(case, "out")
    torch.testing.assert_close(case.check()(out)[:7], block(x[None])[0], rtol=1e-5, atol=1e-5)


@pytest.mark.slow(but=["interpreter-4-0-64-shape1-nvfp4-mxfp8"])
@pytest.mark.gpu_tier(
    *("gpu-bfloat16-4-0-*", "gpu-bfloat16-24-22-*", "gpu-bfloat16-192-170-*", "*bfloat16*-shape9-*"),
    *("*bfloat16*ordered*", "gpu-bfloat16-1-1-2880-*"),
)
@pytest.mark.parametrize(
    ("capacity", "live", "hidden", "shape", "kind", "shared_kind"),
    [
        (1, 1, 64, TINY, "nvfp4", "mxfp8"),
        (4, 0, 64, TINY, "nvfp4", "mxfp8"),
        (24, 22, 80, ODD, "fp8 blocks", None),  # some experts have more rows than a tile
        (40, 33, 64, TINY, "nvfp4", "mxfp8"),
        (192, 170, 32, ODD, "plain", None),  # the same, sorted
        (2, 2, 64, replace(TINY, biased=True, scale=2.5), "plain", "plain"),
        (8, 6, 4096, GLM, "nvfp4", "fp8 blocks"),
        (128, 100, 4096, GLM, "nvfp4", "fp8 blocks"),
        (8, 6, 4096, replace(GLM, width=512, shared_width=512), "fp8 blocks", "fp8 blocks"),
        (2, 2, 64, replace(TINY, biased=True, scoring="sqrtsoftplus"), "mxfp4", "mxfp8"),
        (1, 1, 5120, DEEPSEEK, "mxfp4", "mxfp8"),
        (64, 40, 5120, replace(DEEPSEEK, width=576, shared_width=576), "mxfp4", "mxfp8"),  # of one rank in four
        (1, 1, 2560, FLASH, "nvfp4", "mxfp8"),
        (32, 29, 2560, FLASH, "nvfp4", "mxfp8"),
        (64, 50, 2560, FLASH, "nvfp4", "plain"),
        (516, 400, 2560, FLASH, "nvfp4", "mxfp8"),
        (8, 6, 2048, QWEN35, "fp8 blocks", "fp8 blocks"),
        (512, 500, 2048, QWEN35, "fp8 blocks", "fp8 blocks"),
        (8, 6, 2048, QWEN3, "plain", None),
        (512, 500, 2048, QWEN3, "plain", None),
        (4, 3, 96, ODD, "int4/32/float16 ordered", None),
        (40, 33, 64, ODD, "int4/64/float16 ordered", None),
        (8, 6, 2048, QWEN35, "int4/128/bfloat16", "int4/128/bfloat16"),
        (512, 500, 2048, QWEN35, "int4/32/bfloat16/symmetric", "plain"),
        (3, 2, 96, replace(GPT_OSS, width=32), "mxfp4", None),
        (1, 1, 2880, GPT_OSS, "mxfp4", None),
        (16, 13, 2880, replace(GPT_OSS, width=1440), "mxfp4", None),  # of one rank in two
        (130, 101, 2880, GPT_OSS, "mxfp4", None),
        (4, 3, 2880, GPT_OSS, "plain", None),
    ],
)
def test_a_mixture(backend, capacity, live, hidden, shape, kind, shared_kind):
    case = Case(backend)
    needs_gpu(case, hidden > 100)
    declare_mixture(case, hidden, shape, kind, shared_kind)
    net, x = rows_of(case, capacity, live), given_rows(case, "x", case.noise(live, hidden), capacity)
    net.add(x, mixture(net, x, shape, limit=1.0 if shape.biased or shape.activation != "gated" else None))
    out = kept(case, "out")
    fusion.fuse(case.graph)
    few = capacity <= min(4, 32 // shape.chosen) and "ordered" not in kind
    assert len(case.graph.ops) == (3 if few else 5 + bool(shape.shared_width) + (capacity > 32))
    result = case.check()(out)
    assert result[:live].isfinite().all()
    assert result[live:].isnan().all()


@pytest.mark.gpu_tier("gpu-bfloat16-nvfp4", "gpu-bfloat16-int4*", "gpu-bfloat16-mxfp4")
@pytest.mark.parametrize("kind", ["plain", "nvfp4", "mxfp4", "mxfp8", "fp8 blocks", "int4/128/bfloat16"])
def test_a_row_has_the_same_bits_sorted_or_not(backend, kind):
    case = Case(backend)
    needs_gpu(case, True)
    hidden, shape = (2880, replace(GPT_OSS, width=1440)) if kind == "mxfp4" else (2560, replace(FLASH, experts=16))
    declare_mixture(case, hidden, shape, kind, "mxfp8")
    x, outs = case.noise(600, hidden), []
    for capacity in (1, 8, 32, 40, 64, 600):
        rows = given_rows(case, f"x {capacity}", x[-capacity:], capacity)
        mixture(rows_of(case, capacity, capacity), rows, shape, limit=7.0 if kind == "mxfp4" else None)
        outs.append(kept(case, f"out {capacity}"))
    fusion.fuse(case.graph)
    first, *others = map(case.check(kernels_only=True), outs)
    assert all(torch.equal(other[-1], first[-1]) for other in others)


def between_matmuls(case, shape, x):
    """A matmul, a mixture with its norm and residual, and the norm and matmul of the next layer."""
    net = rows_of(case, len(x), len(x))
    x = given_rows(case, f"x {len(x)}", x, len(x))
    x = net.add(x, net.linear(x, "o"))
    x = net.add(
        x, mixture(net, net.rms_norm(x, "norm", 1e-5), shape, limit=7.0 if shape.activation != "gated" else None)
    )
    return net.logits(net.rms_norm(x, "norm", 1e-5), "o", f"out {x.shape[0]}")


@pytest.mark.gpu_tier("gpu-bfloat16-64-shape2-*")
@pytest.mark.parametrize(
    ("hidden", "shape", "kind"),
    [
        (80, ODD, "plain"),
        (64, TINY, "nvfp4"),
        (64, replace(TINY, experts=12, chosen=8, width=64), "nvfp4"),  # on an H100, a block sums them all
        (2048, replace(QWEN35, experts=40), "nvfp4"),
        (2048, QWEN3, "int4/128/bfloat16"),
        (2880, replace(GPT_OSS, width=1440), "mxfp4"),
    ],
)
def test_few_rows_take_three_launches_and_get_the_bits_of_many(backend, hidden, shape, kind):
    case = Case(backend)
    needs_gpu(case, hidden > 100)
    declare_mixture(case, hidden, shape, kind, "mxfp8")
    declare(case, "o", "plain", hidden, hidden)
    case.given("net.norm", 1 + case.noise(hidden, scale=0.2))
    x = case.noise(40, hidden)
    outs = [between_matmuls(case, shape, x[-capacity:]) for capacity in (1, 3, 9, 40)]
    fusion.fuse(case.graph)
    few = ["linear_pair" if shape.shared_width else "linear", "route_and_multiply", "multiply_and_sum"]
    assert [op.name for op in case.graph.ops[:5]] == ["linear", *few, "linear"]
    assert "rms_norm" not in {op.name for op in case.graph.ops}
    case.check()
    first, *others = map(case.check(kernels_only=True), outs)
    assert all(torch.equal(other[-1], first[-1]) for other in others)


@pytest.mark.slow(but=["emulated-1-*"])
@pytest.mark.parametrize(
    ("capacity", "live", "shape", "kind"),
    [
        (1, 1, replace(GPT_OSS, experts=9, chosen=8, width=128), "mxfp4"),
        (4, 3, replace(QWEN35, experts=9, width=384, shared_width=64), "int4/128/bfloat16"),
    ],
)
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_block_sums_a_row_of_eight_experts(backend, capacity, live, shape, kind):
    case = Case(backend)
    declare_mixture(case, 96, shape, kind, "mxfp8")
    net, x = rows_of(case, capacity, live), given_rows(case, "x", case.noise(live, 96), capacity)
    net.add(x, mixture(net, x, shape, limit=7.0))
    out = kept(case, "out")
    fusion.fuse(case.graph)
    assert finish("case", case.graph, {"sm_90": {}}).launches["sm_90"][-1].grid == (capacity, 96 // 16, 1)
    result = case.check()(out)
    assert result[:live].isfinite().all()
    assert result[live:].isnan().all()


@pytest.mark.gpu_tier("gpu-bfloat16-288-*")
@pytest.mark.parametrize(
    ("experts", "picks", "renormalized", "scoring"),
    [(6, 3, False, None), (512, 10, True, None), (288, 8, True, "sigmoid"), (384, 6, True, "sqrtsoftplus")],
)
def test_routing_breaks_ties_and_survives_nan(backend, experts, picks, renormalized, scoring):
    case = Case(backend)
    logits = case.noise(6, experts + 1) - 10
    logits[0] = torch.nan
    logits[1, [5, 2, 3]] = 1.0
    logits[2, :4] = torch.tensor([-0.0, torch.inf, 0.0, -torch.inf])
    logits[3] *= 1e30
    chosen, shares = case.graph.result("chosen", (6, picks), "int32"), case.graph.result("s", (6, picks + 1), "float32")
    case.graph.emit(
        ops.moe.route,
        logits=case.given("logits", logits, dtype="float32"),
        count=case.given("count", [5]),
        chosen=chosen,
        shares=shares,
        experts=experts,
        renormalized=renormalized,
        bias=case.given("bias", torch.full((experts,), -1e-9), dtype="float32") if scoring else None,
        scoring=scoring,
    )
    view = case.check()
    assert view(chosen)[:3, :3].tolist() == [[0, 1, 2], [2, 3, 5], [0, 1, 2]]
    assert view(shares)[:5].isfinite().all(1).tolist() == [False, True, False, True, True]


@pytest.mark.gpu_tier("gpu-bfloat16-1")
@pytest.mark.parametrize("rows", [1, 2])
def test_a_matmul_that_routes_breaks_ties_as_the_router_does(backend, rows):
    case, experts, picks = Case(backend), 40, 4
    logits = case.noise(rows, experts) - 10
    logits[:, [35, 2, 34, 7]] = torch.tensor([1.0, 1.0, 1.0 + 2**-22, -0.0])
    logits[:, 9] = 0.0
    outputs = {"chosen": ((rows, picks), "int32"), "shares": ((rows, picks), "float32"), "arrivals": ((1,), "int32")}
    made = {name: case.graph.result(name, *kind) for name, kind in outputs.items()}
    case.graph.emit(
        ops.moe.route_and_multiply,
        x=case.given("x", case.noise(rows, 64)),
        weight=case.given("weight", case.noise(experts * 16, 64)),
        logits=case.given("logits", logits, dtype="float32"),
        count=case.given("count", [rows]),
        out=case.graph.result("out", (rows * picks, 16), case.dtype),
        experts=experts,
        renormalized=True,
        **made,
    )
    assert case.check()(made["chosen"]).tolist() == [[34, 2, 35, 7]] * rows


def test_the_second_matmul_starts_early_but_not_before_the_routing_is_stored():
    case, sources = Case(("emulated", "bfloat16")), {"sm_90": {}}
    declare_mixture(case, 64, ODD, "plain", None)
    mixture(rows_of(case, 1, 1), given_rows(case, "x", case.noise(1, 64), 1), ODD)
    kept(case, "out")
    fusion.fuse(case.graph)
    *_, first, second = finish("case", case.graph, sources).launches["sm_90"]
    routing = next(part for part in sources["sm_90"][first.kernel].text.split("@triton") if "store(chosen" in part)
    assert second.dependent
    assert routing.rindex("tl.store") < routing.index("fence.")
    assert "gdc_launch_dependents()" not in routing


def test_a_sort_of_several_blocks(backend):
    case = Case(backend)
    chosen = torch.rand(1100, 3, generator=case.generator).argsort(1)[:, :2]
    members, sizes = case.graph.result("members", (4, 1100), "int32"), case.graph.result("sizes", (4,), "int32")
    given = {"chosen": case.given("chosen", chosen), "count": case.given("count", [1090])}
    case.graph.emit(ops.moe.sort_pairs, **given, members=members, sizes=sizes)
    view = case.check()
    for expert, size in enumerate(view(sizes)):
        expected = [pair for pair, other in enumerate(chosen[:1090].flatten().tolist()) if other == expert]
        assert view(members)[expert, :size].tolist() == expected


@pytest.mark.gpu_tier("gpu-bfloat16")
def test_a_router_whose_slices_end_within_a_step(backend):
    case, outs = Case(backend), []
    declare(case, "router", "plain", 20, 2112)
    x = case.noise(200, 2112)
    for capacity in (1, 8, 200) if case.where == "gpu" else (1, 40):
        rows = given_rows(case, f"x {capacity}", x[-capacity:], capacity)
        outs.append(rows_of(case, capacity, capacity).logits(rows, "router", f"out {capacity}"))
    case.check()
    first, *others = map(case.check(kernels_only=True), outs)
    assert all(torch.equal(other[-1], first[-1]) for other in others)
