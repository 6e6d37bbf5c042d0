"""The loop of a matmul with few rows, in bfloat16 and under tiles of every form. Without a GPU it is emulated."""

import pytest

from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import MatmulTile
from tests.support.kernels import emulation
from tests.support.kernels.matrices import declare
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case
from tests.support.kernels.rows import given_rows, rows_of

INTEGERS = ["int4/128/bfloat16/symmetric", "int4/32/float16 ordered", "int4/64/float32"]
KINDS = ["plain", "nvfp4", "mxfp4", "mxfp8", "fp8 blocks", "fp8 rows", *INTEGERS]


def multiplied(backend, monkeypatch, kind, outputs, inputs, tile):
    case, live = Case(backend), max(1, tile.rows - 1)
    monkeypatch.setattr(tiles, "matmul_tile", lambda *_: tile)
    declare(case, "weight", kind, outputs, inputs)
    rows_of(case, tile.rows, live).logits(given_rows(case, "x", case.noise(live, inputs), tile.rows), "weight", "out")
    return case


@pytest.mark.slow(but=["emulated-ragged-*"])
@pytest.mark.gpu_tier("gpu-bfloat16-slices*", "gpu-bfloat16-shallow-nvfp4", "gpu-bfloat16-an idle*-nvfp4")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("outputs", "inputs", "tile"),
    [
        pytest.param(20, 896, MatmulTile(1, 16, 256, warps=1, stages=2), id="ragged"),
        pytest.param(64, 896, MatmulTile(16, 64, 256, warps=2, stages=3), id="two fragments each way"),
        pytest.param(32, 2560, MatmulTile(4, 32, 256, warps=8, stages=2), id="slices with ragged steps"),
        pytest.param(112, 2560, MatmulTile(16, 48, 128, warps=12, stages=2), id="slices with idle warps"),
        pytest.param(112, 512, MatmulTile(32, 96, 256, warps=3, stages=2), id="an idle warp and 32 rows"),
        pytest.param(32, 640, MatmulTile(32, 32, 128, warps=2, stages=4), id="shallow"),
        pytest.param(64, 384, MatmulTile(2, 64, 512, warps=4, stages=4), id="one step, and little of x"),
    ],
)
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_any_tile(backend, monkeypatch, kind, outputs, inputs, tile):
    multiplied(backend, monkeypatch, kind, outputs, inputs, tile).check()


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("wait_for_stage()\n        tl.debug_barrier()", "wait_for_stage()", "a race"),
        ("wait_group 1", "wait_group 2", "read before it is written"),
        ("% 2 * 64", "% 2 * 0", "a bank conflict"),
    ],
)
def test_the_emulation_catches(monkeypatch, old, new, fault):
    mended = emulation._mended
    monkeypatch.setattr(emulation, "_mended", lambda text: mended(text).replace(old, new))
    case = multiplied(("emulated", "bfloat16"), monkeypatch, "nvfp4", 32, 896, MatmulTile(1, 32, 256, 2, 3))
    with pytest.raises(Exception, match=fault):
        case.check()
