"""What Triton makes of a short tile. Its shared memory shows whether the loop is the one that the tile rules assume."""

import pytest
import torch

from recipec.codegen.build import compile_all
from recipec.codegen.kernels.matmul.linear import linear
from recipec.codegen.kernels.matmul.multiply import matmul_of
from recipec.codegen.site import Site
from recipec.codegen.tuning import tiles
from recipec.compiler.passes import fusion
from recipec.compiler.passes.programs import finish
from recipec.schema.buffers import Buffer
from recipec.schema.program import Op
from recipec.schema.targets import SHARED_KIB
from tests.support.kernels.matrices import declare
from tests.support.kernels.rig import Case
from tests.support.kernels.rows import rows_of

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


@pytest.mark.slow
def test_a_wide_tile_of_32_rows_leaves_room_for_its_epilogue():
    case, sources = Case(("gpu", "bfloat16")), {"sm_89": {}}
    declare(case, "o", "mxfp8", 2816, 128)
    declare(case, "up", "mxfp8", 4224, 2816)
    case.given("net.norm", torch.ones(2816))
    net = rows_of(case, 32, 1)
    x = net.linear(case.given("x", torch.zeros(32, 128)), "o")
    net.logits(net.rms_norm(x, "norm", 1e-5), "up", "out")
    fusion.fuse(case.graph)
    finish("case", case.graph, sources)
    [wide] = (source for source in sources["sm_89"].values() if "squares" in dict(source.signature))
    [made] = compile_all([("sm_89", wide)], lambda done, total: None)
    assert made["shared_bytes"] <= SHARED_KIB["sm_89"] * 1024
