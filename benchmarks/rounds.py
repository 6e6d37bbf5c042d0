"""What a step, a round and a prefill cost for any recipes, against a device copy and other libraries in the same run.

    python -m benchmarks.rounds qwen3.8-27b-random "llama-8b-random model.quantize=nvfp4 drafter=none"

A recipe may be followed, within quotes, by changes as for `--set`. Its rows are an ordinary step, a round of each
width, one request's step at the end of its context, and a prefill. With random weights they show cost, and not
acceptance.
"""

import argparse
import shlex
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

import recipec
from benchmarks import profile_ops, side_by_side
from benchmarks.engines import CONTEXT, median_of
from benchmarks.floors import cache_bytes, copy_rate, weight_bytes
from benchmarks.routing import counting_experts, routings
from benchmarks.steady import Rounds, SteadyEngine, open_steady
from recipec.runtime.bundle import Bundle
from recipec.runtime.devices import local_target
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.manifest import Entry
from recipec.schema.records import MAX_WIDTH

STEP = Entry("decode", 1, speculation=False)
ANSWER_ROOM = 128  # tokens of context that the long prompt leaves
PROFILED_ROUNDS = 8
ATTENDED_TOKENS = 32768  # of the prompt over which attention is compared, at most
COLUMNS = ("Graph", "Context", "Launches", "ms", "Steps", "Drafts", "Weights, GB", "KV, GB", "Of the copy rate")

T = TypeVar("T")


def compile_case(case: str, folder: Path, requests: int, target: str | None = None) -> Path:
    """Leaves out the graphs that are not timed, as far as a recipe can."""
    recipe, *changes = shlex.split(case)
    lean = [f"capacities.concurrency={requests}", "capacities.prefill=4096", "model.vision=false"]
    lean.append(f"capacities.speculative_tokens={min(requests, 128) * MAX_WIDTH}")
    return recipec.compile(recipe, folder, targets=target and [target], overrides=lean + changes, progress=False)


def timed_graphs(bundle: Bundle, requests: int) -> list[Entry]:
    """The ordinary step comes first. Packed rounds are left out, since their rows depend on what is accepted."""
    rounds = (entry for entry in bundle.manifest.catalog if entry.is_round and not entry.rows)
    return [entry for entry in rounds if entry.batch == requests and (entry.drafts or not entry.speculation)]


def widest_prefill(engine: SteadyEngine, most_tokens: int = 0) -> tuple[Entry, int]:
    """With the tokens of a prompt that fills it at least once, as far as the context allows."""
    plain = (entry for entry in engine.bundle.manifest.catalog if entry.kind == "prefill" and not entry.speculation)
    entry = max(plain, key=lambda entry: entry.width)
    chunks = max(1, min(most_tokens, engine.started.context) // entry.width)
    return entry, min(chunks * entry.width, engine.started.context - PAGE_TOKENS)


def measure(engine: SteadyEngine, entry: Entry, prompt_tokens: int, count: int) -> tuple[Rounds, bool]:
    """Also says if the drafts were copies: a round that the drafter cannot fill is given a text that repeats."""
    engine.settle_into(entry, prompt_tokens)
    if (rounds := engine.time_rounds(entry, count)).drafts == entry.drafts:
        return rounds, False
    engine.settle_into(entry, prompt_tokens, copying=True)
    return engine.time_rounds(entry, count), True


def report(bundle: Bundle, options: argparse.Namespace, rate: float) -> None:
    def print_row(entry: Entry, context: float, seconds: float, *others: str) -> None:
        program = bundle.program(entry)
        launches = len(program.launches.get(local_target(), program.ops))
        cells = (entry.name, f"{context:,.0f}", f"{launches:,}", f"{seconds * 1e3:.3f}", *others)
        print("| " + " | ".join(cells) + " |" * (1 + len(COLUMNS) - len(cells)), flush=True)

    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    with open_steady(bundle, gpu_memory=1.0) as engine:
        cases = [(entry, options.prompt_tokens) for entry in timed_graphs(bundle, options.requests)]
        long = min(options.longest, engine.started.context) - ANSWER_ROOM
        cases += [(STEP, long)] if long > 2 * options.prompt_tokens else []
        step = None
        for entry, prompt_tokens in cases:
            rounds, copied = measure(engine, entry, prompt_tokens, options.rounds)
            seconds = statistics.median(rounds.device_seconds)
            step = step or seconds
            weights, cache = routed_bytes(engine, entry), cache_bytes(bundle, entry, rounds.attended_tokens)
            read = (f"{weights / 1e9:.2f}", f"{cache / 1e9:.2f}", f"{(weights + cache) / seconds / rate:.1%}")
            drafts = f"{rounds.drafts:g}{' copied' * copied}"
            print_row(entry, rounds.attended_tokens / entry.batch, seconds, f"{seconds / step:.3f}", drafts, *read)
        prefill, tokens = widest_prefill(engine)
        print_row(prefill, tokens, median_of(3, partial(engine.time_prefill, prefill, tokens)))


def routed_bytes(engine: SteadyEngine, entry: Entry) -> float:
    """Of weights. Several rows read as many experts as they really choose, so the lanes must still be full."""
    program = engine.bundle.program(entry)
    if entry.target_rows == 1 or not routings(program):
        return weight_bytes(engine.bundle, entry)
    with counting_experts(engine.device, program) as experts:
        engine.time_rounds(entry, PROFILED_ROUNDS)
    return weight_bytes(engine.bundle, entry, experts)


def report_ops(folder: Path, options: argparse.Namespace) -> None:
    with open_steady(bundle := Bundle.open(folder), gpu_memory=1.0) as engine:
        for entry in timed_graphs(bundle, options.requests):
            if entry.width in options.profile:
                measure(engine, entry, options.prompt_tokens, 1)
                with profile_ops.reporting(engine.device, bundle, entry):
                    engine.time_rounds(entry, PROFILED_ROUNDS)
        prefill, tokens = widest_prefill(engine)
        if prefill.width in options.profile:
            with profile_ops.reporting(engine.device, bundle, prefill):
                median_of(2, partial(engine.time_prefill, prefill, tokens))


def time_kernels(folder: Path, options: argparse.Namespace) -> tuple[side_by_side.Rounds, side_by_side.Prompt]:
    costs = {}
    with open_steady(bundle := Bundle.open(folder), gpu_memory=1.0) as engine:
        for entry in timed_graphs(bundle, options.requests):
            measure(engine, entry, options.prompt_tokens, 1)
            with profile_ops.profiling(engine.device, bundle, entry) as costs[entry]:
                engine.time_rounds(entry, PROFILED_ROUNDS)
        prompt = side_by_side.in_prompt(engine, *widest_prefill(engine, ATTENDED_TOKENS))
    return side_by_side.in_rounds(bundle, costs), prompt


def apart(work: Callable[[Path, argparse.Namespace], T], bundle: Bundle, options: argparse.Namespace) -> T:
    """In a process of its own: the profiler slows later launches, and has misnamed a second bundle's kernels."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, bundle.folder, options).result()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--requests", type=int, default=1, choices=[2**power for power in range(9)])
    parser.add_argument("--prompt-tokens", type=int, default=CONTEXT)
    parser.add_argument("--longest", type=int, default=131072, help="the long step's context, at most; 0 for none")
    parser.add_argument("--rounds", type=int, default=24, help="that are timed for each row")
    parser.add_argument("--profile", type=int, nargs="+", default=[], metavar="WIDTH", help="time these graphs by op")
    parser.add_argument("--peers", action="store_true", help="also time kernels beside Humming, cuBLAS and cuDNN")
    parser.add_argument("--compile-only", metavar="TARGET", help="fill the kernel cache for it, and time nothing")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        folders = [Path(temporary, str(index)) for index in range(len(options.recipes))]
        build = partial(compile_case, requests=options.requests, target=options.compile_only)
        with ProcessPoolExecutor(len(folders), get_context("spawn")) as pool:
            bundles = list(map(Bundle.open, pool.map(build, options.recipes, folders)))
        if options.compile_only:
            return
        rate = copy_rate()
        for case, bundle in zip(options.recipes, bundles, strict=True):
            print(f"\n{case}\n")
            report(bundle, options, rate)
        for case, bundle in zip(options.recipes, bundles, strict=True) if options.profile or options.peers else ():
            print(f"\n{case}\n", flush=True)
            if options.profile:
                apart(report_ops, bundle, options)
            if options.peers:
                side_by_side.report(*apart(time_kernels, bundle, options))


if __name__ == "__main__":
    main()
