"""The engine: commands in, events out, and programs replayed between the two."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from recipec.runtime.bundle import Bundle
from recipec.runtime.cache.page_cache import PageCache
from recipec.runtime.cache.pages import PagePool
from recipec.runtime.cache.prefix_cache import PrefixCache
from recipec.runtime.cache.snapshot_cache import SnapshotCache
from recipec.runtime.constraint import Constraint
from recipec.runtime.distributed.group import OnFailure
from recipec.runtime.engine.admission import check_constrained, check_prediction, check_request
from recipec.runtime.engine.catalog import Catalog, guess_upkeep, select_catalog
from recipec.runtime.engine.frame import Frame, drafts_of, tokens_of
from recipec.runtime.engine.job import Job, philox_key, salt_hash
from recipec.runtime.engine.keeper import Keeper
from recipec.runtime.engine.loader import load
from recipec.runtime.engine.pictures import check_pictures
from recipec.runtime.engine.scheduler import Scheduler, Task, Work
from recipec.runtime.engine.slots import Slots
from recipec.runtime.messages import (
    NOT_FINITE,
    Command,
    Emitted,
    Event,
    FinishReason,
    LogprobsTable,
    Options,
    Refused,
    Scored,
    Status,
    Submit,
)
from recipec.runtime.speculation.controller import Adaptive, Controller, Cost, Outcome, fixed_width
from recipec.runtime.speculation.history import History
from recipec.runtime.speculation.prediction import Prediction
from recipec.runtime.speculation.shapes import shape_of
from recipec.runtime.speculation.upkeep import Upkeep
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.errors import DeviceError, RequestError
from recipec.schema.manifest import Entry
from recipec.schema.records import Completion, Finish

_FINISH_REASONS: dict[int, FinishReason] = {Finish.STOP: "stop", Finish.LENGTH: "length"}
_STALL_SECONDS = 0.001  # slept when every request waits for its grammar, or for pages that a Cancel will free


class Policy(NamedTuple):
    """What an engine has learned about speculation. It shapes rounds and offers drafts, and never changes a text."""

    controller: Controller
    history: History | None
    upkeep: Upkeep | None = None


class Engine:
    """Not thread-safe: one caller at a time sends commands and takes steps."""

    def __init__(self, bundle: Bundle, options: Options, on_failure: OnFailure | None = None) -> None:
        """`on_failure` hears at once, on any thread, that a tensor-parallel rank has failed."""
        manifest, catalog = bundle.manifest, select_catalog(bundle.manifest, options)
        device, self.started, self.memory = load(bundle, catalog, options, on_failure)
        self.bundle, self.device = bundle, device
        self.on_launch: Callable[[Work], None] | None = None  # hears of each program before the next is launched
        self.on_complete: Callable[[Entry, float], None] | None = None  # hears of each program, and its seconds
        self.on_scored: Callable[[Scored], None] | None = None  # takes prompt logprobs, in place of the first event
        self._slots = Slots(device, manifest, self.started)
        self._frames = [Frame(device, manifest, index) for index in range(device.depth)]
        self._builder = ThreadPoolExecutor(1)  # of the constraint that was submitted last
        self._last_constraint: object = None
        self._drafter, self._poison = manifest.serving.drafter, options.poison
        self._seed = secrets.randbits(128) if options.seed is None else options.seed
        self._submitted = 0
        self._jobs: dict[int, Job] = {}
        self._planned: deque[Work] = deque()
        self._in_flight: deque[tuple[Frame, Work]] = deque()
        self._events: list[Event] = []
        self._costs: dict[str, tuple[int, float]] = {}
        self._closed = False
        self.restart(catalog, options)
        key = manifest.fingerprint, device.name, catalog.shapes, options.history_drafts
        self._keeper = Keeper.recalling(key, self._controller, self._upkeep) if options.remember else None

    @property
    def busy(self) -> bool:
        return bool(
            self._scheduler.running or self._scheduler.waiting or self._planned or self._in_flight or self._events
        )

    def send(self, command: Command) -> None:
        if isinstance(command, Submit):
            try:
                self._submit(command)
            except RequestError as error:
                self._events.append(_refusal(command.request, error))
        elif job := self._jobs.get(command.request):
            self._end(job, command.kept)

    def step(self) -> list[Event]:
        """Launches what it can, then waits for the oldest program in flight."""
        if self._closed:
            raise DeviceError("the engine has been closed")
        while len(self._in_flight) < self.device.depth:
            if not self._planned:
                self._planned += self._scheduler.plan(idle=not self._in_flight)
            if not self._planned:
                break
            self._launch(self._planned.popleft())
        if self._in_flight:
            if not self._planned and len(self._in_flight) > 1 and self._in_flight[-1][1].is_brief:
                self._planned += self._scheduler.plan(idle=False)  # while the device still has work
            frame, work, seconds = self._wait_for_oldest()
            if not work.is_brief and self._in_flight and self._in_flight[-1][1].is_brief:
                frame = frame.detached()
                self._launch_past_brief()
            self._complete(frame, work, seconds)
        elif self.busy and not self._events:
            time.sleep(_STALL_SECONDS)
        events, self._events = self._events, []
        if self._keeper and not self.busy and self._keeper.is_due:
            self._keeper.keep(self._controller, self._upkeep, self._costs)
        return events

    def status(self) -> Status:
        pool, scheduler = self._pool, self._scheduler
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages=pool.size,
            pages_in_use=pool.in_use,
            pages_cached=pool.size - pool.in_use - pool.free,
            preemptions=scheduler.preemptions,
            costs=dict(self._costs),
        )

    def close(self) -> None:
        self._closed = True
        if self._keeper:
            self._keeper.keep(self._controller, self._upkeep, self._costs)
        for job in self._jobs.values():
            if job.constraint:
                job.constraint.cancel()
        self._builder.shutdown(wait=False)
        self.device.close()

    # Serving needs only the above. What follows is for the tools that measure or check a bundle.

    @property
    def jobs(self) -> Mapping[int, Job]:
        """The open requests, by number."""
        return self._jobs

    @property
    def policy(self) -> Policy:
        return Policy(self._controller, self._history, self._upkeep)

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._controller, self._history, self._upkeep = policy
        self._scheduler.controller, self._scheduler.upkeep = policy.controller, policy.upkeep

    def settle(self) -> None:
        """Completes what is in flight or planned, plans nothing more, and drops the events."""
        while self._in_flight or self._planned:
            if not self._in_flight:
                self._launch(self._planned.popleft())
            self._complete(*self._wait_for_oldest())
        self._events.clear()

    def restart(self, catalog: Catalog, options: Options) -> None:
        """Drops every request, and all that was cached or learned. The caller loads any graph that is new."""
        self.settle()
        for job in self._jobs.values():
            self._finish(job)
        self._jobs.clear()
        self.catalog = catalog
        controller = (
            fixed_width(catalog.shapes, catalog.fixed_width)
            if catalog.fixed_width
            else Adaptive(catalog.shapes, lag=self.device.depth - 1)
        )
        concurrency, blocks = self.started.concurrency, self.memory.blocks
        self._pool = PagePool(blocks["pages"])
        kind = SnapshotCache if self.bundle.manifest.serving.recurrent else PageCache
        cache = kind(self._pool, range(concurrency, blocks["recurrent"])) if options.prefix_cache else PrefixCache()
        self._scheduler = Scheduler(catalog, controller, self._slots, concurrency, self._pool, cache)
        upkeep = Upkeep(guess_upkeep(self.bundle.manifest)) if catalog.ordinary else None
        self.policy = Policy(controller, History() if options.history_drafts else None, upkeep)

    def order_round(self, times: int = 1) -> tuple[Work, Frame] | None:
        """Readies a settled engine's next round on frame 0, for the caller to launch so many times.

        Returns None unless that round has every request, and their pages fit. The engine never learns what it did,
        so the requests must then be cancelled or dropped.
        """
        works = self._scheduler.plan(idle=True)
        if [len(work.tasks) for work in works] != [len(self._jobs)]:
            return None
        [work] = works
        if not all(self._scheduler.reserve(task.job, times * work.entry.width) for task in work.tasks):
            return None
        self._frames[0].order(work, self._history)
        return work, self._frames[0]

    def _submit(self, submit: Submit) -> None:
        if submit.request in self._jobs:
            raise ValueError(f"request {submit.request} is still open")
        sampling, prompt = submit.sampling, submit.prompt
        check_request(prompt, sampling, self.started)
        check_pictures(submit.pictures, len(prompt), self.bundle.manifest)
        check_prediction(submit.prediction, self.started)
        if submit.constraint:
            check_constrained(sampling, self.started)
        self._submitted += 1
        entropy = ("engine", self._seed, self._submitted) if sampling.seed is None else (sampling.seed, sampling.choice)
        room = self.started.context - len(prompt)
        job = self._jobs[submit.request] = Job(
            id=submit.request,
            text=list(prompt),
            prompt=len(prompt),
            sampling=sampling,
            max_tokens=min(sampling.max_tokens or room, room),
            key=philox_key(*entropy),
            salt=salt_hash(sampling.cache_salt),
            provisional=submit.provisional,
            constraint=self._build(submit.constraint) if submit.constraint else None,
            marks=submit.marks,
            pictures=submit.pictures,
            prediction=Prediction(submit.prediction) if submit.prediction else None,
        )
        self._scheduler.waiting.append(job)

    def _build(self, constraint: Callable[[], Constraint]) -> Future[Constraint]:
        """Equal ones share a thread, since after the first they are only copies. So none waits for another grammar."""
        if constraint != self._last_constraint:
            self._builder.shutdown(wait=False)
            self._builder, self._last_constraint = ThreadPoolExecutor(1), constraint
        return self._builder.submit(constraint)

    def _finish(self, job: Job) -> None:
        """No more tokens will come."""
        if not job.finished:
            job.finished = True
            self._scheduler.stop(job)
            self._controller.forget(job.id)
            if self._upkeep:
                self._upkeep.close(job.id)

    def _end(self, job: Job, output_kept: int = 0) -> None:
        self._finish(job)
        if job.constraint:
            job.constraint.cancel()
        kept = job.prompt + output_kept if job.provisional else len(job.text)
        self._scheduler.release(job, publish=kept)
        if self._history:
            if job.broken_at is not None:
                self._history.forget(job.id)
            elif job.provisional:
                self._history.under(job.salt).extend(job.id, job.text[job.prompt : kept])
            self._history.end(job.id)
        del self._jobs[job.id]

    def _fail(self, job: Job, error: Exception) -> None:
        """Whatever a constraint raises ends its own request and no other."""
        known = error if isinstance(error, RequestError) else RequestError(f"its grammar failed: {error!r}")
        self._events.append(_refusal(job.id, known))
        self._end(job)

    def _fail_broken(self, job: Job, position: int) -> None:
        """A job that breaks straight after a cache hit starts again without one: the fault may be another's."""
        if job.cached and len(job.text) == job.prompt:
            self._end(job)
            self._jobs[job.id] = again = job.anew()
            self._scheduler.waiting.appendleft(again)
            return
        place = f"prompt token {position + 1}" if position < job.prompt else f"output token {position + 1 - job.prompt}"
        message = (
            f"the model's logits after {place} are not finite: its weights are damaged, or its arithmetic overflows"
        )
        self._fail(job, RequestError(message, code=NOT_FINITE))

    def _launch(self, work: Work) -> None:
        frame = self._frames[1 - self._in_flight[-1][0].index if self._in_flight else 0]
        frame.order(work, self._history)
        if work.picture:
            self._slots.show(work.picture)
        if self._poison:
            self.device.poison("scratch")
        masked = [task for task in work.tasks if task.job.constraint and task.inputs and task.job.promised]
        if masked and work.entry.drafts:
            self.device.launch_in_phases(work.entry.name, lambda: self._write_masks(frame, work, masked))
        else:
            self._write_masks(frame, work, masked)
            self.device.launch(work.entry.name, frame.index)
        self._in_flight.append((frame, work))
        if self.on_launch:
            self.on_launch(work)

    def _write_masks(self, frame: Frame, work: Work, tasks: list[Task]) -> None:
        for task in tasks:
            drafts = drafts_of(frame.completion(task.lane)) if work.entry.drafts else ()
            masks = frame.masks(work, task.lane, 1 + len(drafts))
            try:
                if task.job.constraint and not task.job.finished:
                    task.job.constraint.result().fill_masks(drafts, masks)
                    if not all(mask.any() for mask in masks):
                        raise RequestError("its grammar allows none of the model's tokens")
            except Exception as error:
                self._fail(task.job, error)
            if task.job.finished:  # its lane still runs, and must have some token to sample
                for mask in masks:
                    mask.fill(-1)

    def _launch_past_brief(self) -> None:
        """A brief program takes a frame too, but would leave the device idle while the host reads the one before."""
        while self._in_flight[-1][1].is_brief:
            if not self._planned:
                self._planned += self._scheduler.plan(idle=False)
            if not self._planned:
                return
            if len(self._in_flight) == self.device.depth:
                self._wait_for_oldest()
            self._launch(self._planned.popleft())

    def _wait_for_oldest(self) -> tuple[Frame, Work, float]:
        seconds = self.device.wait(self._in_flight[0][0].index)
        frame, work = self._in_flight.popleft()
        if self.on_complete:
            self.on_complete(work.entry, seconds)
        launches, total = self._costs.get(work.entry.name, (0, 0.0))
        self._costs[work.entry.name] = launches + 1, total + seconds
        return frame, work, seconds

    def _complete(self, frame: Frame, work: Work, seconds: float) -> None:
        completions = frame.completions(work.entry.lanes)
        lanes = [(task, completions[task.lane]) for task in work.tasks if task.inputs and not task.job.finished]
        emissions = [(task, done, self._advance(frame, task, done, seconds)) for task, done in lanes]
        outcomes, teaches = [], work.entry.kind == "speculative" and self._scheduler.has_choice(work.entry.batch)
        for task, done, event in emissions:
            if event and task.in_prompt:
                self._controller.admit(task.job.id, self._next_match(task.job, done))
            elif event and teaches and not task.job.drafterless:
                outcomes.append(
                    Outcome(task.job.id, len(event.drafts), event.accepted, self._next_match(task.job, done))
                )
        cost = (
            self._controller.observe(work.entry.batch, shape_of(work.entry), seconds, outcomes) if teaches else Cost()
        )
        if self._upkeep and lanes:
            accepted = {task.job.id: event.accepted if event else 0 for task, _, event in emissions}
            _account(self._upkeep, work, seconds, cost, accepted)
        for task, _, event in emissions:
            if event:
                self._emit(task.job, event)
            if task.job.broken_at is not None and not task.job.finished:
                self._fail_broken(task.job, task.job.broken_at)

    def _advance(self, frame: Frame, task: Task, done: list[int], seconds: float) -> Emitted | None:
        """Brings a job up to date with its completion."""
        job, sampling = task.job, task.job.sampling
        # In the order of `Completion`, since looking up each column's name would take a tenth of the host's time.
        slot, generation, consumed, settled, finish, offered, accepted, _, _, from_history, first_row, copied = done[
            :12
        ]
        tokens, drafts = tokens_of(done), drafts_of(done) if offered else ()
        assert (slot, generation) == (task.slot, job.generation), "a stale record"
        job.inputs_in_flight = 0 if finish else job.inputs_in_flight - task.inputs
        if task.spare and (boundary := consumed // PAGE_TOKENS * PAGE_TOKENS) > job.consumed:
            job.spare_length = boundary
        start, job.consumed, job.settled = job.consumed, consumed, settled
        if task.in_prompt and sampling.prompt_logprobs is not None:
            first_row = task.inputs - len(tokens)
            table = job.prompt_logprobs or LogprobsTable(1 + min(sampling.prompt_logprobs, self.started.vocabulary))
            if (broken := frame.score(first_row, table)) is not None:
                job.broken_at = start + broken
                return None
            if self.on_scored:
                self.on_scored(Scored(job.id, table))
            else:
                job.prompt_logprobs = table
        if finish and finish == Finish.BROKEN:  # what came before is emitted, as it would be without drafts
            job.broken_at, tokens = job.consumed - 1, tokens[:-1]
        if not tokens:
            return None
        job.text += tokens
        job.promised += len(tokens) - 1
        width = 0 if task.in_prompt else task.inputs
        event = Emitted(job.id, tokens, width, drafts, accepted, seconds, _FINISH_REASONS.get(finish))
        if drafts:
            continued = (frame.sources[task.lane],) * from_history if from_history else ()
            event.draft_sources = continued + (self._drafter,) * (offered - from_history - copied) + ("copy",) * copied
        if sampling.logprobs is not None:
            alternatives = min(sampling.logprobs, self.started.vocabulary)
            event.logprobs = tuple(frame.logprobs(first_row, len(tokens), alternatives))
        if task.in_prompt:
            event.prompt_logprobs = job.prompt_logprobs or ()
            event.cached_tokens, event.queued_seconds = job.cached, job.queued_seconds
        if job.prediction:
            event.predicted = tuple(map(job.prediction.follow, tokens))
        return event

    def _emit(self, job: Job, event: Emitted) -> None:
        self._events.append(event)
        if self._history and not job.provisional:
            self._history.under(job.salt).extend(job.id, event.tokens)
        if event.finish_reason and job.provisional:
            self._finish(job)  # it keeps its pages until its sender says how much of the output counts
        elif event.finish_reason:
            self._end(job)
        elif job.constraint:
            try:
                job.constraint.result().advance(event.tokens)
            except Exception as error:
                self._fail(job, error)

    def _next_match(self, job: Job, done: list[int]) -> int:
        """The longer of the match that the device has found, if it looks for one, and that of the host."""
        own, found = done[Completion.NEXT_MATCH], job.continuation(self._history)
        return max(own, found.match) if found else own


def _account(upkeep: Upkeep, work: Work, seconds: float, cost: Cost | None, accepted: dict[int, int]) -> None:
    if work.entry.kind == "decode":
        upkeep.observe_step(seconds, len(accepted))
    elif work.entry.kind == "speculative" and cost:
        upkeep.observe_round(seconds, cost, accepted)
    elif work.entry.kind in ("prefill", "scored_prefill", "mixed"):
        upkeep.observe_prefill(seconds, work.tasks[-1].inputs, [*accepted], bool(work.entry.speculation))


def _refusal(request: int, error: RequestError) -> Refused:
    return Refused(request, str(error), error.param, error.code)
