"""The loop of a quantized matmul with many rows on sm_90, under tiles of every form. Without a GPU it is emulated."""

import re
import subprocess

import pytest
import torch

from recipec.codegen.build import compile_all
from recipec.codegen.kernels.matmul import warpgroups
from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import MatmulTile
from recipec.compiler.passes import fusion
from recipec.compiler.passes.activations import multiply_in_fp8
from recipec.compiler.passes.programs import finish
from recipec.runtime.devices import local_target
from tests.support import EMULATED
from tests.support.kernels import emulation
from tests.support.kernels.matrices import declare
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case
from tests.support.kernels.rows import given_rows, keep, rows_of

INTEGERS = ["int4/128/bfloat16", "int4/32/float16 ordered", "int4/64/float32/symmetric", "int4/32/float32"]
KINDS = ["nvfp4", "mxfp4", "mxfp8", "fp8 blocks", "fp8 rows", *INTEGERS]
IN_FP8 = ["mxfp8 in fp8", "fp8 blocks in fp8", "fp8 rows in fp8"]
TALLEST = MatmulTile(256, 128, 128, warps=8, stages=2)


def with_tile(backend, monkeypatch, kind, outputs, inputs, tile):
    if backend[0] == "gpu" and (EMULATED or local_target()) != "sm_90":
        pytest.skip("only sm_90 has this loop")
    case, rule = Case(backend), tiles.matmul_tile
    monkeypatch.setattr(tiles, "matmul_tile", lambda *given: tile if given[-1].rows > 32 else rule(*given))
    declare(case, "weight", kind.removesuffix(" in fp8"), outputs, inputs)
    return case


def multiplied(case, kind, inputs, capacity, live):
    rows = given_rows(case, "x", case.noise(live, inputs), capacity)
    keep(case, rows_of(case, capacity, live).linear(rows, "weight"))
    if kind in IN_FP8:
        multiply_in_fp8(case.graph)
    return case


@pytest.mark.slow(but=["emulated-slices-nvfp4", "emulated-laps-int4/32/float16*", "emulated-laps-mxfp8 in fp8"])
@pytest.mark.parametrize("kind", KINDS + IN_FP8)
@pytest.mark.parametrize(
    ("outputs", "inputs", "tile"),
    [
        pytest.param(40, 1024, TALLEST, id="slices"),
        pytest.param(72, 896, MatmulTile(64, 64, 128, warps=4, stages=3), id="laps"),
        pytest.param(144, 128, MatmulTile(128, 128, 128, warps=8, stages=4), id="one step"),
    ],
)
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_any_tile(backend, monkeypatch, kind, outputs, inputs, tile):
    case = with_tile(backend, monkeypatch, kind, outputs, inputs, tile)
    multiplied(case, kind, inputs, tile.rows + 6, tile.rows + 3).check()


@pytest.mark.gpu_tier("gpu-bfloat16")
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_codes_are_rescaled_alike_in_the_loop_and_before_it(backend, monkeypatch):
    case, outs = with_tile(backend, monkeypatch, "mxfp8", 20, 384, MatmulTile(64, 64, 128, 4, 4)), []
    monkeypatch.setattr(warpgroups, "_RESCALED_ROWS", 128)
    x = case.noise(3, 384)
    for rows in (64, 128):
        outs.append(rows_of(case, rows, 3).logits(given_rows(case, f"x {rows}", x, rows), "weight", f"out {rows}"))
    multiply_in_fp8(case.graph)
    assert ["rescaled" in op.workspace for op in finish("case", case.graph, {"sm_90": {}}).ops] == [False, True]
    within, before = map(case.check(kernels_only=True), outs)
    assert torch.equal(within[:3], before[:3])


def two_matmuls(case, kind, rows, gated):
    net = rows_of(case, rows, 5)
    declare(case, "up", kind, 256 * (1 + gated), 128)
    declare(case, "down", kind, 32, 256)
    wide = net.linear(given_rows(case, "x", case.noise(5, 128), rows), "up")
    out = keep(case, net.linear(net.swiglu(wide) if gated else wide, "down"))
    fusion.fuse(case.graph)
    return out


@pytest.mark.slow(but=["emulated-nvfp4-True"])
@pytest.mark.gpu_tier("gpu-bfloat16-nvfp4-True")
@pytest.mark.parametrize(("kind", "gated"), [("nvfp4", True), ("mxfp8", True), ("fp8 rows", False)])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_matmul_that_orders_the_next_ones_inputs_changes_no_bit(backend, monkeypatch, kind, gated):
    results = []
    for rows in (64, 8):
        case = with_tile(backend, monkeypatch, kind, 16, 128, MatmulTile(64, 64, 128, 4, 4))
        out = two_matmuls(case, kind, rows, gated)
        assert torch.equal(case.check()(out)[:5], case.run_torch()(out)[:5])
        results.append(case.check(kernels_only=True)(out)[:5])
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("kind", "rows", "targets", "run"),
    [
        ("nvfp4", 4096, ["sm_90"], 32),
        ("mxfp8", 4096, ["sm_90"], 16),
        ("nvfp4", 4096, ["sm_89", "sm_90"], None),
        ("nvfp4", 8, ["sm_90"], None),
        ("plain", 4096, ["sm_90"], None),
        (INTEGERS[0], 4096, ["sm_90"], None),
    ],
)
def test_inputs_come_ordered_only_where_every_target_wants_them_so(kind, rows, targets, run):
    case = Case(("gpu", "bfloat16"))
    two_matmuls(case, kind, rows, gated=True)
    up, down = finish("case", case.graph, {target: {} for target in targets}).ops
    assert up.attributes.get("out_run") == down.attributes.get("x_run") == run
    assert not (run and "ordered" in down.workspace)


@pytest.mark.gpu
@pytest.mark.gpu_tier("nvfp4")
@pytest.mark.parametrize("kind", KINDS)
def test_the_tallest_tile_gives_every_row_a_short_ones_bits(monkeypatch, kind):
    case = with_tile(("gpu", "bfloat16"), monkeypatch, kind, 2048, 2048, TALLEST)
    x, outs = case.noise(8, 2048), []
    for name, rows in (("tall", x.repeat(128, 1)), ("short", x)):
        outs.append(rows_of(case, len(rows), len(rows)).logits(case.given(f"x {name}", rows), "weight", name))
    tall, short = map(case.check(kernels_only=True), outs)
    assert torch.equal(tall, short.repeat(128, 1))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "not close"),
        ("@first_lane mbarrier.arrive.shared.b64 _, [held0 + 8];", "", "hang"),
    ],
)
def test_the_emulation_catches(monkeypatch, old, new, fault):
    mended = emulation._mended
    monkeypatch.setattr(emulation, "_mended", lambda text: mended(text).replace(old, new))
    case = with_tile(("emulated", "bfloat16"), monkeypatch, "nvfp4", 16, 512, MatmulTile(64, 64, 128, 4, 2))
    with pytest.raises(Exception, match=fault):
        multiplied(case, "nvfp4", 512, 64, 3).check()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "fp8 blocks", "int4/128/bfloat16", *IN_FP8[:2]])
def test_the_assembler_leaves_a_running_wgmmas_registers_alone(monkeypatch, tmp_path, kind):
    """It has been seen to move into them, where an operand was a mere copy of a value from the step before."""
    from triton import knobs

    case, sources = with_tile(("emulated", "bfloat16"), monkeypatch, kind, 128, 2048, TALLEST), {"sm_90": {}}
    finish("case", multiplied(case, kind, 2048, 256, 1).graph, sources)
    jobs = [("sm_90", source) for source in sources["sm_90"].values() if source.symbol == "linear"]
    (tmp_path / "cubin").write_bytes(compile_all(jobs, lambda done, total: None)[0]["cubin"])
    listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "cubin"], text=True)
    groups, longest = [set()], 0  # the registers that running instructions read
    for name, operands in re.findall(r"\w\*/ +(?:@\S+ )?(\S+) ([^;]*);", listing):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if "GMMA" in name:
            groups[-1] |= set(range(registers[1], registers[1] + 4))
            groups += [set()] * ("gsb0" in operands)
            longest = max(longest, *map(len, groups))
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif re.match(r"R\d", operands):
            assert not any(registers[0] in group for group in groups), f"{name} {operands}"
    assert longest >= 16  # or it has made each wait for the one before
