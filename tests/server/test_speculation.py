"""Ways in which speculation could change an answer or its accounts, tried on the real SmolLM2."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import recipec
from tests.server.harness import OLD_ROUTE_ALLOWED, serving

pytestmark = OLD_ROUTE_ALLOWED

LOOP = "red green blue black white pink brown gray " * 4 + "red green"
LOOP_WORDS = [f" {word}" for word in ["blue", "black", "white", "pink", "brown", "gray", "red", "green"] * 2]
QUESTION = "<|im_start|>user\nSay the code.<|im_end|>\n<|im_start|>assistant\n"
CODE = "The code is 42."
END = f"{QUESTION}{CODE}<|im_end|>\n" * 3 + QUESTION
SEEDED = {"prompt": LOOP, "temperature": 1, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(smollm2_bundle):
    with serving(smollm2_bundle, "--no-adaptive") as server:
        yield server


def greedy(server, prompt, **fields):
    reply = server.complete(prompt, temperature=0, **fields)
    return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens, accepted(reply)


def accepted(reply) -> int:
    return reply.usage.completion_tokens_details.accepted_prediction_tokens


def test_a_slot_remembers_nothing_of_its_last_request(server):
    fresh = greedy(server, LOOP, max_tokens=16)
    server.complete(list(range(1000, 1500)), max_tokens=2)
    server.complete(list(range(2000, 2060)), max_tokens=2, n=4)  # whichever slot comes next has been used
    assert greedy(server, LOOP, max_tokens=16) == fresh
    assert fresh[3] > 0


def test_order_of_finish_rules(server):
    assert greedy(server, LOOP, stop=[" white"], max_tokens=5) == (" blue black", "stop", 3, 2)
    assert greedy(server, LOOP, stop=[" white"], max_tokens=2)[:3] == (" blue black", "length", 2)


def test_a_stop_string_across_tokens_never_shows_in_a_stream(server):
    events = list(server.complete(LOOP, temperature=0, stop="ay red gr", stream=True))
    assert "".join(event.choices[0].text for event in events) == " blue black white pink brown gr"
    assert events[-1].choices[0].finish_reason == "stop"
    assert server.metric("vllm:num_requests_running") == 0


def test_a_budget_inside_a_round(server):
    for budget in range(1, 17):
        *outcome, drafts = greedy(server, LOOP, max_tokens=budget)
        assert outcome == ["".join(LOOP_WORDS[:budget]), "length", budget]
        assert drafts > 0 or budget <= 2


def test_eos_inside_a_draft_and_its_statistics(server):
    def counts():
        names = ["generation_tokens", "spec_decode_num_accepted_tokens", "spec_decode_num_accepted_tokens_per_pos"]
        return [*(server.metric(f"vllm:{name}_total") for name in names), server.metric("recipec:emitted_tokens_total")]

    before = counts()
    *outcome, drafts = greedy(server, END, max_tokens=32)
    assert outcome == [CODE, "stop", 8]
    assert drafts > 0
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [8, drafts, drafts, 8]


def test_min_tokens_counts_tokens(server):
    assert greedy(server, END, min_tokens=6, max_tokens=16)[:2] == (CODE, "stop")
    text, _, tokens, drafts = greedy(server, END, min_tokens=12, max_tokens=16)
    assert text.startswith(CODE)
    assert tokens >= 12
    assert drafts > 0


def test_a_seed_gives_one_text(server, smollm2_bundle):
    alone = server.complete(**SEEDED, seed=7)
    with ThreadPoolExecutor(4) as pool:
        beside = list(pool.map(lambda seed: server.complete(**SEEDED, seed=seed).choices[0].text, [None, 8, 7, None]))
    with recipec.load(smollm2_bundle, device="cpu", adaptive=True) as engine:
        adaptive = engine.generate(**SEEDED, seed=7)
    assert alone.choices[0].text == beside[2] == adaptive.text != beside[1]
    assert accepted(alone) > 0


def test_chat(server):
    reply = server.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content


@pytest.mark.parametrize("draft_tokens", range(5))
def test_narrower_rounds_end_in_the_same_places(smollm2_bundle, draft_tokens):
    with recipec.load(smollm2_bundle, device="cpu", draft_tokens=draft_tokens, adaptive=False) as engine:
        answers = [
            engine.generate(LOOP, temperature=0, stop=" white", max_tokens=5),
            engine.generate(LOOP, temperature=0, max_tokens=8),
            engine.generate(END, temperature=0, min_tokens=6, max_tokens=32),
        ]
    assert [(answer.text, answer.finish_reason, len(answer.token_ids)) for answer in answers] == [
        (" blue black", "stop", 3),
        ("".join(LOOP_WORDS[:8]), "length", 8),
        (CODE, "stop", 8),
    ]
    for answer in answers:
        assert any(chunk.accepted for chunk in answer.rounds) == (draft_tokens > 0)
