"""What `model.quantize` costs a model: each packed bundle against the plain one, in float32 on the CPU.

python -m benchmarks.quantization [CHECKPOINT ...]
"""

import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import yaml
from tokenizers import Tokenizer

import recipec
from benchmarks.engines import open_engine, read_recipe, run
from recipec.runtime.bundle import Bundle
from recipec.runtime.devices.cpu import CpuDevice
from recipec.runtime.messages import Sampling
from recipec.schema.buffers import Buffer
from recipec.schema.manifest import TOKENIZER_FILE

PASSAGES = 16
TOKENS = 256  # of a passage: one chunk of the graph that scores a prompt


def cpu_bundle(folder: Path, checkpoint: str, quantize: str | None) -> Bundle:
    recipe = {
        "model": {"checkpoint": checkpoint, "quantize": quantize},
        "drafter": "none",
        "capacities": {"concurrency": 1, "context": 2 * TOKENS, "prefill": [TOKENS]},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return Bundle.open(recipec.compile(folder / "recipe.yaml", folder / str(quantize), targets=["cpu"], progress=False))


def passages(bundle: Bundle) -> list[tuple[int, ...]]:
    """Evenly spaced in the language reference that Python's `help` prints, with its line breaks taken out."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = Tokenizer.from_buffer(bundle.read(TOKENIZER_FILE)).encode(text).ids
    return [tuple(ids[start : start + TOKENS]) for start in range(0, len(ids), len(ids) // PASSAGES)][:PASSAGES]


def logprobs(bundle: Bundle, prompts: list[tuple[int, ...]]) -> list[torch.Tensor]:
    """[position, token] for each prompt. The engine reports only the likeliest, so they are read where it made them."""
    program = bundle.program(next(entry for entry in bundle.manifest.catalog if entry.kind == "scored_prefill"))
    logits = next(buffer for buffer in program.buffers if buffer.name == program.ops[-1].reads["logits"])
    results = []
    with open_engine(bundle.folder, device="cpu", gpu_memory=None) as engine:
        assert isinstance(engine.device, CpuDevice)
        for prompt in prompts:
            run(engine, prompt, Sampling(prompt_logprobs=0), tokens=1)
            results.append(engine.device.view(logits)[:, : bundle.manifest.serving.vocabulary].log_softmax(1))
    return results


def gpu_bytes(buffer: Buffer) -> int:
    """A bundle for a GPU holds plain matrices in BF16."""
    return buffer.size // 2 if buffer.dtype == "float32" and len(buffer.shape) == 2 else buffer.size


def compare(checkpoint: str, folder: Path) -> None:
    plain = cpu_bundle(folder, checkpoint, None)
    prompts = passages(plain)
    expected = logprobs(plain, prompts)
    print(f"\n{checkpoint}, {PASSAGES * TOKENS} positions\n")
    print("| `quantize` | Weights, MB | KL, nats | Same top token | Perplexity |\n|---|---|---|---|---|")
    for quantize in (None, "fp8", "nvfp4"):
        bundle = cpu_bundle(folder, checkpoint, quantize)
        found = logprobs(bundle, prompts) if quantize else expected
        pairs = list(zip(expected, found, strict=True))
        divergence = torch.stack([(p.exp() * (p - q)).sum(1).mean() for p, q in pairs])
        agreement = torch.cat([p.argmax(1) == q.argmax(1) for p, q in pairs]).float().mean()
        surprise = torch.cat([-q[range(TOKENS - 1), prompt[1:]] for q, prompt in zip(found, prompts, strict=True)])
        size = sum(gpu_bytes(buffer) for buffer in bundle.manifest.buffers if buffer.kind == "weight")
        print(
            f"| {quantize or 'none'} | {size / 1e6:.0f} "
            f"| {divergence.mean():.4f} ± {divergence.std() / math.sqrt(PASSAGES):.4f} "
            f"| {agreement:.1%} | {surprise.mean().exp():.2f} |"
        )


def main() -> None:
    for checkpoint in sys.argv[1:] or [read_recipe("smollm2")["model"]["checkpoint"]]:
        with tempfile.TemporaryDirectory() as folder:
            compare(str(Path(checkpoint).resolve()) if Path(checkpoint).is_dir() else checkpoint, Path(folder))


if __name__ == "__main__":
    main()
