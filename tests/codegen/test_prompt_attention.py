"""The prompt attention of sm_90, which is in Gluon."""

import pytest
import torch

from recipec.codegen.tuning import attention_tiles
from recipec.compiler.ir.rows import Lanes
from recipec.compiler.layers.attention import AttentionShape
from tests.support.kernels.attending import Layer
from tests.support.kernels.rig import BFLOAT16_BACKENDS, Case

# A shape, the layer's options, and the chunk's position and rows.
CASES = {
    "plain": (AttentionShape(3, 1, 128, growth=(0.5, 200)), {}, (660, 50)),
    "first-page": (AttentionShape(2, 1, 64, gated=True), {"shift": 1}, (0, 70)),
    "ring": (AttentionShape(1, 1, 64, window=300, sinks=True, cap=2.0), {"ring": True}, (700, 200)),
    "fp8": (AttentionShape(2, 1, 256, gated=True), {"fp8": True}, (250, 40)),
    "fp8-ring": (AttentionShape(2, 2, 128, window=70, cap=2.0), {"fp8": True, "ring": True}, (400, 20)),
    "one-team": (AttentionShape(1, 1, 64), {"fp8": True}, (3, 50)),
}


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    """So that a chunk of more than 64 queries gets two teams."""
    monkeypatch.setattr(attention_tiles, "MULTIPROCESSORS", {"sm_90": 1})


@pytest.mark.slow(but=["emulated-plain", "emulated-fp8"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_kernels(backend, name):
    shape, options, (position, rows) = CASES[name]
    layer = Layer(Case(backend), shape, shape.head_size, 1, position + rows, **options)
    layer.check_kernels((Lanes(1, rows + 10, prompt=True),), [(position, rows)])


@pytest.mark.slow
@pytest.mark.gpu_tier("gpu-bfloat16-shape1")
@pytest.mark.parametrize("shape", [AttentionShape(3, 1, 128), AttentionShape(1, 1, 256, window=150)])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_row_has_the_same_bits_however_its_prompt_is_cut(backend, shape):
    results = []
    for cuts in ([(0, 300, 320)], [(0, 45, 64), (45, 280, 320), (280, 300, 20)]):
        layer = Layer(Case(backend), shape, shape.head_size, lanes=1, context=320)
        layer.invent_history([0])
        x = layer.case.noise(300, layer.columns)
        outputs = [layer.kept((Lanes(1, width, True),), [(start, x[start:end])]) for start, end, width in cuts]
        view = layer.case.check(kernels_only=True)
        results.append(
            torch.cat([view(out)[: end - start] for out, (start, end, _) in zip(outputs, cuts, strict=True)])
        )
    assert torch.equal(*results)
