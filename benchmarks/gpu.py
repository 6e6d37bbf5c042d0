"""One request on a GPU, beside a device copy and transformers, with start-up and compile times.

    python -m benchmarks.gpu

It needs 40 GB of disk and 80 GB of GPU memory, and takes about four minutes. All weights are random.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.engines import (
    CONTEXT,
    COPYING,
    POLICY,
    RECIPES,
    compiled,
    median_of,
    open_engine,
    random_prompt,
    read_recipe,
    run,
)
from benchmarks.floors import copy_rate, weight_bytes
from benchmarks.peers import serve_timings
from recipec.runtime.bundle import Bundle
from recipec.schema.arena_check import live_peak
from recipec.schema.manifest import Entry

RECIPEC = [sys.executable, "-m", "recipec"]
DECODED_TOKENS = 128


def compile_seconds(recipe: Path, output: Path, cache: Path | None = None) -> float:
    began, environment = time.perf_counter(), os.environ | ({"RECIPEC_CACHE": str(cache)} if cache else {})
    subprocess.run([*RECIPEC, "compile", recipe, "-o", output], env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


def start_seconds(bundle: Path) -> float:
    """From the start of `recipec run`, with its default options, to the first token on its output."""
    ids, began = ",".join(map(str, random_prompt(32))), time.perf_counter()
    command = [*RECIPEC, "run", bundle, "--prompt-ids", ids, "--max-tokens", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1), process.communicate()
        seconds = time.perf_counter() - began
        process.communicate()
    return seconds


def read_seconds(bundle: Bundle) -> float:
    buffer, began = bytearray(8 << 20), time.perf_counter()
    for shard in bundle.manifest.shards:
        with (bundle.folder / shard.file).open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - began


def load_seconds(bundle: Bundle) -> float:
    with open_engine(bundle.folder, draft_tokens=0) as engine:
        return engine.started.weight_seconds


def report_model(size: str, path: Path, peer: Connection, rate: float) -> None:
    def theirs(name: str, count: int) -> float:
        return median_of(count, lambda: peer.send(name) or peer.recv())

    prompt, copied = random_prompt(CONTEXT), random_prompt(CONTEXT, 10, 12)
    with open_engine(path, draft_tokens=0) as engine:
        step = median_of(3, lambda: run(engine, prompt, POLICY, DECODED_TOKENS).round_seconds())
        top_p = median_of(1, lambda: run(engine, prompt, replace(POLICY, top_k=0), 32).round_seconds())
        prefill = median_of(7, lambda: run(engine, random_prompt(4096), POLICY, 1).first_token_seconds)
    their_prefill = theirs("prefill", 7)
    with open_engine(path, adaptive=False) as engine:
        wide = median_of(3, lambda: run(engine, copied, COPYING, DECODED_TOKENS).round_seconds(drafts=7))
    weights = weight_bytes(Bundle.open(path), Entry("decode", speculation=False))
    print(f"{size} decode: {step * 1e3:.3f} ms, {weights / 1e9:.2f} GB, {weights / step / rate:.1%} of the copy rate")
    print(f"{size} decode with top-p alone, on flat logits: {top_p * 1e3:.3f} ms")
    print(f"{size} round with 7 copied drafts: {wide * 1e3:.3f} ms, {wide / step:.3f} steps")
    print(
        f"{size} prefill of 4,096: {prefill * 1e3:.1f} ms, "
        f"{prefill / their_prefill:.2f} of transformers' {their_prefill * 1e3:.1f} ms"
    )
    for name, count in (("eager", 1), ("compiled", 3)):
        seconds = theirs(name, count)
        print(f"{size} transformers, {name}: {seconds * 1e3:.2f} ms, {seconds / step:.2f} times ours")


def main(folder: Path) -> None:
    print(f"{os.cpu_count()} cores")
    cold, again = (compile_seconds(RECIPES / "llama-8b-random.yaml", folder / "8B", folder / "cache") for _ in range(2))
    bundle = Bundle.open(folder / "8B")
    print(f"8B compile of {len(bundle.manifest.catalog)} graphs: {cold:.1f} s cold, {again:.1f} s unchanged")
    peak = max(live_peak(bundle.program(entry)) for entry in bundle.manifest.catalog)
    print(f"8B scratch: {bundle.manifest.arenas['scratch'] / peak:.3f} of the largest sum of live buffers")
    print(f"8B start to first token, no weights read: {median_of(3, lambda: start_seconds(bundle.folder)):.2f} s")

    # The peers compile while the other bundles are built. Nothing is timed until both are idle.
    spawn, peers = multiprocessing.get_context("spawn"), {}
    for size, checkpoint in (("8B", folder / "checkpoint"), ("1B", None)):
        peers[size], theirs = spawn.Pipe()
        spawn.Process(
            target=serve_timings, args=(f"llama-{size.lower()}-random", checkpoint, theirs), daemon=True
        ).start()
        theirs.close()
    compiled(folder, "1B", read_recipe("llama-1b-random"))
    for peer in peers.values():
        peer.recv()
    stored = Bundle.open(compiled(folder, "stored", {"model": {"checkpoint": "checkpoint"}}))
    for peer in peers.values():
        peer.recv()

    rate = copy_rate()
    for size, peer in peers.items():
        report_model(size, folder / size, peer, rate)
        peer.send(None)
    plain, loaded = median_of(1, lambda: read_seconds(stored)), median_of(2, lambda: load_seconds(stored))
    print(
        f"8B stored weights, from the page cache: {loaded:.2f} s to the GPU, "
        f"{loaded / plain:.2f} of a plain read's {plain:.2f} s"
    )
    print(f"8B start to first token, weights read: {median_of(1, lambda: start_seconds(stored.folder)):.2f} s")
    print(f"8B compile, unchanged, with stored weights: {compile_seconds(folder / 'stored.yaml', stored.folder):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
