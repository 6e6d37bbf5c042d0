"""Decides what runs next, and who gets the slots and the pages."""

import time
from collections import deque
from dataclasses import dataclass, field

from recipec.runtime.cache.pages import PagePool
from recipec.runtime.cache.prefix_cache import Hit, PrefixCache
from recipec.runtime.engine.catalog import Catalog
from recipec.runtime.engine.job import Job
from recipec.runtime.engine.slots import Slots
from recipec.runtime.messages import Picture
from recipec.runtime.speculation.controller import Controller
from recipec.runtime.speculation.shapes import width_of
from recipec.runtime.speculation.upkeep import Upkeep
from recipec.schema.buffers import PAGE_TOKENS, pages_for
from recipec.schema.manifest import Entry
from recipec.schema.records import Order

_TURN_TOKENS = 512  # of a prompt, at most, between two rounds of the requests that wait for it
_GENERATIONS = 2**31  # an int32 wraps here


@dataclass(slots=True)
class Task:
    """One lane's part of a program."""

    job: Job
    slot: int  # as planned: the job may be cancelled before the launch, and what is planned still runs
    lane: int = 0
    inputs: int = 0  # at most
    in_prompt: bool = False
    spare: int = 0


@dataclass(frozen=True)
class Work:
    entry: Entry
    tasks: tuple[Task, ...]
    blocks: dict[Order, int] = field(default_factory=dict)  # what a snapshot or a restore copies, or an image's shape
    picture: Picture | None = None

    @property
    def is_brief(self) -> bool:
        """It only sets or copies state, and reports nothing."""
        return self.entry.kind in ("init", "snapshot", "restore")


@dataclass(frozen=True)
class _Start:
    hit: Hit
    drafterless: bool = False
    hit_is_drafterless: bool = False
    recomputed: int = 0  # tokens past the hit that are cached, but without the drafter's state


class Scheduler:
    """First come, first served. Pages are taken as the text grows; when they run out, the newest request gives way.

    The device runs everything in order. So a slot or a page can be given out again while a program that names its
    last owner is in flight, and a prompt's pages can be shared as soon as their prefill is on its way.
    """

    def __init__(
        self,
        catalog: Catalog,
        controller: Controller,
        slots: Slots,
        concurrency: int,
        pool: PagePool,
        cache: PrefixCache,
    ) -> None:
        self._catalog, self.controller, self._slots, self._pool, self._cache = catalog, controller, slots, pool, cache
        self.upkeep: Upkeep | None = None  # None: every request keeps the drafter
        self._free_slots = list(reversed(range(concurrency)))
        self._generation = 0
        self._round_is_owed = False  # a prompt has just had a program in which the running requests had no part
        self._short_of_pages: Job | None = None  # it cannot start until another job starts or stops
        self.waiting: deque[Job] = deque()  # the preempted come first
        self.running: list[Job] = []  # from the oldest
        self.preemptions = 0

    def plan(self, idle: bool) -> list[Work]:
        """The next programs, all of which must be launched before this is called again. `idle`: none is in flight."""
        decoding = [job for job in self.running if 0 < job.promised < job.max_tokens]
        prefilling = next((job for job in self.running if job.prefilled < job.prompt), None)
        owed = self._round_is_owed and bool(decoding)
        if not prefilling and not owed and (admitted := self._admit()) is not None:
            return admitted or self.plan(idle)
        if prefilling and (prefilling.sampling.prompt_logprobs is not None or not self._catalog.mixes):
            if not owed:  # with no mixed graph, chunks and rounds take turns
                self._round_is_owed = True
                return self._prefill(prefilling, beside=[], holds_up=bool(decoding))
            prefilling = None
        if not decoding:
            return self._prefill(prefilling, beside=[]) if prefilling else []
        if not idle and any(job.constraint for job in decoding):
            return []  # its masks depend on what is in flight
        batch = self._catalog.batch_for(len(decoding))
        drafting = [] if prefilling else self._drafting(decoding)
        shape = self.controller.choose(batch, drafting) if drafting and self.has_choice(batch) else 1
        width = width_of(shape)
        if not all(self.reserve(job, 1 if job.drafterless else width) for job in decoding):
            return self._preempt() if idle else []
        self._round_is_owed = False
        tasks = [self._task(job, lane, 1 if job.drafterless else width) for lane, job in enumerate(decoding)]
        if prefilling:
            return self._prefill(prefilling, tasks)
        if self._catalog.ordinary and not drafting:
            for job in decoding:
                self._drop_drafter(job)
        return [self._work(self._graphs_for(decoding).rounds[batch][shape], tasks)]

    def has_choice(self, batch: int) -> bool:
        """The largest batches often have width 1 alone, and there the controller would cost the host the most."""
        return self._catalog.rounds[batch].keys() != {1}

    def stop(self, job: Job) -> None:
        """Takes the job out of the queue or its slot. It keeps its pages."""
        if job.slot >= 0:
            self.running.remove(job)
            self._free_slots.append(job.slot)
            job.slot, self._short_of_pages = -1, None
        elif job in self.waiting:
            self.waiting.remove(job)

    def release(self, job: Job, publish: int) -> None:
        """Gives up the job's pages and its spare. The cache may keep what holds only its first `publish` tokens.

        A broken job takes with it all that the cache has of its prompt, since the fault may lie in any of that.
        """
        if job.broken_at is not None:
            for drafterless in (False, True):
                self._cache.forget(job.keys_if(drafterless))
        self._cache.release(job, min(publish, job.settled) if job.pages and job.broken_at is None else 0)
        self._release_pages(job)

    def _drafting(self, decoding: list[Job]) -> list[int]:
        """The requests that may draft in the next round. One with a prediction keeps the drafter for all."""
        requests = [job.id for job in decoding if not job.drafterless]
        if not (self.upkeep and requests) or self.upkeep.continues(requests, len(decoding)):
            return requests
        return requests if any(job.prediction for job in decoding) else []

    def _drop_drafter(self, job: Job) -> None:
        job.drafterless = True
        if self.upkeep:
            self.upkeep.close(job.id)

    def _graphs_for(self, jobs: list[Job]) -> Catalog:
        ordinary = self._catalog.ordinary
        return ordinary if ordinary and all(job.drafterless for job in jobs) else self._catalog

    def _work(self, entry: Entry, tasks: list[Task]) -> Work:
        for task in tasks if entry.speculation else ():
            if task.job.drafterless:
                self._slots.skip_drafter(task.job)
        return Work(entry, tuple(tasks))

    def _find(self, job: Job) -> _Start:
        """Where a job would start. With the drafter, it cannot use what drafterless jobs have published."""
        looks = job.takes_hits and job.sampling.prompt_logprobs is None
        hit = self._cache.find(job.keys_if(False)) if looks else Hit([])
        if not self.upkeep:
            return _Start(hit)
        other = self._cache.find(job.keys_if(True)) if looks else hit
        further = max(0, other.tokens - hit.tokens)
        if job.prediction or self.upkeep.admits(further):
            return _Start(hit, recomputed=further)
        return _Start(other if further else hit, drafterless=True, hit_is_drafterless=bool(further))

    def _begin(self, job: Job, start: _Start) -> None:
        job.cached, job.queued_seconds = start.hit.tokens, time.monotonic() - job.submitted
        job.consumed = job.prefilled = min(job.cached, job.prompt - 1)
        job.drafterless = start.hit_is_drafterless  # for the cache to refresh the entries that were hit
        self._cache.admit(job)
        job.drafterless = start.drafterless
        if self.upkeep and not job.drafterless and self.upkeep.open(job.id, start.recomputed):
            self.controller.reconsider()

    def _release_pages(self, job: Job) -> None:
        self._pool.release(reversed(job.pages))
        job.pages, self._short_of_pages = [], None

    def _admit(self) -> list[Work] | None:
        """The programs that start the first request in the queue, or None if it cannot start yet."""
        job = next((job for job in self.waiting if not job.constraint or job.constraint.done()), None)
        if not job or not self._free_slots or job is self._short_of_pages:
            return None
        start = _Start(Hit([])) if job.swapped else self._find(job)
        hit = start.hit
        fresh = len(job.swapped["pages"]) if job.swapped else pages_for(job.prompt) - len(hit.pages)
        revived = sum(not self._pool.is_used(page) for page in hit.pages)
        # Unless it is alone, every request must be able to grow by a page, or this one would be preempted at once.
        if not self._has_room(fresh + revived + (len(self.running) + 1 if self.running else 0)):
            self._short_of_pages = job
            return None
        self._short_of_pages = None
        if not job.swapped:
            self._begin(job, start)
        self._pool.use(hit.pages)
        job.pages = hit.pages + self._take(fresh)
        self._generation = (self._generation + 1) % _GENERATIONS
        job.slot, job.generation = self._free_slots.pop(), self._generation
        self.waiting.remove(job)
        self.running.append(job)
        if job.swapped:
            self._slots.swap_in(job)
            return []
        self._slots.open(job)
        works = [Work(self._catalog.graph("init"), (Task(job, job.slot),))]
        if hit.snapshot:  # taking pages may have evicted it, but nothing can overwrite it before it is restored
            blocks = {
                Order.SOURCE: hit.snapshot.block,
                Order.TARGET: job.slot,
                Order.SOURCE_PAGE: hit.snapshot.page,
                Order.TARGET_PAGE: job.pages[pages_for(job.cached) - 1],
            }
            works.append(Work(self._catalog.graph("restore"), (), blocks))
        if job.cached == job.prompt:
            self._round_is_owed = True
            works.append(Work(self._graphs_for([job]).graph("resume"), (self._task(job, 0, 1),)))
        return works

    def _prefill(self, job: Job, beside: list[Task], holds_up: bool = False) -> list[Work]:
        """The next chunk of a stretch, which runs from the hit or a cut to the next cut or the prompt's end."""
        scored = job.sampling.prompt_logprobs is not None
        left = next((cut for cut in job.cuts if cut > job.prefilled), job.prompt) - job.prefilled
        graphs = self._graphs_for([job, *(task.job for task in beside)])
        wanted = min(left, _TURN_TOKENS) if holds_up else left
        entry = graphs.graph("mixed" if beside else "scored_prefill" if scored else "prefill", wanted)
        inputs = min(wanted, entry.width)
        works = self._encode(job, job.prefilled + inputs)
        works.append(self._work(entry, [*beside, self._task(job, entry.lanes - 1, inputs)]))
        if inputs == left and (block := self._cache.publish_prefill(job)) is not None:
            works.append(Work(self._catalog.graph("snapshot"), (), {Order.SOURCE: job.slot, Order.TARGET: block}))
        return works

    def _encode(self, job: Job, end: int) -> list[Work]:
        """The images that a chunk is the first to reach. One that the prefix cache has covered is never encoded."""
        due = [
            picture for picture in job.pictures if job.encoded <= picture.start < end and picture.end > job.prefilled
        ]
        job.encoded = end
        return [Work(self._catalog.graph("vision", picture.tokens), (), _shape_of(picture), picture) for picture in due]

    def _task(self, job: Job, lane: int, inputs: int) -> Task:
        in_prompt = job.prefilled < job.prompt
        job.prefilled += inputs if in_prompt else 0
        job.inputs_in_flight += inputs
        job.promised += job.prefilled == job.prompt
        if not in_prompt and job.spare is None:
            job.spare = self._cache.lend_spare(job)
        return Task(job, job.slot, lane, inputs, in_prompt, job.spare or 0)

    def reserve(self, job: Job, width: int) -> bool:
        """Gives the job the pages that a round could write, even if every round in flight accepts all its drafts."""
        had = len(job.pages)
        if job.consumed + job.inputs_in_flight + width <= had * PAGE_TOKENS:  # as in most rounds
            return True
        missing = pages_for(min(job.furthest + width, job.last_position)) - had
        if missing > 0 and self._has_room(missing):
            job.pages += self._take(missing)
            self._slots.map_pages(job, had)
            return True
        return missing <= 0

    def _preempt(self) -> list[Work]:
        """A request that is alone always fits, once the finished have given up their pages."""
        if len(self.running) < 2:
            return []
        job = self.running[-1]
        self._slots.swap_out(job)
        self.stop(job)
        self._release_pages(job)  # it keeps its spare, which still matches the pages that will come back
        job.encoded = 0  # another prompt may overwrite the embeddings meanwhile
        self.waiting.appendleft(job)
        self.preemptions += 1
        return self.plan(idle=True)

    def _has_room(self, pages: int) -> bool:
        return self._pool.size - self._pool.in_use >= pages

    def _take(self, pages: int) -> list[int]:
        self._cache.make_room(pages)
        return self._pool.take(pages)


def _shape_of(picture: Picture) -> dict[Order, int]:
    return {Order.IMAGE_START: picture.start, Order.IMAGE_HEIGHT: picture.height, Order.IMAGE_WIDTH: picture.width}
