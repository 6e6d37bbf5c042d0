"""Trains a drafter, and then measures it with the arms of `recipec bench` on prompts that training never saw.

    python -m benchmarks.own_drafter FOLDER --workload public.jsonl

FOLDER keeps the drafter, the bundle and bench's records and tables, and a second run trains no further. Sampling is
measured by coupling and, for adaptive depth, by rejection. From the coupled runs it also works out what a token tree of
16 rows would accept.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import recipec
from recipec.ops.sampling import noise
from recipec.runtime.bundle import Bundle
from recipec.runtime.engine.core import Engine
from recipec.runtime.engine.job import philox_key
from recipec.runtime.engine.steering import draft_logits
from recipec.runtime.messages import Options, Sampling
from recipec.schema.manifest import Entry
from recipec.schema.program import Program
from recipec.schema.records import MAX_WIDTH, Stream
from recipec.server.text.prompts import Processor
from recipec.tools.bench.arms import BenchEngine
from recipec.tools.bench.passes import Runner
from recipec.tools.bench.requests import Preparer
from recipec.tools.bench.session import Plan, new_record
from recipec.tools.bench.summary import ends_in_a_loop, summarize
from recipec.tools.bench.table import table_of
from recipec.tools.bench.verdict import verdicts
from recipec.tools.bench.workload import frozen_workload, read_workload
from recipec.tools.train.acceptance import filtered
from recipec.tools.train.session import recipe_settings

DRAFTS = 7  # of a trained drafter
CHAIN = {(0,) * depth for depth in range(1, DRAFTS + 1)}

Record = dict[str, Any]  # as `bench --json` writes it
Ranks = tuple[int, ...]  # of the target's next tokens among the drafter's choices, each after the one before


@dataclass(frozen=True)
class CachingBundle(Bundle):
    """A probe asks for its program again, whose checks take longer than its round."""

    programs: dict[Entry, Program] = field(default_factory=dict)

    def program(self, entry: Entry) -> Program:
        if entry not in self.programs:
            self.programs[entry] = super().program(entry)
        return self.programs[entry]


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "recipec", *map(str, words)], check=True, stdout=sys.stderr)


def measured(engine: BenchEngine, text: Processor, plan: Plan, folder: Path) -> Record:
    """Bench's passes, without its probes. Under rejection each arm writes other texts, so no fixed depth is best."""
    record, [concurrency] = new_record(engine.bundle, plan), plan.concurrencies
    record.arms = [arm for arm in record.arms if plan.seeded or not arm.is_fixed]
    record.engine = asdict(engine.started) | {"memory": engine.memory.by_kind}
    preparer = Preparer(engine.bundle, text, engine.started, False, plan.max_tokens)
    runner = Runner(dict.fromkeys(record.arms, engine), preparer, record)
    runner.warm_up(threads := runner.freeze(plan.workload.conversations))
    for sampling in record.samplings:
        runner.compare(threads, sampling, concurrency, repeat=0)
    rows, stem = summarize(record), folder / f"{'coupling' if plan.seeded else 'rejection'}-{concurrency}"
    stem.with_suffix(".txt").write_text(table_of(record, rows, verdicts(record)) + "\n")
    stem.with_suffix(".json").write_text(data := json.dumps({"summary": rows} | vars(record), default=vars))
    return dict(json.loads(data))


def answers(record: Record, sampling: str, concurrency: int, arm: str) -> list[dict[str, Any]]:
    key = sampling, concurrency, arm
    runs = (run for run in record["passes"] if (run["sampling"], run["concurrency"], run["arm"]) == key)
    return [seen for run in runs for seen in run["observations"] if seen["finish_reason"] and len(seen["steps"]) > 1]


def decoding(seen: Sequence[dict[str, Any]]) -> tuple[float, float]:
    """Tokens to a second and to a round, from each answer's first token to its last. NaN if there is none."""
    tokens = sum(len(own["token_ids"]) - 1 for own in seen)
    seconds = sum(own["steps"][-1][0] - own["steps"][0][0] for own in seen)
    return (tokens / seconds, tokens / sum(len(own["steps"]) - 1 for own in seen)) if seen else (np.nan, np.nan)


def speed_rows(record: Record) -> Iterator[tuple[object, ...]]:
    """Ordinary decoding counts as a fixed width. Its speed does not depend on whether an answer loops."""
    verifier = "coupling" if record["seeded"] else "rejection"
    for sampling, concurrency in dict.fromkeys((row["sampling"], row["concurrency"]) for row in record["summary"]):
        by_arm = {arm["name"]: answers(record, sampling, concurrency, arm["name"]) for arm in record["arms"]}
        ordinary = decoding(by_arm["ordinary"])[0]
        for label, loops in (("all", (False, True)), ("no loop", (False,)), ("looping", (True,))):
            kept = {
                arm: [one for one in own if ends_in_a_loop(one["token_ids"]) in loops] for arm, own in by_arm.items()
            }
            fixed = {arm: decoding(own)[0] for arm, own in kept.items() if own and arm.startswith("fixed")}
            best, speed = max([("ordinary", ordinary), *fixed.items()], key=lambda pair: pair[1])
            for arm in (arm for arm, own in kept.items() if own and arm.startswith("adaptive")):
                own, per_round = decoding(kept[arm])
                figures = (f"{value:.2f}" for value in (per_round, own / ordinary))
                against = (f"{own / speed:.3f}", best) if record["seeded"] else ("-", "-")
                yield sampling, verifier, concurrency, arm, label, len(kept[arm]), *figures, *against


def ranks_of(engine: Engine, prompt: list[int], output: list[int], sampling: Sampling) -> list[Ranks]:
    """For a round from each token of the output. Under coupling the drafter's choices are ordered with the noise."""
    ids = np.flatnonzero(draft_logits(engine, prompt + output[:1], [])[0] > -np.inf)  # those that it has
    columns, key = (
        {token: column for column, token in enumerate(ids.tolist())},
        philox_key(sampling.seed, sampling.choice),
    )
    places = range(len(output) if sampling.temperature else 0)
    gumbel = [noise.gumbel(noise.philox(key, ids, (place, Stream.TARGET, 0))) for place in places]
    ranks = []
    for first in range(1, len(output)):
        following = output[first : first + DRAFTS]
        scores = draft_logits(engine, prompt + output[:first], following[:-1])[:, ids]
        if sampling.temperature:
            scores = filtered(torch.from_numpy(scores), sampling).log().numpy() + gumbel[first : first + DRAFTS]
        own = np.array([row[columns[x]] if x in columns else -np.inf for row, x in zip(scores, following, strict=True)])
        ranks.append(tuple(np.where(own > -np.inf, (scores > own[:, None]).sum(1), len(ids)).tolist()))
    return ranks


def rounds_of(ranks: Sequence[Ranks], tree: Collection[Ranks]) -> Iterator[tuple[Ranks, int]]:
    """Each round's ranks, and how many drafts it accepts. A node of a tree is the ranks that lead to it."""
    at = 0
    while at < len(ranks):
        accepted = sum(ranks[at][:depth] in tree for depth in range(1, len(ranks[at]) + 1))
        yield ranks[at], accepted
        at += 1 + accepted


def best_tree(texts: Sequence[Sequence[Ranks]]) -> set[Ranks]:
    """The nodes that rounds reach most often. A parent is reached as often as its child, and goes first."""
    starts = (own for ranks in texts for own, _ in rounds_of(ranks, CHAIN))
    counts = Counter(own[:depth] for own in starts for depth in range(1, len(own) + 1))
    return set(sorted(counts, key=lambda node: (-counts[node], len(node)))[: MAX_WIDTH - 1])


def tree_row(engine: Engine, record: Record, sampling: str, most: int) -> tuple[object, ...]:
    """Each half of the answers is given the tree that is best for the other."""
    seen = answers(record, sampling, record["summary"][0]["concurrency"], f"fixed-{DRAFTS}")
    seen = [own for own in seen if not ends_in_a_loop(own["token_ids"])]
    seen, texts = seen[:: max(1, len(seen) // most)][:most], []
    if len(seen) < 2:
        return sampling, len(seen)
    for own in seen:  # bench seeds a request with its index
        policy = Sampling(**record["samplings"][sampling], seed=own["request"])
        texts.append(ranks_of(engine, record["requests"][own["request"]]["prompt_ids"], own["token_ids"], policy))
    chained = [one for ranks in texts for one in rounds_of(ranks, CHAIN)]
    rejected = [ranks[accepted] for ranks, accepted in chained if accepted < len(ranks)]
    trees = best_tree(texts[1::2]), best_tree(texts[::2])
    branched = [one for index, ranks in enumerate(texts) for one in rounds_of(ranks, trees[index % 2])]
    tokens = sum(map(len, texts))
    figures = decoding(seen)[1], tokens / len(chained), tokens / len(branched), len(chained) / len(branched)
    second = f"{rejected.count(1)} of {len(rejected)}"
    return sampling, len(seen), second, *(f"{value:.2f}" for value in figures)


def show(rows: Iterable[Sequence[object]]) -> None:
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def show_header(*names: str) -> None:
    show([names, ["---"] * len(names)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipe", default="smollm2", help="or a checkpoint folder")
    parser.add_argument("--workload", type=Path, help="to measure on; by default bench's own")
    parser.add_argument("--prompts", help="to train on; by default the model writes its own")
    parser.add_argument("--minutes", default=6, help="of generating and training")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--limit", type=int, nargs="+", default=[36, 48, 192], help="requests, for each concurrency")
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--probed", type=int, default=12, help="answers from which the tree is worked out")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="of the recipe")
    given = parser.parse_args()
    if len(given.limit) != len(given.concurrency):
        parser.error("give one --limit for each --concurrency")

    drafter = given.folder.resolve() / "drafter"
    if not (drafter / "config.json").exists():
        flags = [f"--set={own}" for own in given.set] + ([f"--prompts={given.prompts}"] if given.prompts else [])
        command("train", given.recipe, "-o", drafter, "--minutes", given.minutes, *flags)
    overrides = [own.override for own in recipe_settings(drafter)] + [
        f"capacities.concurrency={max(given.concurrency)}"
    ]
    bundle = CachingBundle.open(recipec.compile(given.recipe, given.folder / "bundle", overrides=overrides + given.set))
    workload = read_workload(given.workload) if given.workload else frozen_workload()
    options = Options(gpu_memory=0.4, remember=False)
    plans = [
        Plan(workload.limited(limit), options, [concurrency], None, given.max_tokens, 1, True, None)
        for concurrency, limit in zip(given.concurrency, given.limit, strict=True)
    ]
    temperature = bundle.manifest.serving.sampling_defaults.get("temperature") or 1
    plans += [replace(plan, temperature=temperature, seeded=False) for plan in plans]

    header = "sampling", "verifier", "concurrency", "arm", "answers", "count", "tokens to a round", "/ ordinary"
    show_header(*header, "/ best fixed", "which is")
    with closing(Processor(bundle)) as text, closing(BenchEngine(bundle, options)) as engine:
        records = []
        for plan in plans:
            records.append(measured(engine, text, plan, given.folder))
            show(speed_rows(records[-1]))
    print()
    with closing(Engine(bundle, options)) as plain:
        rows = [tree_row(plain, records[0], sampling, given.probed) for sampling in records[0]["samplings"]]
    header = "sampling", "answers with no loop", "second choice at the first rejection", "tokens to a round in bench"
    show_header(*header, "as a chain", "as a tree of 16 rows", "tree / chain, were rows free")
    show(rows)


if __name__ == "__main__":
    main()
