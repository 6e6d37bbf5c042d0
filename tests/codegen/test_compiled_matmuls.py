"""What Triton makes of a short tile. Its shared memory shows whether the loop is the one that the tile rules assume."""

import pytest

from recipec.codegen.build import compile_all
from recipec.codegen.kernels.matmul.linear import linear
from recipec.codegen.kernels.matmul.multiply import matmul_of
from recipec.codegen.site import Site
from recipec.codegen.tuning import tiles
from recipec.schema.buffers import Buffer
from recipec.schema.program import Op

pytest.importorskip("triton", reason="Triton installs on Linux only")


def compiled(target, inputs):
    """Its shared memory, its tile's stages and the bytes of one."""
    forms = {"x": ("bfloat16", (8, inputs)), "count": ("int32", (1,)), "out": ("bfloat16", (8, 32768))}
    forms |= {"weight": ("uint8", (32768, inputs)), "scales": ("uint8", (32768, inputs // 32))}
    buffers = {name: Buffer(name, "scratch", "scratch", *form) for name, form in forms.items()}
    site = Site(Op("linear", "verify", {}, {}, {"layout": "mxfp8"}), "linear", target, buffers, {})
    linear(site)
    [call], matmul = site.launches, matmul_of(site.op, buffers)
    [made] = compile_all([(target, call.kernel)], lambda done, total: None)
    tile = tiles.matmul_tile(target, "bfloat16", matmul)
    return made["shared_bytes"], tile.stages, matmul.stage_bytes(tile)


@pytest.mark.slow(but=["sm_90"])
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_a_pipelined_tile_takes_little_beside_its_stages(target):
    shared_bytes, stages, stage_bytes = compiled(target, inputs=1280)
    assert 0 < shared_bytes - stages * stage_bytes <= 2048


@pytest.mark.slow
def test_an_unaligned_tile_keeps_to_mma_sync_which_holds_one_stage_fewer():
    shared_bytes, stages, stage_bytes = compiled("sm_100", inputs=1312)
    assert (stages - 2) * stage_bytes < shared_bytes <= (stages - 1) * stage_bytes
