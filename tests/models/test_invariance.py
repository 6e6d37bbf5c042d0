"""A seed means one text, whatever the drafter, the width and the other requests."""

import random
from dataclasses import replace

import numpy as np
import pytest

from recipec.runtime.messages import Cancel, Sampling
from tests.checkpoints import tiny_checkpoint
from tests.engines import DEVICES, Answer, build, emitted_logits, generate, started, submit

FEW = {10: 9.0, 11: 7.0, 12: 6.0}  # a bias that makes text repeat itself, so that every number of drafts is accepted


def workload(rng, count):
    requests = []
    for index in range(count):
        length = (1, 2, 56, 63, 64, 65, 127, 128, 129)[index % 9]
        sampling = Sampling(
            max_tokens=rng.choice([1, 2, 9, 40, 70]),
            seed=rng.randrange(100),
            temperature=rng.choice([0, 0.7, 1]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.95]),
            frequency_penalty=rng.choice([0, 0.05]),
            logit_bias=FEW,
            stop_token_ids=rng.choice([(), (), (12,)]),
        )
        requests.append(([rng.choice([10, 10, 10, 11, 99]) for _ in range(length)], sampling))
    return requests


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("target"), "qwen3")


@pytest.fixture(scope="module", params=["copy", "draft_model"])
def bundle(request, device, target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    drafting = {"checkpoint": tiny_checkpoint(folder / "draft", "llama", seed=1, num_hidden_layers=1)}
    drafter = {"kind": request.param} | (drafting if request.param == "draft_model" else {})
    capacities = {"context": 256, "prefill": [64]}
    return build(folder, device, model={"checkpoint": target}, drafter=drafter, widths="1-8", capacities=capacities)


@pytest.fixture(scope="module")
def solo(bundle):
    """Requests, each with its answer when it is alone and nothing speculates."""
    with started(bundle, draft_tokens=0) as engine:
        return [(request, generate(engine, [request])[0]) for request in workload(random.Random(0), 27)]


@pytest.mark.parametrize("drafts", range(1, 8))
def test_one_text_at_every_width(bundle, solo, drafts):
    with started(bundle, draft_tokens=drafts) as engine:
        answers = generate(engine, [request for request, _ in solo])
    assert [(answer.tokens, answer.finish_reason) for answer in answers] == [
        (answer.tokens, answer.finish_reason) for _, answer in solo
    ]
    assert {event.accepted for answer in answers for event in answer.events} == set(range(drafts + 1))


def test_answers_end_at_their_stop_token_or_their_budget(solo):
    assert {answer.finish_reason for _, answer in solo} == {"stop", "length"}
    for (_, sampling), answer in solo:
        stops = [index for index, token in enumerate(answer.tokens) if token in (2, *sampling.stop_token_ids)]
        assert stops == ([len(answer.tokens) - 1] if answer.finish_reason == "stop" else [])
        assert answer.finish_reason == "stop" or len(answer.tokens) == sampling.max_tokens


@pytest.mark.parametrize("seed", range(3))
def test_random_arrivals_cancellations_and_widths(bundle, solo, seed):
    rng = random.Random(seed)
    waiting, expected, answers = rng.sample(solo, len(solo)), {}, {}
    with started(bundle, adaptive=True) as engine:
        engine._controller.choose = lambda batch, requests: rng.choice([1, 1, 2, 5, 8, 8])
        while waiting or engine.busy:
            if waiting and rng.random() < 0.15:
                request, answer = waiting.pop()
                number = submit(engine, *request)
                expected[number], answers[number] = answer, Answer()
            if expected and rng.random() < 0.04:
                engine.send(Cancel(cancelled := rng.choice(list(expected))))
                del expected[cancelled]
            for event in engine.step():
                assert event.request in expected
                answers[event.request].events.append(event)
        assert engine.status().pages_in_use == 0
    assert len(expected) > 5
    assert {number: answers[number].tokens for number in expected} == {n: a.tokens for n, a in expected.items()}


def test_seeds_and_choices_differ(bundle):
    seeded = Sampling(max_tokens=12, seed=7, ignore_eos=True)
    variants = [seeded, replace(seeded, seed=8), replace(seeded, choice=1), *[replace(seeded, seed=None)] * 2]
    with started(bundle) as engine:
        assert len({tuple(answer.tokens) for answer in generate(engine, [([5], v) for v in variants])}) == len(variants)


@pytest.mark.parametrize("seed", [None, 1])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, device, target, seed):
    """Wrong drafter state still gives right text, so only acceptance shows it."""
    model = {"checkpoint": target, "dtype": "float32"}
    bundle = build(
        tmp_path, device, model=model, drafter={"checkpoint": target}, widths=[1, 2, 6], capacities={"prefill": [64]}
    )
    rng = random.Random(0)
    sampling = Sampling(max_tokens=80, seed=seed, top_k=30, frequency_penalty=0.5, ignore_eos=True)
    with started(bundle, adaptive=True) as engine:
        engine._controller.choose = lambda batch, requests: rng.choice([1, 2, 6])
        answers = generate(engine, [([rng.randrange(300) for _ in range(n)], sampling) for n in (1, 60, 130)])
    assert sum(answer.accepted for answer in answers) == sum(answer.offered for answer in answers) > 100


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "head_dim": 128},
        {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256, "head_dim": 64},
        {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936, "head_dim": 128},
    ],
    ids=["llama-8b", "llama-1b", "qwen3-8b"],
)
def test_logits_are_bit_identical_at_every_batch_and_width(tmp_path, config):
    config = config | {"num_hidden_layers": 3, "num_attention_heads": 32, "num_key_value_heads": 8}
    bundle = build(
        tmp_path,
        "cuda",
        model={"weights": "random", "config": config | {"max_position_embeddings": 4096}, "dtype": "bfloat16"},
        capacities={"concurrency": 16, "prefill": [512]},
    )
    rng = random.Random(0)
    sampling = Sampling(max_tokens=32, seed=1, top_k=20, top_p=0.95, ignore_eos=True, logit_bias={10: 30, 11: 28})
    # The first crosses a page's end while its context is longer than the stripes.
    requests = [([rng.choice([10, 11, 12]) for _ in range(length)], sampling) for length in (2100, 50, *range(3, 17))]
    with started(bundle, draft_tokens=0) as engine:
        expected = [emitted_logits(engine, bundle, [request])[1][0] for request in requests]
    assert all(np.isfinite(rows).all() for rows in expected)
    shapes = set()
    for options in ({"draft_tokens": 0}, {"adaptive": True}):
        with started(bundle, **options) as engine:
            for width in engine.started.widths or (1,):
                engine._controller.choose = lambda batch, _, width=width: shapes.add((batch, width)) or width
                for batch in (1, 2, 3, 7, 16):
                    lengthy = [(prompt, replace(sampling, max_tokens=32 + 8 * batch)) for prompt, _ in requests[:batch]]
                    _, logits = emitted_logits(engine, bundle, lengthy)
                    for ours, alone in zip(logits, expected, strict=False):
                        assert np.array_equal(ours[:32], alone), (batch, width)
    assert shapes == {(entry.batch, entry.width) for entry in bundle.manifest.catalog if entry.kind == "speculative"}
