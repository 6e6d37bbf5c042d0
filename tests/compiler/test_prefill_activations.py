"""The recipe key `model.prefill_activations`."""

import random
from dataclasses import replace

import numpy as np
import pytest

from recipec.compiler.check import check_recipe
from recipec.runtime.messages import Sampling
from recipec.schema.errors import RecipeError
from recipec.tools.validate.replay import replay
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import DEVICES, build, emitted_logits, generate, started, submit

KEY = "model.prefill_activations=fp8"
SAMPLING = Sampling(max_tokens=12, seed=1, ignore_eos=True)


def prompt(length):
    return random.Random(length).choices(range(300), k=length)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


def built(folder, device, **model):
    model |= {"checkpoint": tiny_checkpoint(folder / "model", "qwen3", max_position_embeddings=2048), "quantize": "fp8"}
    capacities = {"concurrency": 2, "context": 1280, "prefill": [64, 1024]}
    return build(folder, device, model=model, widths=[1, 4], capacities=capacities)


@pytest.fixture(scope="module")
def bundle(device, tmp_path_factory):
    return built(tmp_path_factory.mktemp("fp8"), device, prefill_activations="fp8")


def test_only_the_layers_of_prompt_graphs_round_their_inputs(bundle):
    for entry in bundle.manifest.catalog:
        matmuls = [op for op in bundle.program(entry).ops if op.name == "linear"]
        in_prompt = entry.kind in ("prefill", "scored_prefill")
        assert entry.kind != "mixed"
        assert all(("in_fp8" in op.attributes) == (in_prompt and "layers" in op.reads["weight"]) for op in matmuls)


def test_a_draft_model_keeps_its_inputs(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "model", "qwen3")
    model = {"checkpoint": checkpoint, "quantize": "fp8", "prefill_activations": "fp8"}
    drafter = {"kind": "draft_model", "checkpoint": checkpoint, "quantize": "fp8"}
    bundle = build(tmp_path, "cpu", model=model, drafter=drafter, widths=[1, 2], capacities={"prefill": [64]})
    [entry] = (own for own in bundle.manifest.catalog if own.kind == "prefill" and own.speculation)
    matmuls = [op for op in bundle.program(entry).ops if op.name == "linear" and "layers" in op.reads["weight"]]
    rounded = {(op.reads["weight"].partition(".")[0], "in_fp8" in op.attributes) for op in matmuls}
    assert rounded == {("target", True), ("drafter", False)}


def test_logits_move_a_little_and_only_if_it_is_asked_for(bundle, device, tmp_path):
    plain, firsts = built(tmp_path, device), []
    assert not any("in_fp8" in op.attributes for entry in plain.manifest.catalog for op in plain.program(entry).ops)
    for own in (plain, bundle):
        with started(own, draft_tokens=0) as engine:
            firsts.append(emitted_logits(engine, own, [(prompt(50), replace(SAMPLING, max_tokens=1))])[1][0])
    assert 0.01 < np.linalg.norm(firsts[1] - firsts[0]) / np.linalg.norm(firsts[0]) < 0.2


def test_an_answer_does_not_depend_on_other_requests(bundle):
    requests = [(prompt(length), SAMPLING) for length in (20, 700, 70)]
    with started(bundle, draft_tokens=0, prefix_cache=False) as engine:
        alone = [generate(engine, [request])[0].tokens for request in requests]
    with started(bundle) as engine:
        assert [answer.tokens for answer in generate(engine, requests)] == alone


def test_running_requests_get_a_round_after_each_short_chunk(bundle):
    with started(bundle, draft_tokens=0, prefix_cache=False) as engine:
        engine.device.depth = 1
        running, waiting = (
            submit(engine, prompt(5), replace(SAMPLING, max_tokens=40)),
            submit(engine, prompt(1200), SAMPLING),
        )
        order = []
        while waiting not in order:
            order += [event.request for event in engine.step()]
        assert order.count(running) >= 3  # its first token, and one between each two of three chunks


@pytest.mark.slow
def test_its_bundle_validates(bundle, device):
    assert not any(replay(bundle, device).values())


@pytest.mark.parametrize(
    ("overrides", "target", "message"),
    [
        ([], "cpu", "needs FP8 weights.* are not quantized; remove it, or set model.quantize to fp8"),
        (["model.quantize=nvfp4"], "sm_90", "needs FP8 weights.* are in NVFP4"),
        (["model.quantize=fp8"], "sm_86", "no FP8 tensor cores in sm_86; remove it, or compile for sm_89 or later"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(overrides, target, message):
    with pytest.raises(RecipeError, match=f"model.prefill_activations is fp8, .*{message}"):
        check_recipe("llama-1b-random", [KEY, *overrides], target)
