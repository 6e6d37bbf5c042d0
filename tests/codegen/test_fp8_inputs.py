"""Matmuls that round their inputs to E4M3."""

import numpy as np
import pytest
import torch

from recipec.codegen.build import build_kernels
from recipec.compiler.ir.graph import Matrix
from recipec.compiler.passes import fusion
from recipec.compiler.passes.activations import multiply_in_fp8
from recipec.compiler.passes.programs import finish
from recipec.ops.matmul import fp8_inputs
from tests.support.kernels.matrices import declare, small_float
from tests.support.kernels.rig import Case, needs_gpu
from tests.support.kernels.rows import given_rows, keep, rows_of

KINDS = ["mxfp8", "fp8 blocks", "fp8 rows"]
VALUES = torch.tensor(small_float(np.delete(np.arange(256), [127, 255]), 4, 3)).float()


def nearest(values):
    """For values that are no ties."""
    return VALUES[(values[..., None] - VALUES).abs().argmin(-1)]


def test_a_row_takes_the_least_power_of_two_that_clips_nothing():
    x = (torch.rand(4, 64, generator=torch.Generator().manual_seed(0)) - 0.5) * 4
    x[:, 0] = torch.tensor([448, -449, 3, 448 * 2.0**40])
    scales = torch.tensor([1, 2, 2**-7, 2.0**40])[:, None]
    assert torch.equal(fp8_inputs.rounded_rows(x), nearest(x / scales) * scales)
    assert not fp8_inputs.rounded_rows(torch.zeros(1, 8)).any()


def gated_layer(case, kind, capacity, live, hidden, wide):
    net = rows_of(case, capacity, live)
    declare(case, "o", kind, hidden, hidden)
    declare(case, "up", kind, 2 * wide, hidden, unit_rows=wide)
    declare(case, "down", kind, hidden, wide, unit_rows=16)
    case.given("net.norm", 1 + case.noise(hidden, scale=0.2))
    # FP8 tensor cores err by up to 5e-4 of a row's size, and the tolerance is of the buffer's, so rows are alike.
    x = given_rows(case, "x", case.noise(live, hidden) * 2.0 ** (torch.arange(live)[:, None] % 7 - 3), capacity)
    x = net.add(x, net.linear(x, "o"))
    out = keep(case, net.linear(net.swiglu(net.linear(net.rms_norm(x, "norm", 1e-5), "up")), "down"))
    multiply_in_fp8(case.graph)
    fusion.fuse(case.graph)
    assert [op.attributes["in_fp8"] for op in case.graph.ops] == [True] * 3
    return out


@pytest.mark.gpu_tier("gpu-bfloat16-64-9-160-256-mxfp8")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("capacity", "live", "hidden", "wide"), [(64, 9, 160, 256), (2048, 1100, 2560, 6144)])
def test_a_gated_layer(backend, kind, capacity, live, hidden, wide):
    case = Case(backend)
    needs_gpu(case, hidden > 200)
    out = gated_layer(case, kind, capacity, live, hidden, wide)
    result = case.check()(out)
    assert result[:live].isfinite().all() and result[live:].isnan().all()


def test_mxfp8_codes_come_under_their_blocks_largest_scale(backend):
    """Row r has every code under a scale that is 2 ** r smaller than the largest, in a place that varies."""
    case, rows = Case(backend), np.arange(32)
    codes = np.stack([np.roll(np.resize(np.delete(np.arange(256), [127, 255]), 256), 40 * row) for row in rows])
    exponents = np.where(np.arange(8) % 4 == rows[:, None] % 4, 130, 130 - rows[:, None])
    parts = [case.given(name, values, dtype="uint8") for name, values in (("c", codes), ("s", exponents))]
    case.graph.storage.quantized["net.weight"] = (Matrix(parts[0], "mxfp8", parts[1]),)
    out = rows_of(case, 256, 256).logits(case.given("x", torch.eye(256)), "weight", "out")
    multiply_in_fp8(case.graph)
    exact = torch.tensor(small_float(codes, 4, 3) * 2.0 ** (exponents.repeat(32, 1) - 130)).float()
    expected = exact.to(torch.float8_e4m3fn).float() * 8
    assert torch.equal(case.run_torch()(out).T, expected)
    assert torch.equal(case.check(kernels_only=True)(out).T, expected)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_row_alone(backend, broken):
    case = Case(backend)
    declare(case, "weight", "mxfp8", 16, 128)
    x = case.noise(3, 128)
    x[1, 5] = broken
    out = rows_of(case, 64, 3).logits(given_rows(case, "x", x, 64), "weight", "out")
    multiply_in_fp8(case.graph)
    for view in (case.run_torch(), case.check(kernels_only=True)):
        assert view(out)[:3].isfinite().sum(1).tolist() == [16, 0, 16]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inputs", [2560, 2880])
def test_every_chunk_gives_a_row_the_same_bits(backend, kind, inputs):
    case = Case(backend)
    needs_gpu(case, True)
    declare(case, "weight", kind, 2560, inputs)
    x, outs = case.noise(3, inputs), []
    for capacity in (64, 512, 4096):
        rows = given_rows(case, f"x {capacity}", x, capacity)
        outs.append(rows_of(case, capacity, 3).logits(rows, "weight", f"out {capacity}"))
    multiply_in_fp8(case.graph)
    first, *others = map(case.check(kernels_only=True), outs)
    assert all(torch.equal(other[:3], first[:3]) for other in others)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kind"), list(zip(["sm_89", "sm_90", "sm_100", "sm_120"], KINDS * 2, strict=False)))
def test_its_kernels_fit(target, kind):
    case, sources = Case(("gpu", "bfloat16")), {target: {}}
    gated_layer(case, kind, 4096, 1, 1056, 1024)
    finish("case", case.graph, sources)
    build_kernels(sources, lambda done, total: None)
