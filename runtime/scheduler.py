"""Decides what runs next. It owns the slots and the pages, and touches no device."""

from collections import deque
from dataclasses import dataclass

from recipec.runtime.catalog import Catalog
from recipec.runtime.controller import Controller
from recipec.runtime.slots import Job
from recipec.schema.buffers import pages_for
from recipec.schema.manifest import Entry

_GENERATIONS = 2**31  # an int32 wraps here


@dataclass(frozen=True)
class Work:
    entry: Entry
    jobs: tuple[Job, ...]  # one to a lane


class Scheduler:
    """First come, first served. A request reserves the pages for its whole budget, so it never waits once admitted.

    The device runs everything in order. So a slot and its pages can be given out again while a round that names
    their last owner is still in flight: the new owner's writes come after that round.
    """

    def __init__(self, catalog: Catalog, controller: Controller, slots: int, pages: int) -> None:
        self._catalog, self._controller = catalog, controller
        self._free_slots = list(reversed(range(slots)))
        self._free_pages = list(reversed(range(pages)))
        self._admitted = 0
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._prefill_has_turn = True
        self.jobs: dict[int, Job] = {}  # waiting or running, by request

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        self._waiting.append(job)

    def remove(self, job: Job) -> None:
        del self.jobs[job.id]
        if job.slot < 0:
            self._waiting.remove(job)
            return
        self._running.remove(job)
        self._free_slots.append(job.slot)
        self._free_pages += reversed(job.pages)
        self._controller.forget(job.id)

    def next_work(self) -> Work | None:
        """Prefill chunks and rounds take turns, so that a long prompt slows running streams but does not stop them."""
        if admitted := self._admit():
            return Work(Entry("init"), (admitted,))
        prefilling = next((job for job in self._running if job.prefilled < len(job.prompt)), None)
        decoding = tuple(job for job in self._running if 0 < job.promised < job.max_tokens)
        if prefilling and (self._prefill_has_turn or not decoding):
            self._prefill_has_turn = False
            return self._prefill(prefilling)
        self._prefill_has_turn = True
        return self._round(decoding) if decoding else None

    def _admit(self) -> Job | None:
        if not self._waiting or not self._free_slots:
            return None
        job = self._waiting[0]
        pages = pages_for(len(job.prompt) + job.max_tokens - 1)  # the last token is never consumed
        if pages > len(self._free_pages):
            return None
        self._admitted += 1
        job.slot, job.generation = self._free_slots.pop(), self._admitted % _GENERATIONS
        job.pages = tuple(self._free_pages.pop() for _ in range(pages))
        self._running.append(self._waiting.popleft())
        return job

    def _prefill(self, job: Job) -> Work:
        entry = self._catalog.prefill_for(len(job.prompt) - job.prefilled)
        job.prefilled = min(job.prefilled + entry.width, len(job.prompt))
        job.promised = int(job.prefilled == len(job.prompt))
        return Work(entry, (job,))

    def _round(self, jobs: tuple[Job, ...]) -> Work:
        batch = self._catalog.batch_for(len(jobs))
        for job in jobs:
            job.promised += 1
        return Work(self._catalog.rounds[batch][self._controller.choose(batch, [job.id for job in jobs])], jobs)
