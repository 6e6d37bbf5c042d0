"""Matmuls with quantized weights, and narrow ones whose K is cut into slices."""

import re

import numpy as np
import pytest
import torch

from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import Matmul
from recipec.compiler.ir.graph import Matrix
from recipec.compiler.passes import fusion
from recipec.compiler.passes.programs import finish
from recipec.ops.matmul.layouts import interleaved
from recipec.ops.matmul.linear import multiplied
from recipec.schema.errors import RecipeError
from recipec.schema.layouts import LAYOUTS
from recipec.schema.targets import SHARED_KIB
from tests.support.kernels.matrices import declare, integer_matrix, random_matrix, small_float
from tests.support.kernels.rig import BACKENDS, BFLOAT16_BACKENDS, Case, assert_agree, needs_gpu
from tests.support.kernels.rows import given_rows, keep, rows_of

INT4, ORDERED = "int4/128/bfloat16", "int4/32/float16 ordered"
FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8 blocks", "fp8 rows", INT4, ORDERED]
BYTES = np.arange(256)


def every_code_and_scale(layout):
    """Codes, scales, and the values that they stand for. Row r has scale r throughout, and every code."""
    finite = BYTES[BYTES % 128 != 127]
    if layout == "nvfp4":
        nibbles = (np.arange(32) + np.arange(32) // 16 * 5 + finite[:, None]) % 16
        values = small_float(nibbles, 2, 1) * small_float(finite, 4, 3)[:, None]
        return nibbles[:, 0::2] + 16 * nibbles[:, 1::2], finite[:, None].repeat(2, 1), values
    if layout == "mxfp4":
        exponents = np.arange(19, 137, 3)[:, None]
        nibbles = (np.arange(32) + np.arange(32) // 16 * 5 + exponents) % 16
        return (
            nibbles[:, 0::2] + 16 * nibbles[:, 1::2],
            exponents,
            small_float(nibbles, 2, 1) * 2.0 ** (exponents - 127),
        )
    exponents = np.arange(19, 143, 3) if layout == "mxfp8" else np.full(4, 127)
    codes = np.stack([np.roll(np.resize(finite, 256), row) for row in range(len(exponents))])
    scales = exponents[:, None].repeat(8, 1) if layout == "mxfp8" else None
    return codes, scales, small_float(codes, 4, 3) * 2.0 ** (exponents[:, None] - 127)


@pytest.mark.gpu_tier("gpu-bfloat16-*")
@pytest.mark.parametrize("layout", ["nvfp4", "mxfp4", "mxfp8", "fp8"])
@pytest.mark.parametrize("backend", [*BACKENDS, BFLOAT16_BACKENDS[0]])
def test_every_code_is_multiplied_exactly(backend, layout):
    """Its rows are made long enough for the pipelined loop."""
    parts = every_code_and_scale(layout)
    codes, scales, values = (a if a is None else np.tile(a, max(1, 128 // parts[2].shape[1])) for a in parts)
    case, columns, layout = Case(backend), values.shape[1], LAYOUTS[layout].for_matmuls
    codes = interleaved(torch.from_numpy(codes).byte()) if LAYOUTS[layout].interleaved else codes
    parts = [None if a is None else case.given(name, a, dtype="uint8") for name, a in (("c", codes), ("s", scales))]
    case.graph.storage.quantized["net.weight"] = (Matrix(parts[0], layout, parts[1]),)
    out = rows_of(case, columns, columns).logits(case.given("x", torch.eye(columns)), "weight", "out")
    assert np.array_equal(case.check(kernels_only=True)(out).T, values)


@pytest.mark.parametrize("layout", ["nvfp4", "mxfp4"])
def test_the_cpu_multiplies_codes_in_the_order_that_format_1_holds(layout):
    codes, scales, values = map(torch.from_numpy, every_code_and_scale(layout))
    found = multiplied(torch.eye(32), layout, codes.byte(), scales.byte(), None, None, range(len(codes)))
    assert torch.equal(found.T.double(), values)


@pytest.mark.gpu_tier("gpu-bfloat16-*/32/float16", "gpu-bfloat16-*/128/bfloat16/symmetric")
@pytest.mark.parametrize("layout", [name for name, own in LAYOUTS.items() if own.integer])
@pytest.mark.parametrize("backend", [*BACKENDS, BFLOAT16_BACKENDS[0]])
def test_every_integer_code_and_zero_is_multiplied_exactly(backend, layout):
    case, own, rows = Case(backend), LAYOUTS[layout], torch.arange(16)[:, None]
    codes, groups = (torch.arange(128) + torch.arange(128) // 16 + rows) % 16, torch.arange(128) // own.scale_columns
    zeros = (rows + torch.arange(own.block_groups)) % 16 if own.has_zeros else torch.full((16, 4), 8)
    scales = (case.noise(16, own.block_groups) * 2.0 ** (4 - 2 * rows)).to(getattr(torch, own.scale))  # some subnormal
    case.graph.storage.quantized["net.weight"] = (integer_matrix(case, "w", own, codes, scales, zeros),)
    out = rows_of(case, 128, 128).logits(case.given("x", torch.eye(128)), "weight", "out")
    assert torch.equal(case.check(kernels_only=True)(out).T, (codes - zeros[:, groups]) * scales[:, groups].float())


@pytest.mark.parametrize("layout", ["nvfp4", "mxfp8", "fp8"])
def test_the_bfloat16_instruction_gives_what_the_float32_form_does(layout):
    """The interpreter multiplies in float32. A GPU multiplies in one line of PTX, which this follows over all bytes."""
    case = Case(("gpu", "bfloat16"))
    declare(case, "weight", layout, 16, 128)
    rows_of(case, 512, 1).linear(case.given("x", torch.zeros(512, 128)), "weight")
    sources = {"sm_80": {}}
    finish("case", case.graph, sources)
    (text,) = (source.text for source in sources["sm_80"].values() if source.symbol == "linear")
    (addend,) = set(re.findall(r'"{ .reg .b32 z; mov.b32 z, 0x(\w{4})\1; fma.rn.bf16x2 \$0, \$1, \$2, z; }"', text))
    selectors = re.findall(r'"prmt\.b32 \$0, \$1, 0, 0x(\w{4});"', text)
    assert text.count("inline_asm") == text.count("fma.rn.bf16x2") + len(selectors)
    # From the lowest nibble: a byte, that byte's sign (8 + its index), the next byte and its sign.
    assert selectors == ([] if layout.endswith("4") else [f"{9 + n:X}{1 + n}{8 + n:X}{n}" for n in (0, 2)])

    def widened(bits):
        return (np.asarray(bits, np.uint32) << 16).view(np.float32).astype(np.float64)

    def fma(a, b):
        bits = (a * b + widened([int(addend, 16)])).astype(np.float32).view(np.uint32)
        return widened((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    e4m3, small_e4m3 = small_float(BYTES, 4, 3), widened(BYTES >> 7 << 15 | BYTES % 128 << 4)
    if layout == "fp8":
        actual, expected = fma(small_e4m3, 2.0**120), e4m3
    elif layout == "mxfp8":
        exponents = np.arange(19, 143)[:, None]  # below these, values are too small for bfloat16
        actual, expected = 256 * fma(small_e4m3, widened(exponents + 112 << 7)), e4m3 * 2.0 ** (exponents - 127)
    else:
        nibbles = np.arange(16)[:, None]
        actual = 256 * fma(widened(nibbles >> 3 << 15 | nibbles % 8 << 6), fma(fma(small_e4m3, 2.0**120), 2.0**118))
        expected = small_float(nibbles, 2, 1) * e4m3
    assert np.array_equal(actual, expected)


@pytest.mark.slow(but=["interpreter-12-9-*"])
@pytest.mark.gpu_tier(
    "gpu-bfloat16-8-7-576-1536-*", "gpu-bfloat16-128-50-32-32-nvfp4", "gpu-bfloat16-128-50-32-32-int4*"
)
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("capacity", "live", "hidden", "wide"),
    [
        (12, 9, 96, 160),  # no size is a multiple of a tile
        (128, 50, 32, 32),  # a tile of padding, and inputs that a launch of their own reorders
        (1, 1, 2560, 640),
        (8, 7, 576, 1536),
        (32, 30, 2560, 6144),
        (64, 41, 2560, 6144),
        (516, 300, 2048, 8192),
        (4096, 2100, 1024, 3584),
    ],
)
def test_a_gated_layer(backend, kind, capacity, live, hidden, wide):
    case = Case(backend)
    needs_gpu(case, hidden > 100)
    net = rows_of(case, capacity, live)
    declare(case, "o", kind, hidden, hidden)
    declare(case, "up", kind, 2 * wide, hidden, unit_rows=wide)
    declare(case, "down", kind, hidden, wide, unit_rows=16)
    declare(case, "head", kind, 27, hidden)
    case.given("net.up_bias", case.noise(2 * wide))
    case.given("net.norm", 1 + case.noise(hidden, scale=0.2))
    x = given_rows(case, "x", case.noise(live, hidden), capacity)
    x = net.add(x, net.linear(x, "o"))
    x = net.add(x, net.linear(net.swiglu(net.linear(net.rms_norm(x, "norm", 1e-5), "up")), "down"))
    logits = net.logits(net.rms_norm(x, "norm", 1e-5), "head", "logits")
    fusion.fuse(case.graph)
    assert [op.name for op in case.graph.ops] == ["linear"] * 4
    result = case.check()(logits)
    assert result[:live].isfinite().all()
    assert result[live:].isnan().all()


@pytest.mark.gpu_tier("gpu-bfloat16-nvfp4-*", "gpu-bfloat16-int4*")
@pytest.mark.parametrize(
    ("kind", "inputs", "slices"),
    [("plain", 2048, 4), ("nvfp4", 1024, 4), ("mxfp8", 1280, 2), ("fp8 blocks", 1024, 4), (INT4, 1024, 4)],
)
def test_a_narrow_matmul_in_slices(backend, kind, inputs, slices):
    case = Case(backend)
    declare(case, "weight", kind, 19, inputs)
    assert Matmul(1, 19, inputs, kind.split()[0]).slices == slices
    for capacity in (4, 160 if case.where == "gpu" else 40):  # slices side by side, and in turn
        x = given_rows(case, f"x {capacity}", case.noise(3, inputs), capacity)
        rows_of(case, capacity, 3).logits(x, "weight", f"out {capacity}")
    case.check()


@pytest.mark.parametrize(
    ("kind", "capacity", "sections", "outputs", "inputs"),
    [
        ("plain", 4, 3, 20, 32),
        ("mxfp8", 4, 3, 20, 96),
        ("mxfp8", 40, 2, 40, 32),
        (ORDERED, 4, 3, 20, 96),
        ("mxfp8", 8, 8, 1024, 4096),
        ("mxfp8", 516, 2, 1024, 4096),
    ],
)
def test_each_section_multiplies_its_own_inputs(backend, kind, capacity, sections, outputs, inputs):
    case = Case(backend)
    needs_gpu(case, inputs > 100)
    declare(case, "weight", kind, sections * outputs, inputs)
    x, net = case.noise(3, sections * inputs), rows_of(case, capacity, 3)
    rows = given_rows(case, "x", x, capacity)
    last = net.logits(given_rows(case, "last x", x[:, -inputs:], capacity), "weight", "last")
    out = keep(case, net.linear_in_sections(rows, "weight", sections))
    view = case.check()
    assert_agree(view(out)[:3, -outputs:], view(last)[:3, -outputs:], case.dtype, "the last section")


def test_segments_fill_their_own_columns_and_take_no_epilogue(backend):
    case = Case(backend)
    net, sizes = rows_of(case, 4, 3), {"mxfp8": 21, "plain": 7, "nvfp4": 36}
    segments = tuple(random_matrix(case, kind, kind, rows, 32) for kind, rows in sizes.items())
    case.graph.storage.quantized["net.mixed"] = segments
    bias = case.noise(64).bfloat16().float()
    case.given("net.mixed_bias", bias)
    x, apart = given_rows(case, "x", case.noise(3, 32), 4), []
    for kind, segment in zip(sizes, segments, strict=True):
        case.graph.storage.quantized[f"net.{kind}"] = (segment,)
        apart.append(net.logits(x, kind, f"{kind} alone"))
    joined = case.graph.result("joined", (4, 64), case.dtype)
    net.multiply(x, "mixed", joined, bias=net.weight("mixed_bias"))
    net.swiglu(net.linear(x, "mixed"))
    fusion.fuse(case.graph)
    assert [op.name for op in case.graph.ops] == [*["linear"] * 9, "swiglu"]
    view = case.check()
    expected = torch.cat([view(part)[:3] for part in apart], dim=1) + bias
    torch.testing.assert_close(view(joined)[:3], expected.to(view(joined).dtype))


@pytest.mark.gpu_tier("gpu-bfloat16-2560-640-plain", "gpu-bfloat16-2560-640-nvfp4", "gpu-bfloat16-2560-6144-int4*")
@pytest.mark.parametrize("kind", ["plain", *FORMATS])
@pytest.mark.parametrize(("outputs", "inputs"), [(513, 2560), (2560, 640), (2560, 6144), (10240, 2560)])
def test_every_tile_gives_a_row_the_same_bits(backend, kind, outputs, inputs):
    case = Case(backend)
    needs_gpu(case, True)
    declare(case, "weight", kind, outputs, inputs)
    x, outs = case.noise(3, inputs), []
    for capacity in (4, 16, 32, 64, 516, 4096):
        rows = given_rows(case, f"x {capacity}", x, capacity)
        outs.append(rows_of(case, capacity, 3).logits(rows, "weight", f"out {capacity}"))
    first, *others = map(case.check(kernels_only=True), outs)
    assert all(torch.equal(other[:3], first[:3]) for other in others)


@pytest.mark.parametrize("target", SHARED_KIB)
def test_default_tiles_keep_the_order_over_k(target):
    for layout in LAYOUTS:
        for rows in (1, 12, 32, 48, 128, 516, 16384):
            dense = [(513, 2560), (2560, 640), (2560, 6144), (576, 1280), (248320, 2560)]
            dense.append((64, 128 if LAYOUTS[layout].integer else 32))  # with its padding
            matmuls = [Matmul(rows, *shape, layout) for shape in dense]
            matmuls += [Matmul(rows, 1280, 2560, layout, experts, 8, rows > 32) for experts in (8, 512)]
            for matmul in matmuls:
                assert matmul.suits(tiles.matmul_tile(target, "bfloat16", matmul)), matmul


def test_a_row_that_ends_within_a_word_is_refused():
    case = Case(("gpu", "bfloat16"))
    declare(case, "weight", "fp8 rows", 16, 30)
    rows_of(case, 1, 1).linear(case.given("x", torch.zeros(1, 30)), "weight")
    with pytest.raises(RecipeError, match=r"net\.weight\.codes has 30 columns, and a GPU needs a multiple of 4"):
        finish("case", case.graph, {"sm_90": {}})
