"""The trainer's drafter against `speculators`' golden logits, and its smaller parts."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from recipec.compiler.check import check_recipe
from recipec.runtime.messages import Sampling
from recipec.schema.errors import CheckpointError
from recipec.tools.gpus import Gpu
from recipec.tools.train.acceptance import expected_rounds, filtered
from recipec.tools.train.batches import Batches, Layout
from recipec.tools.train.design import adapted_design, new_designs, open_existing, tensors_of
from recipec.tools.train.store import Answer, Store
from recipec.tools.train.target import CONTEXT, Ends, Target
from recipec.tools.train.trainer import Trainer, needed_bytes
from tests.support.drafters import layouts
from tests.support.drafters.make_golden import ANCHORS, DRAFTS, GOLDEN, PROMPT
from tests.support.front_end import edit_json
from tests.support.reference import reference_model
from tests.support.training import CPU

HOST, RUN = torch.device("cpu"), 64


@pytest.fixture(scope="module")
def target():
    return Target.open(str(layouts.TARGET), [], CPU)


@pytest.mark.parametrize("name", ["dspark", "dspark-gated", "dspark-rnn", "dflash", "deepspec"])
def test_adapting_starts_from_the_drafters_own_logits(tmp_path, target, name):
    golden = GOLDEN / ("dspark" if name == "deepspec" else name)
    folder = layouts.as_deepspec_dspark(layouts.copied("dspark", tmp_path)) if name == "deepspec" else golden
    existing, model = open_existing(target, str(folder)), reference_model(layouts.TARGET)
    design = adapted_design(target, existing)
    with torch.no_grad():
        states = model(torch.tensor([layouts.TEXT[:-1]]), output_hidden_states=True).hidden_states
    rows = torch.cat([states[tap][0] for tap in (*design.model.fit.taps, -1)], dim=1)
    store = Store(tmp_path / "store", design.columns)
    store.add(Answer(layouts.TEXT, PROMPT, greedy=True), rows.bfloat16())
    ends = Ends(model.model.embed_tokens.weight.detach(), model.lm_head.weight.detach(), None, 40)
    trainer = Trainer(
        design, ends, (store, store), Sampling(), HOST, 2**30, tmp_path / "no", lambda: tensors_of(existing)
    )

    [batch] = Batches(store, design, ends.embedding, Layout(1, RUN, None), HOST).covering()
    places = (torch.arange(-batch.taps.shape[1], 0) + PROMPT + RUN).clamp(max=len(rows) - 1)
    exact = rows[None, places, : batch.taps.shape[2]]
    assert torch.equal(batch.taps, exact.bfloat16())
    drafts = trainer.drafter(replace(batch, taps=exact))
    logits, confidences = (
        own[0, :ANCHORS, :DRAFTS].detach() for own in (trainer.drafter.logits(drafts), drafts.confidences)
    )
    np.testing.assert_allclose(logits, np.load(golden / "logits.npy"), atol=2e-4)
    if name != "dflash":
        np.testing.assert_allclose(confidences.sigmoid(), np.load(golden / "confidences.npy"), atol=2e-4)


def test_a_drafter_that_cannot_be_adapted_is_refused(tmp_path, target):
    with pytest.raises(CheckpointError, match="is of kind eagle3; --from adapts dspark and dflash"):
        open_existing(target, str(GOLDEN / "eagle3-llama"))
    edit_json((folder := layouts.copied("dspark", tmp_path)) / "config.json", output_multiplier=2.0)
    with pytest.raises(CheckpointError, match="layout cannot hold scaled embeddings or logits"):
        adapted_design(target, open_existing(target, str(folder)))


@pytest.mark.slow
def test_a_27b_targets_drafter_is_planned_within_24_gb():
    gpu, source = Gpu("sm_89", 24 << 30), "qwen3.8-27b-random"
    design = new_designs(Target(source, (), gpu, check_recipe(source, [], gpu.target)))[0]
    assert (design.model.fit.taps, design.model.fit.vocabulary, len(design.model.shape)) == ((1, 22, 42, 63), 32768, 3)
    assert 16 * design.parameters < needed_bytes(design, CONTEXT, runs=4, is_host=False) < 21 << 30


@pytest.mark.parametrize("seed", range(8))
def test_filtered_probabilities_are_those_of_transformers(seed):
    chance, logits = random.Random(seed), torch.randn(16, 50, generator=torch.Generator().manual_seed(seed)) * 2
    sampling = Sampling(
        temperature=chance.uniform(0.5, 1.5),
        top_k=chance.choice([5, 20, 50]),
        top_p=chance.choice([0.5, 0.9, 1.0]),
        min_p=chance.choice([0.0, 0.1]),
    )
    scores = logits / sampling.temperature
    for warper in (
        TopKLogitsWarper(sampling.top_k),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(None, scores)
    torch.testing.assert_close(filtered(logits, sampling), scores.softmax(1))


@pytest.mark.parametrize("seed", range(4))
def test_expected_rounds_are_the_mean_over_every_outcome(seed):
    chances, mean = np.random.default_rng(seed).random((5, 2)), 0
    for flips in itertools.product((False, True), repeat=chances.size):
        accepted, anchor, rounds = np.reshape(flips, chances.shape), 0, 0
        while anchor < len(chances):
            anchor, rounds = anchor + 1 + accepted[anchor].cumprod().sum(), rounds + 1
        mean += rounds * np.where(accepted, chances, 1 - chances).prod()
    assert expected_rounds(chances) == pytest.approx(mean)


@pytest.mark.parametrize("suffix", [".bin", ".jsonl"])
def test_a_store_that_is_cut_anywhere_keeps_whole_answers(tmp_path, suffix):
    answers = [Answer(list(range(length)), 1, greedy=False) for length in (3, 5, 4)]
    rows = [
        torch.full((len(answer.tokens) - 1, 2), index, dtype=torch.bfloat16) for index, answer in enumerate(answers)
    ]
    for length in range(0, 140, 7):
        store = Store(tmp_path / str(length), 2)
        for pair in zip(answers[:2], rows, strict=False):
            store.add(*pair)
        path = tmp_path / f"{length}{suffix}"
        path.write_bytes(data := path.read_bytes()[:length])
        listed = data.count(b"\n") if suffix == ".jsonl" else 2
        whole = listed if suffix == ".jsonl" else (length >= 8) + (length >= 24)
        store = Store(tmp_path / str(length), 2)
        assert (store.answers, list(store.lost)) == (answers[:whole], answers[whole:listed])
        for index in (*range(whole, listed), 2):
            store.add(answers[index], rows[index])
        again = Store(tmp_path / str(length), 2)
        assert again.answers == [*answers[:listed], answers[2]] and not again.lost
        assert torch.equal(again.rows(), torch.cat([*rows[:listed], rows[2]]))


def test_a_resident_store_loses_its_rows_and_keeps_the_answers_that_fit(tmp_path):
    answers, rows = [Answer([index] * 3, 1, False, [7]) for index in range(3)], torch.randn(3, 2, 2).bfloat16()

    def opened(limit):
        return Store(tmp_path / "store", 2, limit, resident=torch.empty(6, 2, dtype=torch.bfloat16))

    store = opened(24)
    for pair in zip(answers, rows, strict=True):
        store.add(*pair)
    assert torch.equal(store.rows(), rows.flatten(0, 1)) and not (tmp_path / "store.bin").stat().st_size
    opened(24).add(answers[0], rows[0])
    assert list(opened(24).lost) == answers and not opened(24).answers
    assert list(opened(16).lost) == list(opened(24).lost) == answers[:2]


def test_random_runs_stay_within_their_answers_and_reach_every_anchor(tmp_path, target):
    design, chance = new_designs(target)[0], np.random.default_rng(0)
    store, anchors, first = Store(tmp_path / "store", design.columns), set(), 0
    for prompt, length in [(1, 3), (9, 40), (30, 200)]:  # each token is a number of its own, and its row repeats it
        tokens, first = list(range(first, first + length)), first + length
        store.add(
            Answer(tokens, prompt, False), torch.tensor(tokens[:-1])[:, None].repeat(1, design.columns).bfloat16()
        )
        anchors |= set(tokens[prompt:-1])
    batch = Batches(store, design, torch.arange(first)[:, None], Layout(800, RUN, None), HOST).random(7, chance)
    assert set(batch.tokens[:, :RUN][batch.known[:, :RUN]].tolist()) == anchors
    assert torch.equal(batch.finals[..., 0][batch.known].long(), batch.tokens[:, :-1][batch.known])
    assert (batch.tokens.diff()[batch.known] == 1).all()
    assert torch.equal(batch.embeddings[..., 0], batch.tokens[:, :-1])
    before = batch.taps.shape[1] - RUN
    expected, present = batch.tokens[:, :1] + torch.arange(-before, 0), torch.arange(before) >= batch.firsts[:, None]
    assert torch.equal(batch.taps[:, :before, 0][present].long(), expected[present])
    assert set(expected[torch.arange(800), present.int().argmax(1)].tolist()) == {0, 3, 43}
