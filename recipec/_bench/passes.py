"""Runs the workload: block by block, every arm in turn, and in the opposite order for the next block."""

import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from recipec._bench.arms import Arm
from recipec._bench.engine import BenchEngine
from recipec._bench.record import Observation, Pass, Record, Step
from recipec._bench.requests import Prepared, Preparer
from recipec._bench.workload import Conversation
from recipec.runtime.messages import Event, Refused, Submit
from recipec.server.answer import Answer

_log = logging.getLogger(__name__)

Thread = Sequence[Prepared]  # a conversation's requests, each of which is sent when the one before has ended


@dataclass
class _Sent:
    observation: Observation
    answer: Answer
    submit: Submit
    rest: deque[Prepared]


class Runner:
    def __init__(self, engine: BenchEngine, preparer: Preparer, record: Record) -> None:
        self._engine, self._preparer, self._record = engine, preparer, record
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
        first = next(prepared for thread in threads for prepared in thread if prepared.prompt)
        for arm in {bool(arm.width): arm for arm in self._record.arms}.values():
            self._untimed(arm, [[first]])

    def compare(self, threads: Sequence[Thread], sampling: str, concurrency: int, repeat: int) -> None:
        arms = [arm for arm in self._record.arms if self._engine.has_rounds(arm, concurrency)]
        blocks = _blocks(threads, concurrency)
        self._engine.forget()
        for number, block in enumerate(blocks):
            _log.info("%s, concurrency %d: block %d of %d", sampling, concurrency, number + 1, len(blocks))
            runs = []
            for arm in reversed(arms) if next(self._backwards) else arms:
                runs.append(Pass(sampling, concurrency, repeat, number, arm.name))
                self._record.passes.append(runs[-1])
                self._run(runs[-1], arm, block)
            for run in runs:
                run.is_paired = True

    def _untimed(self, arm: Arm, threads: Sequence[Thread]) -> list[Observation]:
        run = Pass(next(iter(self._record.samplings)), self._engine.started.concurrency, 0, 0, arm.name)
        self._run(run, arm, threads)
        return run.observations

    def _run(self, run: Pass, arm: Arm, threads: Sequence[Thread]) -> None:
        """A closed loop: as one conversation ends, the next begins."""
        engine, waiting, sent = self._engine, deque(threads), dict[int, _Sent]()
        answers = {
            prepared.index: self._preparer.answer(prepared, self._sampling(run, prepared))
            for thread in threads
            for prepared in thread
            if prepared.prompt
        }
        engine.use(arm)
        began = time.perf_counter()

        def send_next(rest: deque[Prepared]) -> None:
            while rest or waiting:
                rest = rest or deque(waiting.popleft())
                prepared = rest.popleft()
                seen = Observation(prepared.index, time.perf_counter() - began, error=prepared.request.error)
                run.observations.append(seen)
                if answer := answers.get(prepared.index):
                    submit = answer.submission(next(self._numbers), prepared.grammar)
                    sent[submit.request] = _Sent(seen, answer, submit, rest)
                    return engine.send(submit)

        try:
            for _ in range(run.concurrency):
                send_next(deque())
            while sent:
                events, now = engine.step(), time.perf_counter() - began
                for event in events:
                    if (own := sent.get(event.request)) and _has_ended(own, event, now):
                        engine.send(sent.pop(event.request).answer.cancellation(event.request))
                        send_next(own.rest)
        finally:
            run.seconds = time.perf_counter() - began
            run.launches = [launch._replace(at=launch.at - began) for launch in engine.launches]
            for own in sent.values():
                own.observation.error = "the benchmark was cut short"
        for seen in run.observations:
            seen.text = self._preparer.decode(seen.token_ids)

    def _sampling(self, run: Pass, prepared: Prepared) -> Mapping[str, int | float | None]:
        """A seed gives one text in every arm, and so the same work."""
        seed = prepared.index + run.repeat * len(self._record.requests) if self._record.seeded else None
        return {**self._record.samplings[run.sampling], "seed": seed}


def _has_ended(sent: _Sent, event: Event, now: float) -> bool:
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
    return event.finish_reason is not None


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
