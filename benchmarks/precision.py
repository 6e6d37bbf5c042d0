"""What bfloat16 costs a model: a bundle and transformers, each against transformers in float32, teacher-forced.

    python -m benchmarks.precision [CHECKPOINT ...]

All run on this machine's GPU, or else on its CPU. The float32 bundle's row shows what is not due to bfloat16.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.divergence import LEADING, Divergence, divergence
from benchmarks.engines import torch_device
from benchmarks.teacher_forcing import TOKENS, Passage, add_checkpoints, forced_logits, passages, scoring_bundle
from recipec.runtime.devices import local_target

PASSAGES = 8


@torch.inference_mode()
def their_logits(checkpoint: str, dtype: torch.dtype, prompts: list[Passage]) -> list[torch.Tensor]:
    device = torch_device()
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).to(device)
    logits = [model(torch.tensor([prompt], device=device), use_cache=False).logits[0].cpu() for prompt in prompts]
    del model
    torch.cuda.empty_cache()  # the engines allocate from the driver
    return logits


def print_row(name: str, found: Divergence) -> None:
    print(
        f"| {name} | {found.relative_l2:.2e} | {found.overlap.mean():.2%} | {found.same_top.mean():.2%} "
        f"| {found.kl.mean():.2e} | {found.kl.max():.2e} |",
        flush=True,
    )


def compare(checkpoint: str, folder: Path, count: int) -> None:
    ours, control = (
        scoring_bundle(folder, dtype, {"checkpoint": checkpoint, "dtype": dtype}, local_target())
        for dtype in ("bfloat16", "float32")
    )
    prompts = passages(ours, count)
    exact, theirs = (their_logits(checkpoint, dtype, prompts) for dtype in (torch.float32, torch.bfloat16))
    print(f"\n{checkpoint} on {local_target()}, {count * TOKENS:,} positions, against transformers in float32\n")
    print(f"| | Relative L2 | Top-{LEADING} overlap | Same top token | Mean KL, nats | Worst KL |\n{'|---' * 6}|")
    print_row("transformers, bfloat16", divergence(exact, theirs))
    logits = list(forced_logits(ours, prompts))
    print_row("recipec, bfloat16", divergence(exact, logits))
    # A bundle's logits are float32, and those of transformers are not.
    print_row("The same, with its logits rounded too", divergence(exact, (each.bfloat16() for each in logits)))
    print_row("recipec, float32", divergence(exact, forced_logits(control, prompts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_checkpoints(parser)
    for checkpoint in parser.parse_args().checkpoints:
        with tempfile.TemporaryDirectory() as folder:
            compare(checkpoint, Path(folder), PASSAGES)


if __name__ == "__main__":
    main()
