"""Whole trainings of tiny targets. Their clock counts steps, except on the command line."""

import json
import logging
import re
import signal
import subprocess
import sys
from collections import Counter, namedtuple
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from benchmarks import own_drafter
from recipec.runtime.engine.steering import draft_logits
from recipec.runtime.messages import Sampling
from recipec.schema.errors import RecipecError
from recipec.server.text.prompts import Processor
from recipec.system.locks import locked
from recipec.tools.bench.workload import read_workload
from recipec.tools.train import session
from recipec.tools.train.prompts import Prompts
from recipec.tools.train.session import WORK_FOLDER, train
from recipec.tools.train.store import Answer, Store
from recipec.tools.train.target import Target
from recipec.tools.train.trainer import Trainer
from tests.support.checkpoints import edit_tensors, tiny_checkpoint
from tests.support.commands import recipec
from tests.support.engines import build, generate, started
from tests.support.reference import reference_model
from tests.support.server.harness import RECIPEC
from tests.support.training import CPU, plan_of, ticking, write_prompts

SMALL = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 270, "max_position_embeddings": 1024}
POLICY = {"temperature": 0.4, "top_k": 20, "top_p": 0.9}

Trained = namedtuple("Trained", "target folder acceptance stored bundle")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    checkpoint = tiny_checkpoint(tmp_path_factory.mktemp("target"), "llama", tokenizer=True, **SMALL)
    tensors = load_file(checkpoint / "model.safetensors")  # with quiet layers, a short training learns much of it
    edit_tensors(checkpoint, {name: own / 40 for name, own in tensors.items() if "o_proj" in name or "down" in name})
    (checkpoint / "generation_config.json").write_text(json.dumps({"do_sample": True} | POLICY))
    return checkpoint


@pytest.fixture
def stored():
    with watching_stores() as answers:
        yield answers


@contextmanager
def watching_stores():
    """Gives the answers that are stored, by the store's name."""
    answers, add = {"training": [], "held-out": []}, Store.add

    def adding(store, answer, rows):
        answers[store._index.stem].append(answer)
        add(store, answer, rows)

    with mock.patch.object(Store, "add", adding):
        yield answers


@pytest.fixture(scope="module")
def trained(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("trained")
    workload = write_prompts(folder / "prompts.jsonl", 160, 259)
    with (
        watching_stores() as answers,
        mock.patch("recipec.tools.train.prompts._HELD_OUT_SHARE", 3),  # for a close estimate from few answers
        mock.patch("recipec.tools.train.trainer._CPU_RUNS", 1),
        mock.patch.object(session, "_REPORTS", 1),
        mock.patch.object(session, "_REPORT_SECONDS", 1000),
    ):
        acceptance = train(plan_of(target, folder / "drafter", ticks=700, context=40, workload=workload))
    drafter = {"checkpoint": folder / "drafter", "copies": False}
    capacities = {"concurrency": 1, "context": 1024, "prefill": [64]}  # a round beside a prefill has no drafts
    bundle = build(folder, "cpu", model=target, drafter=drafter, widths=[1, 8], capacities=capacities)
    return Trained(target, folder / "drafter", acceptance, answers, bundle)


def prompts_of(answers):
    return {tuple(answer.tokens[: answer.prompt]) for answer in answers}


@pytest.mark.slow
def test_speculators_loads_the_drafter_and_gives_the_engines_logits(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "speculators.train.data", mock.MagicMock())  # it has many more dependencies
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(trained.folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(trained.folder, config=config, dtype=torch.float32)
    text, anchors = torch.randint(259, (1, 600), generator=torch.Generator().manual_seed(0)), torch.tensor([9, 580])
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        mock.patch("speculators.models.dflash.core.select_anchors", return_value=(anchors, anchors > 0)),
        mock.patch("speculators.models.dspark.core.compute_metrics", return_value=(0, {})) as scored,
    ):
        states = reference_model(trained.target)(text, output_hidden_states=True).hidden_states
        features = torch.cat([states[tap] for tap in config.aux_hidden_state_layer_ids], dim=2)
        model(features, text, torch.ones_like(text), states[-1], torch.zeros_like(text), max_anchors=len(anchors))

    tokens, ids = (model.d2t + torch.arange(len(model.d2t))).numpy(), text[0].tolist()
    assert len(tokens) == 256
    with started(trained.bundle) as engine:  # the second anchor lies past the window
        for anchor, expected in zip(anchors, scored.call_args.args[0].view(2, 7, -1), strict=True):
            found = draft_logits(engine, ids[: anchor + 1], ids[anchor + 1 : anchor + 7])
            np.testing.assert_allclose(found[:, tokens], expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sampled", "greedy"])
def test_held_out_acceptance_is_the_engines(trained, mode):
    held_out = [answer for answer in trained.stored["held-out"] if answer.greedy == (mode == "greedy")]
    assert len(held_out) > 20 and not prompts_of(held_out) & prompts_of(trained.stored["training"])
    sampling = Sampling(**POLICY) if mode == "sampled" else Sampling(temperature=0)  # unseeded, so by rejection
    requests = [(own.tokens[: own.prompt], replace(sampling, max_tokens=own.anchors + 1)) for own in held_out]
    requests *= 3 if mode == "sampled" else 1  # its texts are others, so more of them are taken
    with started(trained.bundle) as engine:
        rounds = [event for answer in generate(engine, requests) for event in answer.events[1:]]
    measured = sum(len(event.tokens) for event in rounds) / len(rounds)
    assert measured > 2.4  # after a few steps it is about 1.5
    assert getattr(trained.acceptance, mode) == pytest.approx(measured, rel=0.1 if mode == "sampled" else 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [POLICY, {"temperature": 0}])
def test_the_benchmarks_ranks_retrace_the_engines_rounds(trained, policy):
    prompt, sampling = [5, 9, 200], Sampling(**policy, seed=3, max_tokens=40, ignore_eos=True)
    with started(trained.bundle) as engine:
        [answer] = generate(engine, [(prompt, sampling)])
        ranks = own_drafter.ranks_of(engine, prompt, answer.tokens, sampling)
    accepted = [count for _, count in own_drafter.rounds_of(ranks, own_drafter.CHAIN)]
    assert any(accepted) and accepted[:-1] == [event.accepted for event in answer.events[1:-1]]
    tree = own_drafter.best_tree([ranks])
    assert len(tree) == 15 and all(node[:-1] in tree | {()} for node in tree)
    assert len(list(own_drafter.rounds_of(ranks, tree))) < len(accepted)


@pytest.mark.slow
def test_the_benchmark_reports_each_verifier_and_concurrency(trained, monkeypatch, capsys):
    folder = trained.folder.parent
    words = [folder, "--recipe", trained.target, "--workload", folder / "prompts.jsonl", "--max-tokens", 10]
    words += ["--concurrency", 1, 2, "--limit", 2, 4, "--set", "widths=[1, 8]", "--set", "capacities.context=64"]
    monkeypatch.setattr(sys, "argv", ["own_drafter", *map(str, words)])
    own_drafter.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    counts = {(row[1], row[2], row[5]) for row in rows if row[3:5] == ["adaptive+copy", "all"]}
    assert counts == {(verifier, *own) for verifier in ("coupling", "rejection") for own in ("12", "24")}
    assert [len(row) for row in rows[-4:-1]] == [7] * 3


@pytest.mark.slow
def test_from_carries_on_from_a_trained_drafter(tmp_path, trained):
    workload = read_workload(trained.folder.with_name("prompts.jsonl"))
    plan = plan_of(trained.target, tmp_path / "new", ticks=10, context=40, workload=workload)
    adapted = train(replace(plan, output=tmp_path / "adapted", existing=str(trained.folder)))
    assert train(plan).sampled < 2 < adapted.sampled


@pytest.mark.slow
def test_a_small_store_is_refilled_and_interrupts_lose_nothing(tmp_path, target, stored, monkeypatch):
    steps, sizes, step = [], [], Trainer.step

    def stepping(trainer, progress):
        step(trainer, progress)
        steps.append((trainer.steps, int(trainer._optimizer.state()["adam"][0]["step"]), progress))
        sizes.append((plan.output / WORK_FOLDER / "training.bin").stat().st_size)

    monkeypatch.setattr(Trainer, "step", stepping)
    monkeypatch.setattr("recipec.tools.train.target._CPU_CONCURRENCY", 2)
    workload = write_prompts(tmp_path / "prompts.jsonl", 20, 259)
    plan = plan_of(target, tmp_path / "drafter", ticks=160, context=16, workload=workload, store_bytes=2000)
    for at in (12, 35):  # first in generating, and then in training
        with pytest.raises(KeyboardInterrupt):
            train(replace(plan, clock=ticking(interrupt_at=at)))
        assert bool(steps) == (at == 35) and not (plan.output / "config.json").exists()

    other = tiny_checkpoint(tmp_path / "other", "llama", seed=1, tokenizer=True, **SMALL)
    for change, name in [({"workload": None}, "--prompts"), ({"source": str(other)}, "weights")]:
        with pytest.raises(RecipecError, match=f"differs from this one in its {name}; repeat its command"):
            train(replace(plan, **change))
    train(plan)
    counted, by_optimizer, shares = zip(*steps, strict=True)
    assert counted == by_optimizer == tuple(range(1, len(steps) + 1))
    assert list(shares) == sorted(shares) and shares[-1] > 0.9
    row = 2 * 32 * 2  # bytes
    assert (
        max(sizes) <= 2000 + 2 * 16 * row and max(sizes) < sum(len(own.tokens) - 1 for own in stored["training"]) * row
    )
    assert sorted(path.name for path in plan.output.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.slow
def test_a_store_on_the_device_is_computed_again_on_resuming(tmp_path, target, monkeypatch):
    seen, trainer_of = [], session._Session._trainer

    def noting(own, ends):
        seen.append((list(own._store.answers), own._store.rows().clone()))
        return trainer_of(own, ends)

    monkeypatch.setattr(session._Session, "_resident_limit", lambda *_: 1 << 20)
    monkeypatch.setattr(session._Session, "_trainer", noting)
    monkeypatch.setattr("recipec.tools.train.design._WINDOW", 8)  # shorter than most prompts
    plan = plan_of(target, tmp_path / "drafter", ticks=90, context=64)
    with pytest.raises(KeyboardInterrupt):
        train(replace(plan, clock=ticking(interrupt_at=88)))
    assert not (plan.output / WORK_FOLDER / "training.bin").stat().st_size
    train(plan)
    (answers, rows), (again, recomputed) = seen
    assert answers == again and any(answer.earlier for answer in answers)
    torch.testing.assert_close(rows, recomputed, rtol=2**-7, atol=2e-4)  # both are rounded


@pytest.mark.slow
def test_the_models_own_prompts_are_questions_and_tasks_on_its_documents(tmp_path, target):
    bundle, asks = Target.open(str(target), [], CPU).compiled(tmp_path / "bundle", [1], 1), []
    with closing(Processor(bundle)) as text, started(bundle) as engine:
        prompts, tokenizer = Prompts(bundle, text, engine.started, None, False, 0, [], []), text.optional_tokenizer
        for number in range(600):
            asks.append(ask := prompts.take())
            if ask.then:
                ask.then(tokenizer.encode(f" text {number}. And", add_special_tokens=False))
        answered = {
            use: [tokenizer.decode(ask.prompt) for ask in asks if ask.use == use and not ask.then]
            for use in ("training", "held_out")
        }
    assert not set(answered["training"]) & set(answered["held_out"]) and len(answered["held_out"]) > 20
    assert all(re.search(r"text \d+\.", prompt) and "{text}" not in prompt for prompt in answered["training"])
    assert any(re.search(r"Summarize.*text \d+\.(?! And)", prompt, re.DOTALL) for prompt in answered["training"])
    temperatures = Counter(round(ask.sampling.temperature, 2) for ask in asks if ask.use == "training" and not ask.then)
    assert [temperatures[own] / temperatures.total() for own in (0, 0.3, 0.4)] == pytest.approx(
        [1 / 4, 1 / 4, 1 / 2], 0.05
    )


@pytest.mark.slow
def test_a_prompt_that_the_model_writes_again_keeps_its_first_use_across_a_resume(tmp_path, target):
    bundle = Target.open(str(target), [], CPU).compiled(tmp_path / "bundle", [1], 1)
    answers = {"training": [], "held_out": []}
    with closing(Processor(bundle)) as text, started(bundle) as engine:
        always = text.optional_tokenizer.encode(" Why?", add_special_tokens=False)
        for asked, count in ((0, 150), (1000, 1500)):
            prompts = Prompts(bundle, text, engine.started, None, False, asked, *answers.values())
            for _ in range(count):
                if (ask := prompts.take()).then:
                    ask.then(always)
                else:
                    answers[ask.use].append(Answer([*ask.prompt[2:], 0, 0], len(ask.prompt) - 2, False, ask.prompt[:2]))
    trained, held_out = ([answer.whole_prompt for answer in own] for own in answers.values())
    assert len(set(trained)) < len(trained) / 2 and len(held_out) == 64
    assert not set(trained) & set(held_out)


@pytest.mark.slow
def test_later_turns_hold_the_models_own_answers_and_long_prompts_are_left_out(tmp_path, target, stored, caplog):
    entries = [{"turns": [f"q{index}", "more"]} for index in range(4)] + [{"turns": ["long " * 99]}]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, entries)))
    plan = plan_of(target, tmp_path / "drafter", 150, context=128, workload=read_workload(tmp_path / "prompts.jsonl"))
    with (
        mock.patch("recipec.tools.train.prompts.ANSWER_TOKENS", 3),
        mock.patch.object(session, "_GENERATING_SHARE", 0.97),
        mock.patch.object(logging.getLogger("recipec"), "propagate", True),
    ):
        train(plan)
    assert {prompt.count(1) for prompt in prompts_of(stored["training"])} == {2, 4}  # turns that start
    assert f"1 entries have prompts that were left out, such as {tmp_path}/prompts.jsonl:5" in caplog.text


@pytest.mark.slow
def test_the_command_resumes_after_ctrl_c_and_ends_with_recipe_lines(tmp_path, target):
    words = ["train", str(target), "-o", "my drafter", "--device", "cpu", "--set", "capacities.context=48"]
    with subprocess.Popen([*RECIPEC, *words], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("generating on the CPU"))
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "interrupted; the same command resumes\n"
    assert process.returncode == 130

    result = recipec(*words, "--minutes", 0.001, cwd=tmp_path)
    assert "resuming after" in result.stderr and "tokens to a round" in result.stderr
    bundle = build(tmp_path, "cpu", model=target, **yaml.safe_load(result.stdout))
    assert bundle.manifest.serving.drafter == "dspark"


def test_what_cannot_work_is_refused_and_nothing_is_lost(tmp_path, target, monkeypatch):
    plan = plan_of(target, tmp_path / "drafter", ticks=10)

    def refuses(message, **changes):
        with pytest.raises(RecipecError, match=message):
            train(replace(plan, **changes))

    refuses(f"is not empty; give another -o, with --from {target}", output=target)
    refuses("cannot hold the drafter: Not a directory", output=target / "config.json")
    refuses("has random weights", overrides=["model.weights=random"])
    refuses("training runs on one GPU", overrides=["parallel.tensor=2"])
    with monkeypatch.context() as patch:
        patch.setattr(session, "available_memory", lambda: 1 << 20)
        refuses("parameters needs .* and the CPU has 1.0 MiB")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        refuses("cannot use this GPU", gpu=session.Gpu("sm_90", 80 << 30))
    assert not plan.output.exists()

    refuses(
        "needs two different prompts", workload=write_prompts(tmp_path / "one.jsonl", 1, 259), output=tmp_path / "a"
    )
    refuses("a chat takes 20 tokens, and the context is 16", overrides=["capacities.context=16"], output=tmp_path / "b")
    monkeypatch.setattr("recipec.tools.train.target._CPU_CONCURRENCY", 1)
    monkeypatch.setattr("recipec.tools.train.prompts.ANSWER_TOKENS", 1)
    workload = write_prompts(tmp_path / "two.jsonl", 2, 259)
    refuses("gave no answer of two tokens to 65 prompts in a row", workload=workload, output=tmp_path / "c")
    with locked(tmp_path / "a" / WORK_FOLDER / "lock"):
        refuses("another process is training", output=tmp_path / "a")
    monkeypatch.setattr(session.shutil, "disk_usage", lambda _: mock.Mock(free=1 << 20))
    refuses("of disk beside its bundle, and .* has 1.0 MiB")


@pytest.mark.slow(but=["True"])
@pytest.mark.parametrize("has_workload", [True, False])
def test_generating_ends_although_no_held_out_answer_is_kept(tmp_path, target, monkeypatch, has_workload):
    keep = session._Session._keep
    monkeypatch.setattr(session._Session, "_keep", lambda self, own: own.ask.use != "held_out" and keep(self, own))
    monkeypatch.setattr(session, "_MOST_EMPTY", 1)
    workload = write_prompts(tmp_path / "prompts.jsonl", 12, 259) if has_workload else None
    with pytest.raises(RecipecError, match=r"(an|no) answer of two tokens"):
        train(plan_of(target, tmp_path / "drafter", 10, workload=workload, clock=ticking(interrupt_at=1500)))


def test_a_prompt_that_leaves_no_room_for_an_answer_is_not_held_out(tmp_path, target, stored):
    prompts = [[5 + index] * (4 if index < 2 else 15) for index in range(6)]
    (path := tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": own}) + "\n" for own in prompts))
    train(plan_of(target, tmp_path / "drafter", 10, context=16, workload=read_workload(path)))
    assert {answer.prompt for answer in stored["held-out"]} == {4}


def test_an_interrupt_in_the_last_save_loses_no_step(tmp_path, target, monkeypatch):
    save, steps = Trainer.save, []

    def interrupted_once(trainer):
        steps.append(trainer.steps)
        if len(steps) == 1:
            raise KeyboardInterrupt
        save(trainer)

    monkeypatch.setattr(Trainer, "save", interrupted_once)
    workload = write_prompts(tmp_path / "prompts.jsonl", 12, 259)
    with pytest.raises(KeyboardInterrupt):
        train(plan_of(target, tmp_path / "drafter", 10, context=24, workload=workload))
    assert torch.load(tmp_path / "drafter" / WORK_FOLDER / "checkpoint.pt")["steps"] == steps[0] > 0
