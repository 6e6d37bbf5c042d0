"""A checkpoint's logits at every position of a text that any machine has, through the engine on either device."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import Tokenizer

from benchmarks.engines import compiled, open_engine, read_buffer, read_recipe, run
from recipec.runtime.bundle import Bundle
from recipec.runtime.messages import Sampling
from recipec.schema.manifest import TOKENIZER_FILE

TOKENS = 256  # of a passage: one chunk of the graph that scores a prompt

Passage = tuple[int, ...]


def add_checkpoints(parser: argparse.ArgumentParser) -> None:
    """A folder's path is made absolute, since the recipe that names it is written elsewhere."""
    parser.add_argument(
        "checkpoints",
        nargs="*",
        type=lambda name: str(Path(name).resolve()) if Path(name).is_dir() else name,
        default=[read_recipe("smollm2")["model"]["checkpoint"]],
        help="Hub ids or folders",
    )


def scoring_bundle(folder: Path, name: str, model: dict[str, Any], target: str) -> Bundle:
    capacities = {"concurrency": 1, "context": 2 * TOKENS, "prefill": [TOKENS]}
    recipe = {"model": model, "drafter": "none", "capacities": capacities}
    return Bundle.open(compiled(folder, name, recipe, targets=[target]))


def passages(bundle: Bundle, count: int) -> list[Passage]:
    """Evenly spaced in the language reference that Python's `help` prints, with its line breaks taken out."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = Tokenizer.from_buffer(bundle.read(TOKENIZER_FILE)).encode(text).ids
    return [tuple(ids[start : start + TOKENS]) for start in range(0, len(ids), len(ids) // count)][:count]


def forced_logits(bundle: Bundle, prompts: list[Passage]) -> Iterator[torch.Tensor]:
    """[position, token] for each prompt. The engine reports only the likeliest, so they are read where it made them.

    That is scratch, which holds them still: the program's last op reads them, and no program follows it.
    """
    program = bundle.program(next(entry for entry in bundle.manifest.catalog if entry.kind == "scored_prefill"))
    logits = next(buffer for buffer in program.buffers if buffer.name == program.ops[-1].reads["logits"])
    with open_engine(bundle.folder, gpu_memory=None) as engine:
        for prompt in prompts:
            run(engine, prompt, Sampling(prompt_logprobs=0), tokens=1)
            yield torch.from_numpy(read_buffer(engine.device, logits))[: len(prompt), : engine.started.vocabulary]
