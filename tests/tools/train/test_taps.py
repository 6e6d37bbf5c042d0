"""What the trainer learns from, against transformers."""

import random
from functools import partial

import pytest
import torch

from recipec.runtime.messages import Sampling
from recipec.tools.gpus import Gpu
from recipec.tools.train.generation import Answerer
from recipec.tools.train.prompts import Ask
from recipec.tools.train.taps import shown_buffers
from recipec.tools.train.target import Ends, Target
from tests.support import FULL, gemma
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import started
from tests.support.integers import Int4
from tests.support.quantized import quantized_pair
from tests.support.qwen import tiny_qwen
from tests.support.reference import reference_model
from tests.support.training import CPU

TAPS, REACH = (0, 1), 70
ROUNDING = {"rtol": 2**-8, "atol": 2e-4}  # of bfloat16, in which rows are stored


def int4(folder):
    """Its head too is in 4 bits, and in an order of its own."""
    plain = tiny_checkpoint(folder / "plain", "llama")
    return quantized_pair(plain, folder, {"proj|lm_head": Int4("gptq", ordered=2)})


TARGETS = {
    "llama": lambda folder: [tiny_checkpoint(folder, "llama", max_position_embeddings=1024)] * 2,
    "int4": int4,
    "hybrid": lambda folder: [tiny_qwen(folder, "qwen3_next")] * 2,
    "gemma": lambda folder: (folder, gemma.tiny_gemma(folder, "gemma4", gemma.GEMMA4)),
}


def answerer_of(engine):
    columns = sum(own.shape[1] for own in shown_buffers(engine, engine.catalog.rounds[1][1]))
    return Answerer(engine, REACH, columns, torch.device("cpu" if engine.device.is_host else "cuda"))


def answered(engine, prompts, tokens):
    answerer, finished = answerer_of(engine), []
    for seed, prompt in enumerate(prompts):
        answerer.send(Ask(tuple(prompt), Sampling(max_tokens=tokens + seed, seed=seed, ignore_eos=True), "training"))
    while answerer.open:
        finished += answerer.step()
    assert len(finished) == len(prompts)
    return finished


def as_floats(rows):
    return rows.float().cpu()


@pytest.mark.slow(but=["llama"])
@pytest.mark.parametrize("name", TARGETS)
def test_rows_hold_the_taps_and_lead_to_the_logits(tmp_path, name):
    checkpoint, twin = TARGETS[name](tmp_path / "checkpoint")
    bundle = Target.open(str(checkpoint), [], CPU).compiled(tmp_path / "bundle", TAPS, 1)
    model = twin if isinstance(twin, torch.nn.Module) else reference_model(twin)
    chance, ends = random.Random(0), Ends.of(bundle)
    lengths = [1, 60, 58, 500, 9] if name == "llama" else [60, 90, 1]  # 500 takes two chunks beside the rounds
    with started(bundle, prefix_cache=False) as engine:
        finished = answered(engine, [chance.choices(range(3, 200), k=length) for length in lengths], tokens=12)
        recomputed = list(answerer_of(engine).recompute([own.answer for own in finished]))

    for own, again in zip(finished, recomputed, strict=True):
        first, hidden = max(0, len(own.ask.prompt) - REACH), ends.head.shape[1]
        assert own.answer.tokens == [*own.ask.prompt, *own.output][first:]
        with torch.no_grad():
            expected = model(torch.tensor([[*own.ask.prompt, *own.output[:-1]]]), output_hidden_states=True)
        states = torch.cat([expected.hidden_states[tap] for tap in (*TAPS, -1)], dim=2)[0, first:]
        torch.testing.assert_close(as_floats(own.rows), states, **ROUNDING)
        torch.testing.assert_close(as_floats(again), states, **ROUNDING)
        logits = ends.capped(states[:, -hidden:] @ ends.head.T)
        torch.testing.assert_close(logits, expected.logits[0, first:], atol=2e-4, rtol=0)


@pytest.mark.slow
def test_a_preempted_request_keeps_its_rows(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "checkpoint", "llama")
    bundle = Target.open(str(checkpoint), [], CPU).compiled(tmp_path / "bundle", TAPS, 1)
    prompts, rows = [range(3 + index, 63 + index) for index in range(3)], []
    for pages in (None, 6):
        with started(bundle, prefix_cache=False, pages=pages) as engine:
            rows.append({own.ask.prompt: as_floats(own.rows) for own in answered(engine, prompts, tokens=72)})
            assert bool(engine.status().preemptions) == bool(pages)
    torch.testing.assert_close(*rows, rtol=2**-7, atol=2e-4)  # both are rounded


@pytest.mark.slow
@pytest.mark.skipif(not FULL, reason="it takes minutes; set RECIPEC_TEST_FULL")
def test_a_gpus_kernels_show_the_same_rows(tmp_path, sources_only, monkeypatch):
    from recipec.runtime.engine import loader
    from tests.support.kernels.emulation import EmulatedDevice

    checkpoint = tiny_checkpoint(tmp_path / "checkpoint", "llama", vocab_size=64)
    target = Target.open(str(checkpoint), ["capacities.context=64"], Gpu("sm_90", None))
    bundle = target.compiled(tmp_path / "bundle", TAPS, request_bytes=1)
    kernels, rows = bundle.manifest.cuda["sm_90"].kernels, []
    emulated = partial(EmulatedDevice, lambda name: bundle.read(kernels[name].source).decode(), "sm_90")
    for device in (emulated, None):
        with monkeypatch.context() as patch:
            if device:
                patch.setattr(loader, "open_device", lambda *_, device=device: device())
            with started(bundle, prefix_cache=False, device="cpu") as engine:
                rows.append([as_floats(own.rows) for own in answered(engine, [[5, 6, 7], [8, 9]], tokens=2)])
    torch.testing.assert_close(*rows, rtol=2**-5, atol=2**-5)  # both compute in bfloat16
