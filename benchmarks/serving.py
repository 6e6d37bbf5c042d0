"""What the engine adds to its graphs on a GPU: host time, the controller's exploration, and a cached prompt's start.

    python -m benchmarks.serving

All weights are random.
"""

import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.engines import CONTEXT, POLICY, compiled, median_of, open_engine, random_prompt, read_recipe, run
from recipec._bench.arms import Arm
from recipec._bench.engine import BenchEngine
from recipec._bench.probes import round_cost
from recipec.runtime.bundle import Bundle
from recipec.runtime.messages import Options

WIDTH = 4  # the widest that the default capacity gives 32 requests
USELESS_TOKENS = 1000
CAPACITIES = {"concurrency": 32, "context": 8192}


def report_host_time(size: str, bundle: Path) -> None:
    arm = Arm("fixed", "copies at one width", WIDTH)
    with closing(BenchEngine(Bundle.open(bundle), Options(gpu_memory=0.4, prefix_cache=False))) as engine:
        for concurrency in (1, 4, 32):
            cost = round_cost(engine, arm, concurrency, POLICY, copies=True)
            assert cost
            print(
                f"{size}, {concurrency} requests, width {WIDTH}: {cost.engine * 1e3:.3f} ms, "
                f"{cost.engine / cost.bare:.3f} of a bare replay's {cost.bare * 1e3:.3f} ms"
            )


def report_cached_start(size: str, bundle: Path) -> None:
    prefix, tails = random_prompt(4096), (random_prompt(11, seed=seed) for seed in range(1, 100))
    with open_engine(bundle, draft_tokens=0) as engine:
        step = run(engine, random_prompt(CONTEXT), POLICY, 64).round_seconds()
    with open_engine(bundle, prefix_cache=True) as engine:
        cold = run(engine, prefix, POLICY, 1).first_token_seconds
        warm = [run(engine, prefix + next(tails), POLICY, 1) for _ in range(9)]
        whole = median_of(5, lambda: run(engine, prefix, POLICY, 1).first_token_seconds)
    assert {each.events[0].cached_tokens for each in warm} == {4096}
    seconds = sorted(each.first_token_seconds for each in warm)[4]
    print(
        f"{size}, first token after 4,096 cached and 11 new: {seconds * 1e3:.2f} ms, {seconds / step:.2f} decode steps"
    )
    print(f"{size}, first token after 4,096 cold: {cold * 1e3:.1f} ms; all of them cached: {whole * 1e3:.2f} ms")


def report_useless_drafter(bundle: Path) -> None:
    """Two random models agree on nothing."""
    seconds = {}
    for arm, options in {
        "ordinary": {"draft_tokens": 0},
        "width 1": {"adaptive": False},
        "adaptive": {"adaptive": True},
    }.items():
        with open_engine(bundle, **options) as engine:
            timed = run(engine, random_prompt(CONTEXT), POLICY, USELESS_TOKENS)
        seconds[arm] = (timed.arrivals[-1] - timed.arrivals[0]) / (USELESS_TOKENS - 1)
        print(
            f"8B with a useless 1B drafter, {arm}: {seconds[arm] * 1e3:.3f} ms a token, "
            f"{sum(event.accepted for event in timed.events)} accepted"
        )
    upkeep = seconds["width 1"] - seconds["ordinary"]
    kept = seconds["ordinary"] / (seconds["adaptive"] - upkeep)
    print(f"adaptive keeps {kept:.1%} of ordinary speed, apart from an upkeep of {upkeep * 1e3:.3f} ms")


def main(folder: Path) -> None:
    recipes = {size: read_recipe(f"llama-{size.lower()}-random") for size in ("8B", "1B")}
    for size, recipe in recipes.items():
        bundle = compiled(folder, size, recipe | {"widths": [1, WIDTH], "capacities": CAPACITIES})
        report_host_time(size, bundle)
        report_cached_start(size, bundle)
    drafter = recipes["1B"]["model"] | {"kind": "draft_model", "fixed_width": 1}
    capacities = CAPACITIES | {"concurrency": 1}
    report_useless_drafter(compiled(folder, "pair", recipes["8B"] | {"drafter": drafter, "capacities": capacities}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
