"""transformers on the same shapes, as the peer that recipec is timed beside."""

import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, StoppingCriteria, StoppingCriteriaList

from benchmarks.engines import CONTEXT, POLICY, random_prompt, read_recipe, torch_device


class Clock(StoppingCriteria):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: Any, **others: Any) -> torch.Tensor:
        input_ids[0, -1].item()  # waits for the token
        self.times.append(time.perf_counter())
        return torch.zeros(1, dtype=torch.bool, device=input_ids.device)


def token_seconds(model: Any, prompt: tuple[int, ...], tokens: int, **settings: Any) -> float:
    """The mean time from one sampled token to the next."""
    clock, ids = Clock(), torch.tensor([prompt], device=model.device)
    model.generation_config.eos_token_id = None
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        do_sample=True,
        temperature=POLICY.temperature,
        top_k=POLICY.top_k,
        top_p=POLICY.top_p,
        stopping_criteria=StoppingCriteriaList([clock]),
        **settings,
    )
    return (clock.times[-1] - clock.times[0]) / (tokens - 1)


@torch.no_grad()
def prefill_seconds(model: Any, tokens: int) -> float:
    ids = torch.tensor([random_prompt(tokens)], device=model.device)
    began = time.perf_counter()
    model(ids, use_cache=True, logits_to_keep=1).logits.argmax().item()
    return time.perf_counter() - began


def serve_timings(recipe: str, checkpoint: Path | None, channel: Connection) -> None:
    """A process's work: saves a random checkpoint if asked, warms up, then answers each name with that timing."""
    with torch.device(torch_device()):
        config = AutoConfig.for_model(**read_recipe(recipe)["model"]["config"])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if checkpoint:
        model.save_pretrained(checkpoint, max_shard_size="2GB")
    channel.send("saved")
    timings = {
        "eager": lambda: token_seconds(model, random_prompt(CONTEXT), 48),
        # With a static cache, generate runs each step under torch.compile, with CUDA graphs.
        "compiled": lambda: token_seconds(model, random_prompt(CONTEXT), 64, cache_implementation="static"),
        "prefill": lambda: prefill_seconds(model, 4096),
    }
    for timing in timings.values():
        timing()
    channel.send("warm")
    while name := channel.recv():
        channel.send(timings[name]())
