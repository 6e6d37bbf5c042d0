"""What the benchmarks share, on tiny models. Nothing here depends on how long anything takes."""

import asyncio
import importlib
import json
import math
import pkgutil
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer
from torch.autograd.profiler_util import Interval
from transformers import AutoModelForCausalLM

import benchmarks
from benchmarks import capacity, front_end, http_load, profile_ops, rounds, side_by_side, verification
from benchmarks.divergence import divergence
from benchmarks.engines import compiled
from benchmarks.floors import cache_bytes, weight_bytes
from benchmarks.libraries import Heads, Weight
from benchmarks.routing import counting_experts
from benchmarks.steady import WARM_ROUNDS, open_steady
from benchmarks.teacher_forcing import forced_logits, scoring_bundle
from recipec.ops.attention import dense
from recipec.runtime.bundle import Bundle
from recipec.runtime.engine import loader
from recipec.runtime.messages import Cancel
from recipec.schema.manifest import Entry
from tests.support.checkpoints import tiny_checkpoint, write_recipe
from tests.support.queued_device import QueuedDevice, opened
from tests.support.qwen import TEXT_CONFIGS

CONFIG = SimpleNamespace(
    model_type="llama",
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
)
CROWD, PROMPT_TOKENS = Entry("decode", 4, speculation=False), 70


def tiny_recipe(quantize=None, drafter="none"):
    model = {"weights": "random", "config": vars(CONFIG), "dtype": "bfloat16", "quantize": quantize}
    return {"model": model, "drafter": drafter, "capacities": {"context": 512, "prefill": [128]}}


def cpu_bundle(folder, recipe):
    return Bundle.open(compiled(folder, "tiny", recipe, targets=["cpu"]))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return cpu_bundle(tmp_path_factory.mktemp("plain"), tiny_recipe())


@pytest.fixture
def two_in_flight(monkeypatch):
    monkeypatch.setattr(loader, "open_device", partial(opened, QueuedDevice))


def test_every_script_can_be_imported():
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    assert "rounds" in names
    assert all(importlib.import_module(f"benchmarks.{name}").__doc__ for name in names)


@pytest.mark.parametrize(
    ("weights", "item_bytes", "factor_bytes"), [(None, 2, 0), ("fp8", 1 + 1 / 32, 0), ("nvfp4", 1 / 2 + 1 / 16, 4)]
)
def test_weight_bytes_are_the_matrices_and_norms_without_the_embeddings(tmp_path, weights, item_bytes, factor_bytes):
    bundle = cpu_bundle(tmp_path, tiny_recipe(weights))
    hidden, inner = CONFIG.hidden_size, CONFIG.intermediate_size
    queries, keys = CONFIG.num_attention_heads * CONFIG.head_dim, CONFIG.num_key_value_heads * CONFIG.head_dim
    matrices = [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]
    factors = (queries + 2 * keys) // keys + 1 + 2 + 1  # of those four: one to each run of rows as long as a part
    layer = item_bytes * sum(map(math.prod, matrices)) + factor_bytes * factors + 2 * 2 * hidden
    head, frequencies = 2 * (CONFIG.vocab_size + 1) * hidden, 4 * CONFIG.head_dim // 2
    expected = CONFIG.num_hidden_layers * layer + head + frequencies
    assert weight_bytes(bundle, Entry("decode", speculation=False)) == expected


@pytest.mark.parametrize("family", ["llama", "qwen3"])  # only the second rotates within its attention
def test_cache_bytes_are_a_key_and_a_value_for_each_token_head_and_layer(tmp_path, family):
    recipe = tiny_recipe()
    recipe["model"]["config"] = vars(CONFIG) | {"model_type": family}
    expected = 100 * 2 * CONFIG.num_key_value_heads * CONFIG.head_dim * 2 * CONFIG.num_hidden_layers
    assert cache_bytes(cpu_bundle(tmp_path, recipe), CROWD, tokens=100) == expected


def test_steady_rounds_report_the_contexts_that_attention_had(plain, two_in_flight, monkeypatch):
    ends, read_entries = [], dense.read_entries

    def noting(cache, page_table, slot, position, seen, **storage):
        ends.append(seen.stop)
        return read_entries(cache, page_table, slot, position, seen, **storage)

    with open_steady(plain) as engine:
        engine.settle_into(CROWD, PROMPT_TOKENS)
        monkeypatch.setattr(dense, "read_entries", noting)
        timed = engine.time_rounds(CROWD, 3)
        assert [launch.graph for launch in engine.launches] == [CROWD.name] * (WARM_ROUNDS + 3)
    assert ends == [end for lanes in timed.contexts for end in lanes * CONFIG.num_hidden_layers]
    assert timed.attended_tokens == sum(ends) / CONFIG.num_hidden_layers / 3
    assert min(timed.contexts[0]) > PROMPT_TOKENS and len(timed.device_seconds) == 3


def test_a_round_with_an_idle_lane_is_not_timed(plain, two_in_flight):
    with open_steady(plain) as engine:
        engine.settle_into(CROWD, 8)
        engine.send(Cancel(0))
        with pytest.raises(RuntimeError, match="for 3 requests"):
            engine.time_rounds(CROWD, 1)


def table(output, columns):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| "))
    return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)][1:]


@pytest.mark.slow
def test_rounds_times_a_step_each_width_a_long_context_and_a_prefill(tmp_path, capfd):
    recipe = write_recipe(tmp_path / "tiny.yaml", **tiny_recipe(drafter="copy"))
    rounds.main([f"{recipe} widths=1,3", "--prompt-tokens=70", "--rounds=2", "--profile=1", "--peers"])
    output = capfd.readouterr().out
    step, wide, long, prefill = table(output, rounds.COLUMNS)
    assert (step["Graph"], step["Steps"], long["Graph"]) == ("decode-b1", "1.000", "decode-b1")
    assert (wide["Graph"], wide["Drafts"]) == ("speculative-b1-w3", "2 copied")
    assert int(step["Context"]) < 80 and 512 - rounds.ANSWER_ROOM < int(long["Context"]) < 512
    assert (prefill["Graph"], prefill["Context"]) == ("prefill-512", "448")
    assert re.search(rf"linear gate_up +{CONFIG.num_hidden_layers} x", output)
    compared = {(row["Kernel"], row["Rows"]) for row in table(output, side_by_side.COLUMNS)}
    assert {("512 x 128, PLAIN", rows) for rows in ("1", "3", "512")} < compared
    assert ("attention, 4 and 2 heads of 32", "448") in compared


def test_a_rounds_matmul_is_charged_all_its_launches(plain):
    ops = range(len(plain.program(rounds.STEP).ops))
    costs = [profile_ops.Cost(name, op, [1, 2, 9]) for op in ops for name in ("before", "main")]
    matmuls = side_by_side.in_rounds(plain, {rounds.STEP: costs})
    assert matmuls[Weight(512, 128, "plain")] == {1: [2 * 2] * CONFIG.num_hidden_layers}


def test_a_prompts_matmul_is_charged_one_chunk_and_attention_all(plain, monkeypatch):
    monkeypatch.setattr(side_by_side, "sustained_seconds", lambda work, finish: work() or 2.0)
    with open_steady(plain) as engine:
        prompt = side_by_side.in_prompt(engine, Entry("prefill", 1, 128, speculation=False), tokens=384)
    assert prompt.matmuls[Weight(512, 128, "plain")] == 2e6 and len(prompt.matmuls) == 4  # without the head
    assert prompt.attention == {Heads(4, 2, 32): 3 * 2e6}


@pytest.mark.slow
def test_capacity_serves_the_longest_prompt_and_then_finds_it_cached(tmp_path, capsys):
    capacity.main([str(write_recipe(tmp_path / "tiny.yaml", **tiny_recipe())), "2GiB"])
    assert "448 tokens of prompt, 448 cached, and 64 of answer" in capsys.readouterr().out


def test_a_launch_is_charged_from_the_end_of_the_one_before():
    cut_short = [("matmul", 0, 50), ("last", 50, 51)]
    overlapping = [("first", 100, 102), ("matmul", 101, 110), ("matmul", 105, 113), ("last", 112, 114)]
    kernels = [SimpleNamespace(name=name, time_range=Interval(*span)) for name, *span in overlapping + cut_short]
    assert profile_ops.launch_microseconds(kernels, ["first", "matmul", "matmul", "last"]) == [[2], [8], [3], [1]]


def test_one_row_reads_as_many_experts_as_it_chooses(tmp_path):
    config = TEXT_CONFIGS["qwen3_moe"] | {"model_type": "qwen3_moe"}
    capacities = {"concurrency": 1, "context": 64, "prefill": [64]}
    bundle = cpu_bundle(tmp_path, {"model": {"weights": "random", "config": config}, "capacities": capacities})
    entry = Entry("speculative", 1, 1, speculation=True)
    with open_steady(bundle) as engine:
        engine.settle_into(entry, 8)
        with counting_experts(engine.device, bundle.program(entry)) as experts:
            engine.time_rounds(entry, 2)
    assert list(experts.values()) == [config["num_experts_per_tok"]] * config["num_hidden_layers"]
    assert weight_bytes(bundle, entry, experts) == weight_bytes(bundle, entry)


@pytest.mark.slow
def test_verification_times_each_arm_and_only_its_patch_lets_damage_through(tmp_path, capsys):
    verification.main(tmp_path, small=True, runs=1)
    arms = re.findall(r"^\| (\S+).* s \| .*% \|$", capsys.readouterr().out, re.MULTILINE)
    assert arms == ["unverified", "XXH3", "SHA-256"]
    shard = tmp_path / "bundle/weights/target-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    verification.start("unverified", tmp_path / "bundle")
    with pytest.raises(AssertionError, match="is damaged"):
        verification.start("XXH3", tmp_path / "bundle")


def test_divergence_of_known_cases():
    falling = torch.arange(20.0, 0, -1)[None]
    assert divergence([falling], [1.25 * falling]).relative_l2 == pytest.approx(0.25)

    swapped = falling[:, [15, *range(1, 15), 0, *range(16, 20)]]
    found = divergence([falling, falling], [falling + 3, swapped])
    assert (found.overlap.tolist(), found.same_top.tolist()) == ([[1], [0.9]], [[1], [0]])
    assert found.kl[0].item() == pytest.approx(0, abs=1e-12)

    uniform, one_thrice = torch.zeros(1, 20), torch.tensor([[3.0] + [1.0] * 19]).log()
    assert divergence([uniform], [one_thrice]).kl.item() == pytest.approx(math.log(22 / 20) - math.log(3) / 20)


def test_forced_logits_are_those_of_transformers(tmp_path, two_in_flight):
    checkpoint = tiny_checkpoint(tmp_path / "checkpoint", "llama")
    bundle = scoring_bundle(tmp_path, "bundle", {"checkpoint": str(checkpoint)}, "cpu")
    prompts = [tuple(range(3, 83)), tuple(range(200, 120, -1))]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(checkpoint)(torch.tensor(prompts)).logits
    torch.testing.assert_close(torch.stack(list(forced_logits(bundle, prompts))), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_streams_that_lag_behind_a_quick_device_get_all_their_tokens(tmp_path):
    async def answers(server):
        request = front_end.chat("a", stream=True, max_tokens=500, return_token_ids=True)
        pages = [bytearray() for _ in range(8)]
        await asyncio.gather(*(server.ask(request, page.extend) for page in pages))
        return pages, await server.metrics("vllm:generation_tokens_total")

    bundle = http_load.bundle_of_1b(tmp_path, {"concurrency": 8, "context": 1024, "prefill": [64]}, sleeps=True)
    with http_load.serving(bundle, 1e-6) as server:
        pages, generated = asyncio.run(answers(server))
    assert generated == [8 * 500]
    tokenizer = Tokenizer.from_file(str(tmp_path / "checkpoint" / "tokenizer.json"))
    for page in pages:
        choices = [json.loads(event)["choices"][0] for event in re.findall(rb"data: ({.*)", page)]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        assert len(tokens) == 500 and "".join(one["delta"]["content"] for one in choices) == tokenizer.decode(tokens)
