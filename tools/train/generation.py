"""Has the engine answer prompts, and keeps the taps of every row as it goes, so that no text is run twice."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recipec.runtime.engine.admission import check_request
from recipec.runtime.engine.core import Engine
from recipec.runtime.engine.job import Job
from recipec.runtime.engine.scheduler import Work
from recipec.runtime.messages import Refused, Sampling, Submit
from recipec.schema.manifest import Entry
from recipec.tools.train.prompts import ANSWER_TOKENS, Ask
from recipec.tools.train.store import Answer
from recipec.tools.train.taps import Copy, copier_for

_NOWHERE = 0  # the place of the rows that are not kept


@dataclass(slots=True)
class Open:
    """A request and what has been seen of it."""

    ask: Ask
    job: Job
    first: int  # the first position that is kept
    place: int  # of that position's row
    seen: int = 0  # positions


class Finished(NamedTuple):
    ask: Ask
    answer: Answer
    rows: Tensor  # [position, column]

    @property
    def output(self) -> list[int]:
        return self.answer.tokens[self.answer.prompt :]


def request_rows(reach: int, context: int) -> int:
    """The most that are kept of one request."""
    return min(reach + ANSWER_TOKENS, context)


class Answerer:
    """Drives an engine that has no prefix cache, and whose bundle shows its taps. `reach` bounds a kept prompt.

    The rows of open requests gather on the device `keeper`.
    """

    def __init__(self, engine: Engine, reach: int, columns: int, keeper: torch.device) -> None:
        self.open: dict[int, Open] = {}
        self.written = 0  # tokens, those of questions included
        self._engine, self._reach, self._numbers = engine, reach, itertools.count()
        each = request_rows(reach, engine.started.context)
        self._rows = torch.empty(1 + engine.started.concurrency * each, columns, dtype=torch.bfloat16, device=keeper)
        self._places = list(range(1, len(self._rows), each))  # that are free
        self._copy = copier_for(engine)
        self._launched: deque[tuple[list[Open | None], Copy]] = deque()  # each program's lanes and rows
        self._abandoned: dict[int, Open] = {}
        self._completed = 0  # of the programs in `_launched`
        engine.on_launch, engine.on_complete = self._note_launch, self._note_completion

    @property
    def has_room(self) -> bool:
        return bool(self._places)

    def send(self, ask: Ask, first: int | None = None) -> None:
        check_request(ask.prompt, ask.sampling, self._engine.started)
        self._engine.send(Submit(number := next(self._numbers), ask.prompt, ask.sampling))
        first = max(0, len(ask.prompt) - self._reach) if first is None else first
        self.open[number] = Open(ask, self._engine.jobs[number], first, self._places.pop())

    def step(self) -> list[Finished]:
        """Completes one program, and returns the requests that it finished."""
        ended = []
        events = self._engine.step()
        for event in events:
            if isinstance(event, Refused):
                raise event.error()
            if event.finish_reason and event.request in self.open:
                ended.append(self.open[event.request])
            elif event.finish_reason:
                self._places.append(self._abandoned.pop(event.request).place)
        self.written += len(events)
        if self._completed:
            self._completed -= 1
            self._keep(*self._launched.popleft())
        self._places += [own.place for own in ended]
        return [self._close(own) for own in ended]

    def cut_short(self, own: Open) -> Finished:
        """The request runs on unheard. Were it cancelled, its rows in flight could not be counted."""
        self._abandoned[own.job.id] = own
        return self._close(own)

    def recompute(self, answers: Sequence[Answer]) -> Iterator[Tensor]:
        """The rows of each, in order, from a prefill."""
        due = deque(answers)
        while due or self.open:
            while due and self.has_room:
                answer = due.popleft()
                ask = Ask((*answer.earlier, *answer.tokens[:-1]), Sampling(max_tokens=1), "training")
                self.send(ask, first=len(answer.earlier))
            yield from (own.rows for own in self.step())

    def _note_launch(self, work: Work) -> None:
        if not work.is_brief:
            lanes = [self.open.get(task.job.id) or self._abandoned.get(task.job.id) for task in work.tasks]
            self._launched.append((lanes, self._copy(work.entry, sum(task.inputs for task in work.tasks))))

    def _note_completion(self, entry: Entry, _: float) -> None:
        self._completed += not Work(entry, ()).is_brief

    def _keep(self, lanes: Sequence[Open | None], copy: Copy) -> None:
        """Rows are packed in the order of the lanes. A request that had ended on the device has none."""
        places: list[int] = []
        for own in filter(None, lanes):
            start, end = own.seen - own.first, own.job.consumed - own.first
            own.seen = own.job.consumed
            if start >= 0 and end - start == 1:
                places.append(own.place + start)
            else:
                places += (own.place + row if row >= 0 else _NOWHERE for row in range(start, end))
        with copy as rows:
            index = torch.from_numpy(np.array(places, np.int64)).to(self._rows.device, non_blocking=True)
            self._rows.index_copy_(0, index, rows[: len(places)].to(self._rows.device))

    def _close(self, own: Open) -> Finished:
        text, first = self.open.pop(own.job.id).job.text, own.first
        answer = Answer(text[first:], own.job.prompt - first, not own.ask.sampling.temperature, text[:first])
        return Finished(own.ask, answer, self._rows[own.place : own.place + max(0, own.seen - first)].clone())
