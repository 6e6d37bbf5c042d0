"""What the lossy keys of a recipe cost a model: each bundle against the plain one, in float32 on the CPU.

python -m benchmarks.quantization [CHECKPOINT ...] [--only SETTING ...]
"""

import argparse
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import torch
from torch.nn.functional import cross_entropy

from benchmarks.divergence import divergence
from benchmarks.teacher_forcing import TOKENS, add_checkpoints, forced_logits, passages, scoring_bundle
from recipec.compiler.ir.weight_table import Quantize
from recipec.runtime.bundle import Bundle
from recipec.schema.buffers import Buffer
from recipec.schema.targets import CPU

PASSAGES = 16
SETTINGS = {
    "none": {},
    **{name: {"quantize": name} for name in get_args(Quantize)},
    "fp8-cache": {"kv_cache": "fp8"},
    "fp8-prefill": {"quantize": "fp8", "prefill_activations": "fp8"},
}


def cpu_bundle(folder: Path, checkpoint: str, name: str) -> Bundle:
    return scoring_bundle(folder, name, {"checkpoint": checkpoint} | SETTINGS[name], CPU)


def gpu_bytes(buffer: Buffer) -> int:
    """A bundle for a GPU holds plain matrices in BF16."""
    return buffer.size // 2 if buffer.dtype == "float32" and len(buffer.shape) == 2 else buffer.size


def compare(checkpoint: str, folder: Path, names: Sequence[str]) -> None:
    plain = cpu_bundle(folder, checkpoint, "none")
    prompts = passages(plain, PASSAGES)
    expected = list(forced_logits(plain, prompts))
    print(f"\n{checkpoint}, {PASSAGES * TOKENS} positions\n")
    print("| Quantized | Weights, MB | KL, nats | Same top token | Perplexity |\n|---|---|---|---|---|")
    for name in names:
        bundle = cpu_bundle(folder, checkpoint, name)
        found = list(forced_logits(bundle, prompts)) if SETTINGS[name] else expected
        apart = divergence(expected, found)
        by_passage, following = apart.kl.mean(1), torch.tensor(prompts)[:, 1:]
        surprise = torch.stack([cross_entropy(logits[:-1], ids) for logits, ids in zip(found, following, strict=True)])
        size = sum(gpu_bytes(buffer) for buffer in bundle.manifest.buffers if buffer.kind == "weight")
        print(
            f"| {name} | {size / 1e6:.0f} "
            f"| {by_passage.mean():.4f} ± {by_passage.std() / math.sqrt(PASSAGES):.4f} "
            f"| {apart.same_top.mean():.1%} | {surprise.mean().exp():.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_checkpoints(parser)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="the rows to measure")
    arguments = parser.parse_args()
    for checkpoint in arguments.checkpoints:
        with tempfile.TemporaryDirectory() as folder:
            compare(checkpoint, Path(folder), arguments.only)


if __name__ == "__main__":
    main()
