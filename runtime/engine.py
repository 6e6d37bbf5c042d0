"""The engine: commands in, events out, and programs replayed between the two."""

import secrets
import time
from collections import deque

from recipec.runtime.admission import check_request
from recipec.runtime.bundle import Bundle
from recipec.runtime.catalog import select_catalog
from recipec.runtime.controller import Adaptive, Controller, FixedWidth, Outcome
from recipec.runtime.devices import open_device
from recipec.runtime.memory import plan_memory
from recipec.runtime.messages import Cancel, Command, Emitted, Event, FinishReason, Options, Refused, Started, Submit
from recipec.runtime.scheduler import Scheduler, Work
from recipec.runtime.slots import Job, philox_key, slot_contents
from recipec.schema import records
from recipec.schema.buffers import FRAMES
from recipec.schema.errors import DeviceError, RequestError
from recipec.schema.manifest import Entry
from recipec.schema.records import Completion, Finish, Order

_FINISH_REASONS: dict[int, FinishReason | None] = {Finish.RUNNING: None, Finish.STOP: "stop", Finish.LENGTH: "length"}


class Engine:
    """Not thread-safe: one caller at a time sends commands and takes steps."""

    def __init__(self, bundle: Bundle, options: Options) -> None:
        self._manifest, self._options = bundle.manifest, options
        self._catalog = select_catalog(bundle.manifest, options)
        self._buffers = {buffer.name: buffer for buffer in bundle.manifest.buffers}
        self.device = open_device(bundle, options.device)
        try:
            self.started, pages = self._load(bundle)
        except BaseException:
            self.device.close()
            raise
        catalog = self._catalog
        self._controller: Controller = (
            FixedWidth(catalog.widths, catalog.fixed_width)
            if catalog.fixed_width
            else Adaptive(catalog.widths, lag=self.device.depth - 1)
        )
        self._scheduler = Scheduler(catalog, self._controller, self.started.concurrency, pages)
        self._orders = [self.device.frame(self._buffers[records.ORDERS], frame) for frame in range(FRAMES)]
        self._completions = [self.device.frame(self._buffers[records.COMPLETIONS], frame) for frame in range(FRAMES)]
        self._in_flight: deque[tuple[int, Work]] = deque()  # with its frame
        self._launched = 0
        self._submitted = 0
        self._seed = secrets.randbits(128) if options.seed is None else options.seed
        self._refusals: list[Event] = []
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.jobs or self._in_flight or self._refusals)

    def send(self, command: Command) -> None:
        if isinstance(command, Cancel):
            if job := self._scheduler.jobs.get(command.request):
                self._scheduler.remove(job)
            return
        try:
            self._scheduler.add(self._job(command))
        except RequestError as error:
            self._refusals.append(Refused(command.request, str(error), error.param, error.code))

    def step(self) -> list[Event]:
        """Launches what it can, then waits for the oldest program in flight."""
        if self._closed:
            raise DeviceError("the engine has been closed")
        while len(self._in_flight) < self.device.depth and (work := self._scheduler.next_work()):
            self._launch(work)
        events, self._refusals = self._refusals, []
        if self._in_flight:
            seconds = self.device.wait(self._in_flight[0][0])
            events += self._complete(*self._in_flight.popleft(), seconds)
        return events

    def close(self) -> None:
        self._closed = True
        self.device.close()

    def _load(self, bundle: Bundle) -> tuple[Started, int]:
        manifest, device, catalog = self._manifest, self.device, self._catalog
        plan = plan_memory(manifest, device.memory_budget(self._options.gpu_memory), device.name)
        device.allocate(manifest.arenas, plan.blocks, manifest.buffers)
        began = time.perf_counter()
        device.load_weights(bundle.stored_weights())
        if (fill := Entry("fill")) in manifest.catalog:
            device.load(bundle.program(fill))
            device.launch(fill.name, 0)
            device.wait(0)
        weight_seconds = time.perf_counter() - began
        for entry in catalog.entries:
            device.load(bundle.program(entry))
        started = Started(
            device=device.name,
            context=plan.context,
            vocabulary=manifest.serving.vocabulary,
            eos_token_ids=manifest.serving.eos_token_ids,
            concurrency=manifest.serving.concurrency,
            widths=tuple(sorted(set().union(*catalog.widths.values()))) if catalog.speculative else (),
            adaptive=catalog.fixed_width is None,
            weight_seconds=weight_seconds,
        )
        return started, plan.blocks["pages"]

    def _job(self, submit: Submit) -> Job:
        sampling = submit.sampling
        check_request(submit.prompt, sampling, self.started)
        if submit.request in self._scheduler.jobs:
            raise ValueError(f"request {submit.request} is still open")
        self._submitted += 1
        entropy = ("engine", self._seed, self._submitted) if sampling.seed is None else (sampling.seed, sampling.choice)
        room = self.started.context - len(submit.prompt)
        return Job(
            submit.request, submit.prompt, sampling, min(sampling.max_tokens or room, room), philox_key(*entropy)
        )

    def _launch(self, work: Work) -> None:
        frame = self._launched % FRAMES
        self._launched += 1
        if work.entry.kind == "init":
            job = work.jobs[0]
            for name, values in slot_contents(job, self.started).items():
                self.device.write(
                    "slots", job.slot * self._manifest.arenas["slots"] + self._buffers[name].offset, values
                )
        orders = self._orders[frame]
        orders[len(work.jobs) :, Order.SLOT] = -1
        orders[: len(work.jobs), : Order.INPUTS + 1] = [
            (job.slot, job.generation, work.entry.width) for job in work.jobs
        ]
        if self._options.poison:
            self.device.poison("scratch")
        self.device.launch(work.entry.name, frame)
        self._in_flight.append((frame, work))

    def _complete(self, frame: int, work: Work, seconds: float) -> list[Event]:
        if work.entry.kind == "init":
            return []
        is_round = work.entry.kind != "prefill"
        lanes = [
            (job, record)
            for job, record in zip(work.jobs, self._completions[frame][: len(work.jobs)].tolist(), strict=True)
            if self._scheduler.jobs.get(job.id) is job and record[Completion.EMITTED]
        ]
        outcomes = [
            Outcome(job.id, record[Completion.OFFERED], record[Completion.ACCEPTED], record[Completion.NEXT_MATCH])
            for job, record in lanes
        ]
        if is_round:
            self._controller.observe(work.entry.batch, work.entry.width, seconds, outcomes)
        elif outcomes:
            self._controller.admit(outcomes[0].request, outcomes[0].next_match)
        events: list[Event] = []
        for job, record in lanes:
            job.promised += record[Completion.EMITTED] - 1
            if record[Completion.FINISH]:
                self._scheduler.remove(job)
            events.append(
                Emitted(
                    request=job.id,
                    tokens=tuple(record[Completion.TOKENS :][: record[Completion.EMITTED]]),
                    width=work.entry.width if is_round else 0,
                    drafts=tuple(record[Completion.DRAFTS :][: record[Completion.OFFERED]]),
                    accepted=record[Completion.ACCEPTED],
                    seconds=seconds,
                    finish_reason=_FINISH_REASONS[record[Completion.FINISH]],
                )
            )
        return events
