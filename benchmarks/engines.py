"""Times requests through the real engine."""

import random
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from recipec.runtime.bundle import Bundle
from recipec.runtime.engine import Engine
from recipec.runtime.messages import Emitted, Options, Sampling, Submit

RECIPES = Path(__file__).parent.parent / "recipes"
POLICY = Sampling(temperature=1.0, top_k=20, top_p=0.95, ignore_eos=True)
CONTEXT = 512  # tokens of prompt before a timed decode

# A random model never repeats itself. Held to two tokens, it always finds a match to copy from.
COPYING = replace(POLICY, logit_bias={10: 30.0, 11: 30.0})


@dataclass(frozen=True)
class Run:
    events: list[Emitted]
    arrivals: list[float]  # seconds from the submission to each event, on the host's clock

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0]

    def round_seconds(self, drafts: int = 0) -> float:
        """The mean over the rounds that verified this many drafts, host time included."""
        gaps = [
            after - before
            for event, before, after in zip(self.events[1:], self.arrivals, self.arrivals[1:], strict=False)
            if len(event.drafts) == drafts
        ]
        return sum(gaps) / len(gaps)


def open_engine(bundle: Path, options: Options) -> closing[Engine]:
    return closing(Engine(Bundle.open(bundle), options))


def random_prompt(tokens: int, low: int = 100, high: int = 30000) -> tuple[int, ...]:
    return tuple(random.Random(0).choices(range(low, high), k=tokens))


def run(engine: Engine, prompt: tuple[int, ...], sampling: Sampling, tokens: int) -> Run:
    events: list[Emitted] = []
    arrivals: list[float] = []
    began = time.perf_counter()
    engine.send(Submit(0, prompt, replace(sampling, max_tokens=tokens)))
    while engine.busy:
        for event in engine.step():
            assert isinstance(event, Emitted), event
            events.append(event)
            arrivals.append(time.perf_counter() - began)
    return Run(events, arrivals)
