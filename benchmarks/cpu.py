"""SmolLM2-135M-Instruct in float32 on the CPU, beside transformers. The arms take turns.

python -m benchmarks.cpu
"""

import statistics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import recipec
from benchmarks.engines import POLICY, RECIPES, open_engine, read_recipe, run
from benchmarks.peers import token_seconds

TOKENS = 64
TURNS = 5


def main() -> None:
    checkpoint = read_recipe("smollm2")["model"]["checkpoint"]
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    prompt = tuple(AutoTokenizer.from_pretrained(checkpoint)("The lighthouse keeper opened the door, and").input_ids)
    bundle = recipec.compile(RECIPES / "smollm2.yaml", targets=["cpu"])
    seconds: dict[str, list[float]] = {"transformers": [], "ordinary": [], "adaptive, copying": []}
    with open_engine(bundle, draft_tokens=0) as ordinary, open_engine(bundle) as adaptive:
        for _ in range(TURNS):
            seconds["transformers"].append(token_seconds(model, prompt, TOKENS))
            for arm, engine in (("ordinary", ordinary), ("adaptive, copying", adaptive)):
                arrivals = run(engine, prompt, POLICY, TOKENS).arrivals
                seconds[arm].append((arrivals[-1] - arrivals[0]) / (TOKENS - 1))
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}")
    peer = statistics.median(seconds["transformers"])
    for arm, times in seconds.items():
        print(
            f"{arm}: {1 / statistics.median(times):.1f} tokens/s, {peer / statistics.median(times):.2f} of transformers"
        )


if __name__ == "__main__":
    main()
