"""The trainer's kernels against torch: in Triton's interpreter in float32, and on a GPU in bfloat16."""

from unittest import mock

import pytest
import torch

from recipec.codegen.build import compile_all
from recipec.compiler.drafters.dspark.config import BlockMask
from recipec.schema.targets import SHARED_KIB
from recipec.tools.train import attention, kernels, loss
from tests.support.kernels.interpreter import _interpreted, _without_idle_work

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ATTENTION = {  # the mask, the block's size and the heads' width
    "causal": (BlockMask(causal=True, reach=70), 4, 64),
    "odd": (BlockMask(causal=False, reach=128), 3, 16),
    "whole": (BlockMask(causal=True), 1, 128),
}


@pytest.fixture
def drawn(device, monkeypatch):
    """Makes random tensors for kernels."""

    def interpret(source, grid, tensors):
        with _without_idle_work():
            _interpreted(source.text, source.name)[grid](*(own.detach() for own in tensors))

    if device == "cpu":
        monkeypatch.setattr(kernels, "run_on", lambda _: True)
        monkeypatch.setattr(kernels, "_run", interpret)
    chance, dtype = torch.Generator().manual_seed(0), torch.float32 if device == "cpu" else torch.bfloat16
    return lambda *shape: torch.randn(shape, generator=chance).to(device, dtype)


def assert_as_in_torch(function, inputs, drawn):
    """Its value and its gradients."""

    def results(*own):
        own = [one.clone().requires_grad_() for one in own]
        return function(*own), own

    found, leaves = results(*inputs)
    given = drawn(*found.shape)
    with mock.patch.object(kernels, "run_on", lambda _: False):
        expected, exact = results(*(own.float() for own in inputs))
    assert type(found.grad_fn) is not type(expected.grad_fn)
    gradients = torch.autograd.grad(found, leaves, given), torch.autograd.grad(expected, exact, given.float())
    for own, right in [(found, expected), *zip(*gradients, strict=True)]:
        assert (own - right).norm() < (2**-7 if found.is_cuda else 1e-5) * right.norm()


@pytest.mark.gpu_tier("cuda-4200")
@pytest.mark.parametrize("tokens", [37, 4200])
@pytest.mark.parametrize("device", DEVICES)
def test_compare(drawn, device, tokens):
    logits, p, share = 3 * drawn(2, 3, 4, tokens), (3 * drawn(2, 6, tokens)).softmax(2), torch.tensor(0.6).to(device)
    figures = loss.compare(gradient := logits.float().clone(), p.float(), share)
    torch.testing.assert_close(loss.fused_compare(logits, p, share), figures, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(logits, gradient.to(logits.dtype))


@pytest.mark.gpu_tier("cuda")
@pytest.mark.parametrize("device", DEVICES)
def test_turn(drawn):
    angles = drawn(64, 32).float()
    inputs = drawn(2, 64, 3, 64), drawn(64).float()
    assert_as_in_torch(lambda x, gain: attention.turned(x, gain, angles.cos(), angles.sin(), 0.1), inputs, drawn)


@pytest.mark.slow(but=["cpu-whole"])
@pytest.mark.gpu_tier("cuda-causal")
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("device", DEVICES)
def test_attend(drawn, device, name):
    mask, size, width = ATTENTION[name]
    rows, firsts = 64 * size, torch.tensor([0, 63, 127], device=device)
    inputs = drawn(3, rows, 4, width), drawn(3, 192 + rows, 2, width), drawn(3, 192 + rows, 2, width)
    assert_as_in_torch(lambda *own: attention.attended(*own, firsts, mask, size), inputs, drawn)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_86", "sm_120"])
def test_the_widest_heads_fit_the_least_shared_memory(monkeypatch, target):
    sources = []
    monkeypatch.setattr(kernels, "run_on", lambda _: True)
    monkeypatch.setattr(kernels, "_load", sources.extend)
    q, k = (torch.zeros(1, rows, 1, 128, dtype=torch.bfloat16, requires_grad=True) for rows in (448, 1024))
    with kernels.gathering():
        attention.attended(q, k, k, torch.zeros(1, dtype=torch.int64), BlockMask(), 7).sum().backward()
    made = compile_all([(target, source) for source in sources], lambda *_: None)
    assert len(made) == 3 and max(own["shared_bytes"] for own in made) <= SHARED_KIB[target] * 1024
