"""Runs the workload: block by block, every arm in turn, and in the opposite order for the next block."""

import gc
import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from recipec.runtime.messages import Event, Refused, Submit
from recipec.server.generation.answer import Answer
from recipec.tools.bench.arms import Arm, BenchEngine
from recipec.tools.bench.record import Observation, Pass, Record, Step
from recipec.tools.bench.requests import Prepared, Preparer
from recipec.tools.bench.workload import Conversation

_log = logging.getLogger(__name__)
Thread = Sequence[Prepared]  # a conversation's requests, each of which is sent when the one before has ended


class Runner:
    """All arms share one engine, unless the record is interleaved."""

    def __init__(self, engines: Mapping[Arm, BenchEngine], preparer: Preparer, record: Record) -> None:
        self._engines, self._preparer, self._record = engines, preparer, record
        self._numbers = itertools.count()
        self._backwards = itertools.cycle((False, True))

    def freeze(self, conversations: Sequence[Conversation]) -> list[Thread]:
        """An answer that a later turn needs is generated here, once, so that every arm has the same prompts."""
        record = self._record
        messages = [list(conversation.messages) for conversation in conversations]
        threads: list[list[Prepared]] = [[] for _ in conversations]
        for turn in range(max(len(conversation.cuts) for conversation in conversations)):
            awaited: dict[int, int] = {}  # by request, the conversation that needs its answer
            for index, conversation in enumerate(conversations):
                for cut in conversation.cuts[turn : turn + 1]:
                    prepared = self._preparer.prepare(len(record.requests), conversation, messages[index][:cut])
                    record.requests.append(prepared.request)
                    threads[index].append(prepared)
                    if cut < conversation.cuts[-1] and messages[index][cut] is None:
                        awaited[prepared.index] = index
            for seen in self._untimed(record.arms[0], [threads[index][-1:] for index in awaited.values()]):
                if seen.finish_reason:
                    answer = {"role": "assistant", "content": seen.text or ""}
                    messages[awaited[seen.request]][record.requests[seen.request].turn] = answer
        return list(threads)

    def warm_up(self, threads: Sequence[Thread]) -> None:
        """Or whichever arm came first would pay for the first real prompt, in each mode's graphs."""
        first = next(prepared for thread in threads for prepared in thread if prepared.ready)
        for arm in {(self._engines[arm], bool(arm.width)): arm for arm in self._record.arms}.values():
            self._untimed(arm, [[first]])

    def compare(self, threads: Sequence[Thread], sampling: str, concurrency: int, repeat: int) -> None:
        arms = [arm for arm in self._record.arms if self._engines[arm].has_rounds(arm, concurrency)]
        blocks = _blocks(threads, concurrency)
        for engine in self._engines.values():
            engine.forget()
        for number, block in enumerate(blocks):
            _log.info("%s, concurrency %d: block %d of %d", sampling, concurrency, number + 1, len(blocks))
            order = arms[::-1] if next(self._backwards) else arms
            runs = {arm: Pass(sampling, concurrency, repeat, number, arm.name) for arm in order}
            for together in [order] if self._record.interleaved else [[arm] for arm in order]:
                self._record.passes += [runs[arm] for arm in together]
                self._run({arm: runs[arm] for arm in together}, block)
            for run in runs.values():
                run.is_paired = True

    def _untimed(self, arm: Arm, threads: Sequence[Thread]) -> list[Observation]:
        run = Pass(next(iter(self._record.samplings)), self._engines[arm].started.concurrency, 0, 0, arm.name)
        self._run({arm: run}, threads)
        return run.observations

    def _run(self, runs: Mapping[Arm, Pass], threads: Sequence[Thread]) -> None:
        """Whichever arm has written least goes next, so that all reach each part of the text at the same time."""
        with ExitStack() as stack:
            gc.freeze()  # as a server does: a collection of all that is recorded would take a tenth of a short pass
            stack.callback(gc.unfreeze)
            loops = [stack.enter_context(self._loop(arm, run, threads)) for arm, run in runs.items()]
            while running := [loop for loop in loops if not loop.has_ended]:
                min(running, key=lambda loop: loop.tokens).advance(to_the_end=len(running) == 1)

    @contextmanager
    def _loop(self, arm: Arm, run: Pass, threads: Sequence[Thread]) -> Iterator["_Loop"]:
        answers = {
            prepared.index: self._preparer.answer(prepared, self._sampling(run, prepared))
            for thread in threads
            for prepared in thread
            if prepared.ready
        }
        self._engines[arm].use(arm)
        with closing(_Loop(self._engines[arm], run, threads, answers, self._numbers)) as loop:
            yield loop
        for seen in run.observations:
            seen.text = self._preparer.decode(seen.token_ids)

    def _sampling(self, run: Pass, prepared: Prepared) -> Mapping[str, int | float | None]:
        """A seed gives one text in every arm, and so the same work."""
        seed = prepared.index + run.repeat * len(self._record.requests) if self._record.seeded else None
        return {**self._record.samplings[run.sampling], "seed": seed}


def _blocks(threads: Sequence[Thread], concurrency: int) -> list[list[Thread]]:
    """Whole categories, which may share prefixes, joined until they fill every lane twice."""
    by_category: dict[str, list[Thread]] = defaultdict(list)
    for thread in threads:
        by_category[thread[0].request.category].append(thread)
    blocks: list[list[Thread]] = [[]]
    for own in by_category.values():
        if len(blocks[-1]) >= 2 * concurrency:
            blocks.append([])
        blocks[-1] += own
    if len(blocks) > 1 and len(blocks[-1]) < 2 * concurrency:
        blocks[-2:] = [blocks[-2] + blocks[-1]]
    return blocks


@dataclass
class _Sent:
    observation: Observation
    answer: Answer
    submit: Submit
    rest: deque[Prepared]


class _Loop:
    """One arm's run through one block: a closed loop, in which a conversation begins as another ends.

    Its clock runs only inside `advance`, so loops on different engines can take turns.
    """

    def __init__(
        self,
        engine: BenchEngine,
        run: Pass,
        threads: Sequence[Thread],
        answers: Mapping[int, Answer],
        numbers: Iterator[int],
    ) -> None:
        self._engine, self._run, self._answers, self._numbers = engine, run, answers, numbers
        self._waiting, self._sent = deque(threads), dict[int, _Sent]()
        self._zero = 0.0  # the host's clock when this one read 0, had it never stood still
        self.tokens = 0  # emitted so far

    @property
    def has_ended(self) -> bool:
        return not (self._waiting or self._sent)

    def advance(self, to_the_end: bool) -> None:
        """By one program, or by all."""
        engine, run = self._engine, self._run
        self._zero = time.perf_counter() - run.seconds
        try:
            while self._waiting and len(self._sent) < run.concurrency:
                self._send_next(deque())
            while self._sent:
                self._step()
                if not to_the_end:
                    break
        finally:
            run.seconds = self._now()
            run.launches += [launch._replace(at=launch.at - self._zero) for launch in engine.launches]
            engine.launches.clear()

    def close(self) -> None:
        for sent in self._sent.values():
            sent.observation.error = "the benchmark was cut short"

    def _now(self) -> float:
        return time.perf_counter() - self._zero

    def _step(self) -> None:
        events, now = self._engine.step(), self._now()
        for event in events:
            if (sent := self._sent.get(event.request)) and self._is_last(sent, event, now):
                self._engine.send(self._sent.pop(event.request).answer.cancellation(event.request))
                self._send_next(sent.rest)

    def _send_next(self, rest: deque[Prepared]) -> None:
        while rest or self._waiting:
            rest = rest or deque(self._waiting.popleft())
            prepared = rest.popleft()
            seen = Observation(prepared.index, self._now(), error=prepared.request.error)
            self._run.observations.append(seen)
            if answer := self._answers.get(prepared.index):
                submit = answer.submission(next(self._numbers), prepared.grammar)
                self._sent[submit.request] = _Sent(seen, answer, submit, rest)
                return self._engine.send(submit)

    def _is_last(self, sent: _Sent, event: Event, now: float) -> bool:
        """Records the event."""
        seen = sent.observation
        if isinstance(event, Refused):
            seen.error = event.message
            return True
        if sent.submit.provisional:  # only a stop string is worth detokenizing between launches
            chunk = sent.answer.add(event)
            event = replace(event, tokens=chunk.token_ids, accepted=chunk.accepted, finish_reason=chunk.finish_reason)
        seen.steps.append(Step(now - seen.sent_at, event.width, len(event.tokens), event.accepted, event.draft_sources))
        seen.token_ids += event.tokens
        seen.cached_tokens += event.cached_tokens
        seen.finish_reason = event.finish_reason
        self.tokens += len(event.tokens)
        return event.finish_reason is not None
