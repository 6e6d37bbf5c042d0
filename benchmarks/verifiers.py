"""Times whole rounds with each verifier, on the GPU's own clock.

    python -m benchmarks.verifiers

Target and drafter are one thin random layer over a real vocabulary, so a round is mostly sampling.
"""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import yaml

from benchmarks.engines import POLICY, open_engine, random_prompt
from recipec.compiler.driver import compile_recipe
from recipec.runtime.devices import local_target
from recipec.runtime.engine import Engine
from recipec.runtime.messages import Submit
from recipec.schema.manifest import Entry
from recipec.schema.targets import CPU

VERIFIERS = ("flashinfer", "generated")  # in this order nvcc runs beside Triton, and the second compile is cached
BATCHES = (1, 4)
DRAFTS = 5
TOKENS = 400  # to a request
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
}


def compile_bundle(folder: Path, verifier: str) -> Path:
    model = {"weights": "random", "config": CONFIG}
    recipe = {
        "model": model,
        "drafter": model,
        "verifier": verifier,
        "capacities": {"concurrency": max(BATCHES), "prefill": [64]},
        "speculative_shapes": [{"batch": batch, "width": DRAFTS + 1} for batch in BATCHES],
    }
    path = folder / f"{verifier}.yaml"
    path.write_text(yaml.safe_dump(recipe))
    return compile_recipe(path, folder / verifier, targets=[local_target()], mtp_only=True, progress=False).path


def round_microseconds(engine: Engine, batch: int) -> float:
    """The median over the replays of this batch's widest graph."""
    device, wait, seconds = engine.device, engine.device.wait, []

    def recorded_wait(frame: int) -> float:
        seconds.append(wait(frame))
        return seconds[-1]

    with (
        mock.patch.object(device, "launch", wraps=device.launch) as launch,
        mock.patch.object(device, "wait", recorded_wait),
    ):
        for request in range(batch):
            engine.send(Submit(request, random_prompt(32), replace(POLICY, max_tokens=TOKENS)))
        while engine.busy:
            engine.step()
    widest = Entry("speculative", batch, DRAFTS + 1, speculation=True).name
    replays = zip(launch.call_args_list, seconds, strict=True)
    return 1e6 * statistics.median(took for call, took in replays if call.args[0] == widest)


def main() -> None:
    if local_target() == CPU:
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        for verifier in VERIFIERS:
            bundle = compile_bundle(Path(folder), verifier)
            with open_engine(bundle, adaptive=False, gpu_memory=2 << 30) as engine:
                card = engine.device.name
                times |= {(verifier, batch): round_microseconds(engine, batch) for batch in BATCHES}
    print(f"{card}, {CONFIG['vocab_size']:,} tokens, {DRAFTS} drafts: microseconds a round\n")
    print("| Batch | generated | flashinfer | Added for each lane |\n|---|---|---|---|")
    for batch in BATCHES:
        generated, flashinfer = times["generated", batch], times["flashinfer", batch]
        print(f"| {batch} | {generated:.0f} | {flashinfer:.0f} | {(flashinfer - generated) / batch:.0f} |")


if __name__ == "__main__":
    main()
