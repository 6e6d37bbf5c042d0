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

ROWS = {"x": ("bfloat16", (8, 2048)), "count": ("int32", (1,)), "out": ("bfloat16", (8, 512))}
WEIGHTS = {
    "plain": {"weight": ("bfloat16", (512, 2048))},
    "mxfp8": {"weight": ("uint8", (512, 2048)), "scales": ("uint8", (512, 64))},
}


def compiled(target, layout, in_progress=None):
    """The launch, its shared memory, its tile's stages and the bytes of one."""
    buffers = {name: Buffer(name, "scratch", "scratch", *form) for name, form in (ROWS | WEIGHTS[layout]).items()}
    site = Site(Op("linear", "verify", {}, {}, {"layout": layout}), "linear", target, buffers, {}, in_progress)
    linear(site)
    [call], matmul = site.launches, matmul_of(site.op, buffers)
    [made] = compile_all([(target, call.kernel)], lambda done, total: None)
    tile = tiles.matmul_tile(target, "bfloat16", matmul)
    return call, made["shared_bytes"], tile.stages, matmul.stage_bytes(tile)


@pytest.mark.slow(but=["it keeps to mma.sync"])
@pytest.mark.parametrize(
    ("target", "in_progress"),
    [
        pytest.param("sm_90", frozenset(), id="a wait in the loop leaves it pipelined"),
        pytest.param("sm_100", None, id="it keeps to mma.sync"),
    ],
)
def test_a_short_tile_holds_all_its_stages_but_one(target, in_progress):
    call, shared_bytes, stages, stage_bytes = compiled(target, "plain", in_progress)
    assert ("x" in call.early) == (in_progress is not None)
    assert shared_bytes == (stages - 1) * stage_bytes


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_a_pipelined_tile_takes_little_beside_its_stages(target):
    _, shared_bytes, stages, stage_bytes = compiled(target, "mxfp8")
    assert 0 < shared_bytes - min(stages, 2) * stage_bytes <= 1024  # a slice has two steps
