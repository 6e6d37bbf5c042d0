"""A round's attention in one launch, which is in Gluon and in bfloat16."""

import re

import pytest
import torch

from recipec.codegen.build import build_kernels
from recipec.codegen.kernels.attention import dense
from recipec.codegen.tuning import attention_tiles
from recipec.compiler.ir.rows import Lanes
from recipec.compiler.layers.attention import AttentionShape
from recipec.compiler.layers.selection import SelectorShape
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.compiler.passes.programs import finish
from tests.support.kernels.attending import Layer
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case

# A shape, the layer's options, the round's width, and each lane's position and rows.
CASES = {
    "step": (AttentionShape(4, 1, 128, growth=(0.5, 100)), {}, 1, [(200, 1), None, (0, 1), (900, 1)]),
    "round": (AttentionShape(3, 1, 96, gated=True), {}, 16, [(59, 13), (250, 9), (380, 16), (570, 9)]),
    "shifted": (AttentionShape(2, 2, 64), {"shift": 1}, 2, [(0, 2), (63, 2)]),
    "ring": (AttentionShape(2, 1, 64, window=100, sinks=True, cap=2.0), {"ring": True}, 8, [(378, 8), (2, 1)]),
    "fp8": (AttentionShape(2, 1, 256, gated=True), {"fp8": True}, 4, [(126, 4)]),
    # The new entry is in a split's first, second and third page.
    "fp8-long": (AttentionShape(2, 1, 256, gated=True), {"fp8": True}, 1, [(70, 1), (200, 1), (600, 1)]),
    "fp8-step": (AttentionShape(2, 2, 64, window=70, value_norm=True), {"fp8": True, "ring": True}, 1, [(400, 1)]),
}


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """So that short contexts give a split several pages: the first 4 go round 2 splits, and later ones round 4."""
    monkeypatch.setattr(dense, "MAX_KV_SPLITS", 4)
    monkeypatch.setattr(attention_tiles, "_FEW_SPLITS", 2)
    monkeypatch.setattr(attention_tiles, "_NEAR_PAGES", 2)


@pytest.mark.slow(but=["emulated-step", "emulated-fp8"])
@pytest.mark.gpu_tier("gpu-bfloat16-round", "gpu-bfloat16-ring", "gpu-bfloat16-fp8-long")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_kernels(backend, name):
    shape, options, width, lanes = CASES[name]
    context, rotary = max(sum(lane) for lane in lanes if lane), shape.head_size // (1 + shape.gated)
    layer = Layer(Case(backend), shape, rotary, len(lanes), context, **options)
    layer.check_kernels((Lanes(len(lanes), width),), lanes)
    assert layer.case.graph.ops[-1].name == "rope_attention"


@pytest.mark.slow
@pytest.mark.gpu_tier("gpu-bfloat16")
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_block_that_takes_kv_splits_in_turn_covers_them_all(backend, monkeypatch):
    monkeypatch.setattr(attention_tiles, "_CROWDED_BLOCKS", 1)
    test_kernels(backend, "round")


def outputs_of(backend, fp8, cuts, fused=True, broken=None, selector=None):
    """Of 13 rows that cross into a new page, which come in rounds of these (rows, width)."""
    layer = Layer(Case(backend), AttentionShape(3, 1, 128, gated=True), 64, 1, 256, selector, fp8=fp8)
    layer.invent_history([122])
    x, done, outputs = layer.case.noise(13, layer.columns), 0, []
    if broken:
        x[broken, 4 * 128] = torch.inf
    for rows, width in cuts:
        outputs.append((layer.kept((Lanes(1, width),), [(122 + done, x[done : done + rows])]), rows))
        done += rows
    if not fused:  # as beside a prefill chunk, where `rope_store` has a second reader
        layer.case.graph.ops += [op for op in layer.case.graph.ops if op.name == "attention"]
    fuse_attention(layer.case.graph)
    assert any(op.name == "rope_attention" for op in layer.case.graph.ops) == (fused and not selector)
    view = layer.case.check(kernels_only=True)
    return torch.cat([view(out)[:rows] for out, rows in outputs])


@pytest.mark.slow
@pytest.mark.gpu_tier("gpu-bfloat16-True")
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_row_has_the_same_bits_at_every_width_and_wherever_it_is_rotated(backend, fp8):
    whole = outputs_of(backend, fp8, [(13, 16)])
    assert torch.equal(whole, outputs_of(backend, fp8, [(1, 1), (1, 1), (8, 8), (1, 1), (2, 8)]))
    assert torch.equal(whole, outputs_of(backend, fp8, [(13, 16)], fused=False))


@pytest.mark.slow
@pytest.mark.gpu_tier("gpu-bfloat16")
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_row_of_sparse_attention_has_the_same_bits_at_every_width(backend):
    cuts, selector = ([(13, 16)], [(1, 1), (8, 8), (4, 8)]), SelectorShape(2, 128, group=4, budget=20)
    assert torch.equal(*(outputs_of(backend, False, own, selector=selector) for own in cuts))


@pytest.mark.parametrize("width", [1, 16])
def test_one_warp_adds_all_of_a_heads_kv_splits(monkeypatch, width):
    """Warps would add their parts in an order that follows the block's shape, which follows the width."""
    monkeypatch.undo()
    layer, sources = Layer(Case(("gpu", "bfloat16")), AttentionShape(16, 2, 128), 128, 1, 65536), {"sm_90": {}}
    layer.step((Lanes(1, width),), [(0, layer.case.noise(1, layer.columns))])
    fuse_attention(layer.case.graph)
    finish("case", layer.case.graph, sources)
    [text] = (source.text for source in sources["sm_90"].values() if source.symbol == "attend_round")
    [splits] = re.findall(r"split = gl.arange\(0, (\d+), gl.SliceLayout\(0, SHARES", text)
    [to_a_thread] = re.findall(r"SHARES = gl.constexpr\(gl.BlockedLayout\(\[1, (\d+)\], \[1, 32\]", text)
    assert int(splits) == 32 * int(to_a_thread) > 32


@pytest.mark.slow
@pytest.mark.gpu_tier("gpu-bfloat16-True")
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_broken_value_spoils_no_row_before_it(backend, fp8):
    sound, broken = (outputs_of(backend, fp8, [(13, 16)], broken=row) for row in (None, 8))
    assert torch.equal(sound[:8], broken[:8])
    assert not broken[8:].isfinite().all(1).any()


@pytest.mark.slow
def test_a_step_over_wide_fp8_heads_has_a_multiprocessor_to_each_block():
    layer, sources = Layer(Case(("gpu", "bfloat16")), AttentionShape(6, 1, 256), 64, 1, 1024, fp8=True), {"sm_90": {}}
    layer.step((Lanes(1, 1),), [(0, layer.case.noise(1, layer.columns))])
    fuse_attention(layer.case.graph)
    finish("case", layer.case.graph, sources)
    own = {name: source for name, source in sources["sm_90"].items() if source.symbol == "attend_round"}
    [kernel] = build_kernels({"sm_90": own}, lambda done, total: None)[0]["sm_90"].kernels.values()
    assert 2 * (kernel.shared_bytes + 1024) > 228 * 1024  # the driver adds 1 KiB to each block
