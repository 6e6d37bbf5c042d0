"""A hybrid model with its MTP drafter on a GPU, against the floor that a device copy sets in the same run.

    python -m benchmarks.hybrid qwen3.8-flash-random
    python -m benchmarks.hybrid glm-5.3-flash-random

The first needs a card with 120 GB. All weights are random, so it shows what a round costs and not what it accepts.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from benchmarks import profile_ops
from benchmarks.engines import CONTEXT, POLICY, compiled, median_of, open_engine, random_prompt, read_recipe, run
from benchmarks.floors import copy_rate, weight_bytes
from benchmarks.routing import counting_experts
from recipec.runtime.bundle import Bundle
from recipec.runtime.engine import Engine
from recipec.runtime.messages import Submit
from recipec.schema.manifest import Entry

SHORT, LONG = 4096, 65536  # tokens of context
TOKENS = 96  # of each timed answer
REPORTED_DRAFTS = (3, 5)
MEMORY = 0.9  # of the card


def graph_seconds(engine: Engine, entry: Entry, tokens: int = TOKENS) -> float:
    """The device's mean time for a round, with a request of its own text in every lane."""
    before = engine.status().costs.get(entry.name, (0, 0.0))
    for lane in range(entry.batch):
        engine.send(Submit(lane, random_prompt(CONTEXT, seed=lane), replace(POLICY, max_tokens=tokens)))
    with mock.patch.object(engine._controller, "choose", lambda batch, requests: entry.width):
        while engine.busy:
            engine.step()
    launches, seconds = engine.status().costs[entry.name]
    return (seconds - before[1]) / (launches - before[0])


def report_state(bundle: Bundle) -> None:
    arenas = bundle.manifest.arenas
    carried = {buffer.name: buffer.size for buffer in bundle.manifest.buffers if buffer.arena == "carried"}
    print(f"weights: {arenas['weights'] / 2**30:.1f} GiB; scratch: {arenas['scratch'] / 2**20:.0f} MiB")
    print(f"carried state of a request, and of its spare snapshot: {arenas['carried'] / 2**20:.1f} MiB")
    for name, size in carried.items():
        print(f"  {name:<32}{size / 2**20:>8.2f} MiB")


def report_ordinary(bundle: Bundle, rate: float) -> None:
    with open_engine(bundle.folder, draft_tokens=0, gpu_memory=MEMORY) as engine:
        step, short, long = (
            median_of(1, lambda length=length: run(engine, random_prompt(length), POLICY, TOKENS).round_seconds())
            for length in (CONTEXT, SHORT, LONG)
        )
    weights = weight_bytes(bundle, Entry("decode", speculation=False))
    print(f"decode: {step * 1e3:.2f} ms, {step * rate / weights:.2f} of the floor for {weights / 1e9:.2f} GB")
    print(f"decode at {LONG} tokens: {long * 1e3:.2f} ms, {long / short:.3f} of {short * 1e3:.2f} ms at {SHORT}")


def report_rounds(bundle: Bundle, rate: float) -> dict[Entry, float]:
    rounds, seconds = [entry for entry in bundle.manifest.catalog if entry.kind == "speculative"], {}
    print("batch width     ms  of floor     GB  experts in a layer of the target: mean (least to most)")
    with open_engine(bundle.folder, adaptive=True, gpu_memory=MEMORY) as engine:
        for entry in rounds:
            seconds[entry] = median_of(1, lambda entry=entry: graph_seconds(engine, entry))
            with counting_experts(engine.device, bundle.program(entry)) as experts:
                graph_seconds(engine, entry, tokens=32)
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
            full = median_of(1, lambda entry=entry: graph_seconds(engine, entry))
            print(f"  {entry.name}: {full * 1e3:.2f} ms; the compact commit takes {compact[entry] / full:.3f}")


def main(name: str, folder: Path, profile: bool) -> None:
    recipe = read_recipe(name)
    reference = recipe | {"recurrent_commit": "checkpoints", "widths": [1, *(count + 1 for count in REPORTED_DRAFTS)]}
    bundle, checkpoints = (Bundle.open(compiled(folder, *each)) for each in (("compact", recipe), ("full", reference)))
    rate = copy_rate()
    torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}, device copy: {rate / 1e12:.2f} TB/s")
    report_state(bundle)
    report_ordinary(bundle, rate)
    report_checkpoints(checkpoints, report_rounds(bundle, rate))
    if profile:
        for drafts in (0, *REPORTED_DRAFTS):
            profile_ops.report(bundle.folder, drafts, SHORT, prefill=False)
        profile_ops.report(bundle.folder, 0, LONG, prefill=False)
        profile_ops.report(bundle.folder, 1, SHORT, prefill=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", help="the name of a shipped recipe")
    parser.add_argument("--no-profile", action="store_true", help="leave out the time by op")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.recipe, Path(temporary), profile=not arguments.no_profile)
