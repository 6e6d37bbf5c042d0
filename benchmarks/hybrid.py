"""A hybrid model with its own drafter on a GPU, against the floor that a device copy sets in the same run.

    python -m benchmarks.hybrid qwen3.8-flash-random
    python -m benchmarks.hybrid glm-5.3-flash-random
    python -m benchmarks.hybrid deepseek-v4.1-flash-random

The first needs a card with 120 GB. All weights are random, so it shows what a round costs and not what it accepts.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import profile_ops
from benchmarks.engines import CONTEXT, POLICY, compiled, median_of, open_engine, random_prompt, read_recipe, run
from benchmarks.floors import copy_rate, weight_bytes
from benchmarks.routing import counting_experts
from recipec.runtime.bundle import Bundle
from recipec.runtime.engine import Engine
from recipec.runtime.messages import Cancel, Submit
from recipec.schema.manifest import Entry

SHORT, LONG = 4096, 65536  # tokens of context
TOKENS = 96  # of each timed answer
WARM_ROUNDS, TIMED_ROUNDS, COUNTED_ROUNDS = 4, 24, 8
REPORTED_DRAFTS = (3, 5)
MEMORY = 0.9  # of the card

_REQUESTS = itertools.count(1)


@contextmanager
def steady(engine: Engine, entry: Entry) -> Iterator[None]:
    """Within it, every step is a round of this graph, with a request of its own text in each lane."""
    requests = [next(_REQUESTS) for _ in range(entry.batch)]
    for lane, request in enumerate(requests):
        engine.send(Submit(request, random_prompt(CONTEXT, seed=lane), replace(POLICY, max_tokens=CONTEXT)))
    with mock.patch.object(engine._controller, "choose", lambda batch, requests: entry.width):
        waiting = set(requests)
        while waiting:
            waiting -= {event.request for event in engine.step()}
        yield
        for request in requests:
            engine.send(Cancel(request))
        while engine.busy:
            engine.step()


def graph_seconds(engine: Engine, entry: Entry, rounds: int) -> float:
    """The device's mean time for the next rounds."""
    launches, seconds = before = engine.status().costs.get(entry.name, (0, 0.0))
    while launches < before[0] + rounds:
        assert engine.busy, f"the engine does not run {entry.name}"
        engine.step()
        launches, seconds = engine.status().costs.get(entry.name, before)
    return (seconds - before[1]) / rounds


def warm_seconds(engine: Engine, entry: Entry) -> float:
    graph_seconds(engine, entry, WARM_ROUNDS)
    return graph_seconds(engine, entry, TIMED_ROUNDS)


def report_state(bundle: Bundle) -> None:
    arenas = bundle.manifest.arenas
    carried = {buffer.name: buffer.size for buffer in bundle.manifest.buffers if buffer.arena == "carried"}
    print(f"weights: {arenas['weights'] / 2**30:.1f} GiB; scratch: {arenas['scratch'] / 2**20:.0f} MiB")
    print(f"carried state of a request, and of its spare snapshot: {arenas['carried'] / 2**20:.1f} MiB")
    for name, size in carried.items():
        print(f"  {name:<32}{size / 2**20:>8.2f} MiB")


def report_ordinary(bundle: Bundle, rate: float) -> None:
    with open_engine(bundle.folder, draft_tokens=0, gpu_memory=MEMORY) as engine:
        _, step, short, long = (
            run(engine, random_prompt(length), POLICY, TOKENS).round_seconds()
            for length in (CONTEXT, CONTEXT, SHORT, LONG)
        )
    weights = weight_bytes(bundle, Entry("decode", speculation=False))
    print(f"decode: {step * 1e3:.2f} ms, {step * rate / weights:.2f} of the floor for {weights / 1e9:.2f} GB")
    print(f"decode at {LONG} tokens: {long * 1e3:.2f} ms, {long / short:.3f} of {short * 1e3:.2f} ms at {SHORT}")


def report_rounds(bundle: Bundle, rate: float) -> dict[Entry, float]:
    rounds, seconds = [entry for entry in bundle.manifest.catalog if entry.kind == "speculative" and not entry.rows], {}
    print("batch width     ms  of floor     GB  experts in a layer of the target: mean (least to most)")
    with open_engine(bundle.folder, adaptive=True, gpu_memory=MEMORY) as engine:
        for entry in rounds:
            with steady(engine, entry):
                seconds[entry] = warm_seconds(engine, entry)
                with counting_experts(engine.device, bundle.program(entry)) as experts:
                    graph_seconds(engine, entry, COUNTED_ROUNDS)
            weights = weight_bytes(bundle, entry, experts)
            layers = [count for name, count in experts.items() if ".mtp." not in name]
            print(
                f"{entry.batch:>5}{entry.width:>6}{seconds[entry] * 1e3:>7.2f}{seconds[entry] * rate / weights:>10.2f}"
                f"{weights / 1e9:>7.2f}  {statistics.mean(layers):.1f} ({min(layers):.1f} to {max(layers):.1f})"
            )
        prefill = median_of(3, lambda: run(engine, random_prompt(SHORT), POLICY, 1).first_token_seconds)
    print(f"prefill of {SHORT} tokens, with the drafter's: {prefill * 1e3:.0f} ms, {SHORT / prefill:.0f} tokens/s")
    return seconds


def report_checkpoints(bundle: Bundle, compact: dict[Entry, float]) -> None:
    print(f"with full checkpoints, scratch: {bundle.manifest.arenas['scratch'] / 2**20:.0f} MiB")
    with open_engine(bundle.folder, adaptive=True, gpu_memory=MEMORY) as engine:
        for entry in (entry for entry in compact if entry.drafts in REPORTED_DRAFTS):
            with steady(engine, entry):
                full = warm_seconds(engine, entry)
            print(f"  {entry.name}: {full * 1e3:.2f} ms; the compact commit takes {compact[entry] / full:.3f}")


def with_checkpoints(recipe: dict[str, Any]) -> dict[str, Any]:
    return recipe | {"recurrent_commit": "checkpoints", "widths": [1, *(count + 1 for count in REPORTED_DRAFTS)]}


def main(name: str, folder: Path, profile: bool) -> None:
    recipe = read_recipe(name)
    bundle = Bundle.open(compiled(folder, "compact", recipe))
    rate = copy_rate()
    torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}, device copy: {rate / 1e12:.2f} TB/s")
    report_state(bundle)
    report_ordinary(bundle, rate)
    seconds = report_rounds(bundle, rate)
    if any(op.name == "commit_deltas" for op in bundle.program(max(seconds, key=seconds.__getitem__)).ops):
        report_checkpoints(Bundle.open(compiled(folder, "full", with_checkpoints(recipe))), seconds)
    if profile:
        for drafts in (0, REPORTED_DRAFTS[0]):
            profile_ops.report(bundle.folder, drafts, CONTEXT, prefill=False)
        profile_ops.report(bundle.folder, 1, SHORT, prefill=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", help="the name of a shipped recipe")
    parser.add_argument("--no-profile", action="store_true", help="leave out the time by op")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.recipe, Path(temporary), profile=not arguments.no_profile)
