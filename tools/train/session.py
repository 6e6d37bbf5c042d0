"""A whole training, in order. Whatever stops it, the same call carries on from there.

The engine and the trainer take turns on the device, so each may fill it. The engine writes answers until their taps
fill the store or its share of the time is spent. The trainer then has its share, and if time is left they start anew.
If both leave much of a GPU free, the store is there.
"""

import gc
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from recipec.compiler.hashing import digest_of
from recipec.compiler.resolve.opening import OpenedModel
from recipec.compiler.weights.checkpoint import CONFIG_FILE
from recipec.runtime.devices.base import cuda_budget
from recipec.runtime.devices.host import available_memory
from recipec.runtime.engine.core import Engine
from recipec.runtime.messages import Options
from recipec.schema.errors import DeviceError, RecipecError
from recipec.server.text.prompts import Processor
from recipec.system.locks import locked
from recipec.system.memos import replacing
from recipec.tools.bench.workload import Workload
from recipec.tools.fitting import Setting, Settings
from recipec.tools.gpus import Gpu
from recipec.tools.reports.text import size
from recipec.tools.train.acceptance import Acceptance
from recipec.tools.train.design import Design, adapted_design, new_designs, open_existing, tensors_of
from recipec.tools.train.generation import Answerer, Finished, Open, request_rows
from recipec.tools.train.prompts import Prompts, usual_sampling
from recipec.tools.train.store import ITEM_BYTES, Store
from recipec.tools.train.target import CONTEXT, Ends, Target
from recipec.tools.train.trainer import Trainer, needed_bytes, wanted_runs

_log = logging.getLogger(__name__)

WORK_FOLDER = "unfinished"  # in the drafter's folder, until that is whole

_GENERATING_SHARE = 0.4  # of the time
_RESIDENT_SHARE = 0.25  # of a GPU's memory: the least that is worth a store
_SPARE_BYTES = 2 << 30  # beside it, for what libraries and allocators keep
_FILE_BYTES = 32 << 30  # of a store on the disk, at most
_DISK_SHARE = 0.5  # of what is free beside the checkpoints
_CHECKPOINT_BYTES = 26  # for each parameter: two copies with their moments, as one replaces the other, and the result
_LEAST_ANSWER = 16  # tokens that an answer gets, although the time is up
_MOST_EMPTY = 16  # requests in a row that leave nothing to learn from, for each that runs at once
_REPORTS, _REPORT_SECONDS = 10, 60.0  # of a phase, at least; between two, at most
_MEASURING_SHARE = 0.03  # of the training's time, at most
_SAVE_SECONDS = 300.0
_PLAIN_HEAD_BYTES = 64 << 20  # at most: some 20 microseconds of an H100


@dataclass(frozen=True)
class Plan:
    source: str
    output: Path
    gpu: Gpu
    minutes: float
    overrides: Sequence[str] = ()
    workload: Workload | None = None  # None: the target writes its own questions
    existing: str | None = None  # a drafter to start from
    chat_template: Path | None = None
    store_bytes: int = 1 << 62  # at most
    clock: Callable[[], float] = time.monotonic


@dataclass
class Progress:
    inputs: dict[str, str]  # a digest of each thing that must not change on resuming
    config: dict[str, Any]  # the drafter's
    asked: int = 0
    generating: float = 0.0  # seconds spent
    training: float = 0.0


def train(plan: Plan) -> Acceptance:
    """Leaves the drafter in `plan.output`, and returns its acceptance on the held-out answers."""
    _check_output(plan.output)
    device = _torch_device(plan.gpu)
    target = Target.open(plan.source, plan.overrides, plan.gpu)
    existing = open_existing(target, plan.existing) if plan.existing else None
    design = _fitting([adapted_design(target, existing)] if existing else new_designs(target), plan.gpu)
    try:
        with _alone_in(plan.output / WORK_FOLDER):
            acceptance = _Session(plan, target, design, existing, device).run()
            shutil.rmtree(plan.output / WORK_FOLDER)
            return acceptance
    except KeyboardInterrupt:
        _log.info("interrupted; the same command resumes")
        raise
    except OSError as error:
        raise RecipecError(f"{error.filename or plan.output} cannot be written: {error.strerror}") from None
    except torch.OutOfMemoryError:
        raise DeviceError("training ran out of GPU memory; run it again with a smaller --gpu-memory") from None


def recipe_settings(folder: Path) -> Settings:
    """Of a recipe that drafts with the drafter in `folder`.

    A head is read once in a round, so for a small one 4 bits would cost more acceptance than they save time.
    """
    config = json.loads((folder / CONFIG_FILE).read_text())
    head = config["draft_vocab_size"] * config["transformer_layer_config"]["hidden_size"] * ITEM_BYTES
    settings = Setting("drafter.kind", "dspark"), Setting("drafter.checkpoint", str(folder.resolve()))
    return (*settings, Setting("drafter.head", "none")) if head <= _PLAIN_HEAD_BYTES else settings


class _Session:
    def __init__(
        self, plan: Plan, target: Target, design: Design, existing: OpenedModel | None, device: torch.device
    ) -> None:
        self._plan, self._existing, self._device, self._work = plan, existing, device, plan.output / WORK_FOLDER
        self._file, self._checkpoint = self._work / "progress.json", self._work / "checkpoint.pt"
        earlier = Progress(**json.loads(self._file.read_text())) if self._file.exists() else None
        self._design = design = _fitting([Design(earlier.config, design.target)], plan.gpu) if earlier else design
        inputs = {
            "--prompts": digest_of(plan.workload and plan.workload.sha256),
            "--from": digest_of(existing and existing.spec.config),
            "target": digest_of(design.target),
        }
        self._check_same(earlier, inputs)

        request_bytes = request_rows(design.reach, CONTEXT) * design.columns * ITEM_BYTES
        self._bundle = target.compiled(self._work / "bundle", design.model.fit.taps, request_bytes)
        inputs["weights"] = digest_of([shard.key for shard in self._bundle.manifest.shards])
        self._check_same(earlier, inputs)
        self._progress = earlier or Progress(inputs, design.config)
        self._save_progress()
        # The taps of unfinished answers, by which a store may pass its limit.
        self._running = running = request_bytes * self._bundle.manifest.serving.concurrency
        self._limit, resident = self._file_limit(running), None
        if limit := self._resident_limit(target, running):
            shape = (limit + running) // ITEM_BYTES // design.columns, design.columns
            self._limit, resident = limit, torch.empty(shape, dtype=torch.bfloat16, device=device)
        self._held = 0 if resident is None else resident.nbytes  # bytes of the device
        self._store = Store(self._work / "training", design.columns, self._limit, resident)
        self._held_out = Store(self._work / "held-out", design.columns)
        self._generating, self._training = (
            60 * plan.minutes * own for own in (_GENERATING_SHARE, 1 - _GENERATING_SHARE)
        )
        if earlier:
            _log.info("resuming after %.1f of %g minutes", (earlier.generating + earlier.training) / 60, plan.minutes)

    def run(self) -> Acceptance:
        progress, ends = self._progress, Ends.of(self._bundle)
        while True:
            is_short = not self._has_both() or not self._has_enough(progress.generating)
            if is_short or self._store.lost or self._held_out.lost:
                self._generate()
                _release_memory()
            is_last = progress.generating >= self._generating
            trainer = self._trainer(ends)
            self._train(trainer, until=self._training * min(1, progress.generating / self._generating))
            if is_last:
                break
            del trainer
            _release_memory()
            self._store.clear()
        acceptance = trainer.acceptance()
        weights = trainer.drafter.saved_weights(ends.embedding)
        self._design.save(self._plan.output, weights, trainer.drafter.head, trainer.tokens)
        return acceptance

    def _generate(self) -> None:
        plan, progress, bundle = self._plan, self._progress, self._bundle
        limit = plan.gpu.memory and float(plan.gpu.memory - self._held - (self._running if self._held else 0))
        options = Options("cpu" if plan.gpu.is_host else "cuda", limit, prefix_cache=False)
        with closing(Processor(bundle, plan.chat_template)) as text, closing(Engine(bundle, options)) as engine:
            keeper = self._device if self._held else torch.device("cpu")
            answerer = Answerer(engine, self._design.reach, self._design.columns, keeper)
            for store in (self._store, self._held_out):
                _restore(store, answerer)
            has_template, answers = plan.chat_template is not None, (self._store.answers, self._held_out.answers)
            prompts = Prompts(bundle, text, engine.started, plan.workload, has_template, progress.asked, *answers)
            _log.info("generating on the %s, %d answers at once", engine.started.device, engine.started.concurrency)
            try:
                self._answer(answerer, prompts)
            finally:
                progress.asked = prompts.asked
                self._save_progress()
        self._report_answers(answerer)
        for origin, why in list(prompts.unusable.items())[:1]:
            _log.warning(
                "%d entries have prompts that were left out, such as %s: %s", len(prompts.unusable), origin, why
            )

    def _answer(self, answerer: Answerer, prompts: Prompts) -> None:
        progress, clock, empty = self._progress, self._plan.clock, 0
        began, reported = clock() - progress.generating, progress.generating
        while True:
            has_enough = self._has_enough(progress.generating)
            is_ending = has_enough and self._has_both(list(answerer.open.values()))
            if is_ending and not answerer.open:
                return
            while not is_ending and answerer.has_room:
                if has_enough and self._store.answers:  # only a held-out answer is lacking
                    answerer.send(prompts.take_held_out())
                    break
                answerer.send(prompts.take())
            finished = answerer.step()
            if is_ending:
                finished += [answerer.cut_short(own) for own in list(answerer.open.values()) if self._can_end(own)]
            for own in finished:
                empty = 0 if self._keep(own) else empty + 1
                if own.ask.then and not is_ending:
                    own.ask.then(own.output)
            if empty > _MOST_EMPTY * max(4, self._bundle.manifest.serving.concurrency):
                raise RecipecError(
                    f"{self._bundle.manifest.name} gave no answer of two tokens to {empty} prompts in a row; "
                    "check its chat template and its context, or give other --prompts"
                )
            progress.generating = clock() - began
            if progress.generating - reported >= min(self._generating / _REPORTS, _REPORT_SECONDS):
                reported, progress.asked = progress.generating, prompts.asked
                self._save_progress()
                self._report_answers(answerer)

    def _can_end(self, own: Open) -> bool:
        written = len(own.job.text) - own.job.prompt
        return own.ask.use == "question" or written >= _LEAST_ANSWER or (self._has_both() and not written)

    def _keep(self, own: Finished) -> bool:
        if is_kept := own.ask.use != "question" and len(own.output) > 1:
            (self._held_out if own.ask.use == "held_out" else self._store).add(own.answer, own.rows)
        return is_kept

    def _has_enough(self, seconds: float) -> bool:
        return seconds >= self._generating or self._store.size >= self._limit

    def _has_both(self, running: Sequence[Open] = ()) -> bool:
        """Whether some answer is for training and another is held out."""
        stores = {"training": self._store, "held_out": self._held_out}
        return all(store.answers or any(own.ask.use == use for own in running) for use, store in stores.items())

    def _report_answers(self, answerer: Answerer) -> None:
        counts = f"{answerer.written:,}", len(self._store.answers), f"{self._store.anchors:,}", size(self._store.size)
        _log.info("%s: %s tokens written; stored: %d answers, %s anchors, %s", self._elapsed(), *counts)

    def _trainer(self, ends: Ends) -> Trainer:
        memory = self._free_memory(self._held)
        stores, existing = (
            (self._store, self._held_out),
            partial(tensors_of, self._existing) if self._existing else None,
        )
        sampling = usual_sampling(self._bundle)
        trainer = Trainer(self._design, ends, stores, sampling, self._device, memory, self._checkpoint, existing)
        runs, anchors, _ = trainer.layout
        sizes = f"{self._design.parameters:,}", runs * anchors, len(self._held_out.answers)
        _log.info("training %s parameters on %d anchors to a step, with %d answers held out", *sizes)
        if existing and not trainer.steps:
            _log.info("before adapting, held out: %s", trainer.acceptance())
        return trainer

    def _train(self, trainer: Trainer, until: float) -> None:
        progress, clock = self._progress, self._plan.clock
        began, saved = clock() - progress.training, progress.training
        pause = min(self._training / _REPORTS, _REPORT_SECONDS)
        report_at = progress.training + pause
        with self._saving(trainer):
            while progress.training < until or not trainer.steps:
                trainer.step(progress.training / self._training)
                progress.training = clock() - began
                if report_at <= progress.training < until:
                    figures = trainer.steps, trainer.recent_loss(), trainer.acceptance()
                    _log.info("%s: step %d, loss %.3f; held out: %s", self._elapsed(), *figures)
                    now = clock() - began
                    report_at = now + max(pause, (now - progress.training) / _MEASURING_SHARE)
                if progress.training - saved >= _SAVE_SECONDS:
                    saved = progress.training
                    self._save(trainer)

    @contextmanager
    def _saving(self, trainer: Trainer) -> Iterator[None]:
        try:
            yield
            self._save(trainer)
        except (KeyboardInterrupt, SystemExit, torch.OutOfMemoryError):
            _log.info("saving step %d", trainer.steps)
            self._save(trainer)
            raise

    def _save(self, trainer: Trainer) -> None:
        trainer.save()
        self._save_progress()

    def _save_progress(self) -> None:
        with replacing(self._file) as path:
            path.write_text(json.dumps(vars(self._progress)))

    def _elapsed(self) -> str:
        return f"{(self._progress.generating + self._progress.training) / 60:.1f} of {self._plan.minutes:g} minutes"

    def _check_same(self, earlier: Progress | None, inputs: dict[str, str]) -> None:
        for name, digest in inputs.items() if earlier else ():
            if earlier and earlier.inputs[name] != digest:
                raise RecipecError(
                    f"the unfinished training in {self._plan.output} differs from this one in its {name}; repeat its "
                    "command, delete that folder, or give another -o"
                )

    def _free_memory(self, held: int) -> int:
        memory = _training_memory(self._plan.gpu) - held
        if self._device.type == "cuda" and not self._plan.gpu.is_unified:  # others may be using it
            return min(memory, torch.cuda.mem_get_info()[0])
        return memory

    def _resident_limit(self, target: Target, running: int) -> int:
        """Of a store on the GPU, or 0 if it has too little room for one."""
        if self._plan.gpu.is_host or self._plan.gpu.is_unified:
            return 0
        design, memory = self._design, self._free_memory(0)
        training = needed_bytes(design, CONTEXT, wanted_runs(design, is_host=False), is_host=False)
        left = memory - max(target.engine_bytes(self._bundle) + running, training) - running - _SPARE_BYTES
        return min(left, self._plan.store_bytes) if left >= memory * _RESIDENT_SHARE else 0

    def _file_limit(self, running: int) -> int:
        ours = sum(path.stat().st_size for path in (self._work / "training.bin", self._checkpoint) if path.exists())
        free, fixed = shutil.disk_usage(self._work).free + ours, self._design.parameters * _CHECKPOINT_BYTES + running
        if free < fixed + running:
            raise RecipecError(
                f"training needs {size(fixed + running)} of disk beside its bundle, and {self._plan.output} has "
                f"{size(free)}; free some, or give another -o"
            )
        return min(self._plan.store_bytes, _FILE_BYTES, int((free - fixed) * _DISK_SHARE))


def _restore(store: Store, answerer: Answerer) -> None:
    if lost := list(store.lost):
        _log.info("computing the taps of %d stored answers again", len(lost))
        for answer, rows in zip(lost, answerer.recompute(lost), strict=True):
            store.add(answer, rows)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _check_output(folder: Path) -> None:
    try:
        is_free = (folder / WORK_FOLDER).is_dir() or not folder.exists() or not any(folder.iterdir())
    except OSError as error:
        raise RecipecError(f"{folder} cannot hold the drafter: {error.strerror}") from None
    if not is_free:
        advice = f", with --from {folder} to train this one further" if (folder / CONFIG_FILE).exists() else ""
        raise RecipecError(f"{folder} is not empty; give another -o{advice}")


@contextmanager
def _alone_in(work: Path) -> Iterator[None]:
    (lock := work / "lock").mkdir(parents=True, exist_ok=True)  # compiling and saving lock the folders above it
    with locked(lock, wait=False) as is_held:
        with locked(work, shared=True) as has_locks:
            if has_locks and not is_held:
                raise RecipecError(f"another process is training in {work.parent}; wait for it, or give another -o")
        yield


def _torch_device(gpu: Gpu) -> torch.device:
    if gpu.is_host:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError(
            f"torch {torch.__version__} cannot use this GPU; install a build of it for this driver's CUDA, or give "
            "--device cpu"
        )
    return torch.zeros(1, device="cuda").device  # torch now holds the context, which so outlives each engine


def _training_memory(gpu: Gpu) -> int:
    if gpu.is_host or gpu.memory is None:
        return available_memory()
    return cuda_budget(gpu.memory, gpu.memory, 1, is_unified=gpu.is_unified, has_peers=False) - (1 << 30)


def _fitting(designs: Sequence[Design], gpu: Gpu) -> Design:
    needs, memory = [needed_bytes(design, CONTEXT, 1, gpu.is_host) for design in designs], _training_memory(gpu)
    if needs[-1] > memory:
        raise DeviceError(
            f"training a drafter of {designs[-1].parameters:,} parameters needs {size(needs[-1])}, and the {gpu.name} "
            f"has {size(max(0, memory))} for it; use a larger one, or leave out any --from"
        )
    return next(design for design, need in zip(designs, needs, strict=True) if need <= memory)
