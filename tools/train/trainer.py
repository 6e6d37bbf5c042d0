"""The drafter's weights on the device, and a step of their training."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipec.runtime.messages import Sampling
from recipec.schema.errors import NumericalError
from recipec.system.memos import replacing
from recipec.tools.train import kernels
from recipec.tools.train.acceptance import Acceptance, HeldOut
from recipec.tools.train.batches import Batch, Batches, Layout
from recipec.tools.train.design import Design
from recipec.tools.train.drafter import Drafter
from recipec.tools.train.loss import loss_of
from recipec.tools.train.optimizer import Optimizer
from recipec.tools.train.replay import Replayer
from recipec.tools.train.start import first_state
from recipec.tools.train.store import Store
from recipec.tools.train.target import Ends

_PARAMETER_BYTES = 20  # a value, its gradient and up to two moments in float32, and bfloat16 copies of the first two
_GPU_LOGIT_BYTES, _CPU_LOGIT_BYTES = 8, 28  # that one logit takes at the peak
_STEP_FLOPS = 12e12  # with whole blocks: some 20 ms on an H100, beside which the optimizer's share is small
_GPU_RUNS, _CPU_RUNS = range(4, 32), 2  # to a step
_GPU_ANCHORS, _CPU_ANCHORS = 128, 64  # to a run
_FIRST_DRAFTS, _WHOLE_EVERY = 4, 4  # a causal block has only so many, but in one step of so many: rounds seldom go on
_RATE_AT_1024 = 1.5e-3  # of hidden columns; it falls with their square root
_ADAPTING_RATE = 0.3  # of that
_WARM_UP_STEPS, _COOLING_SHARE = 30, 0.8
_GREEDY_TEMPERATURE = 0.5  # at which both sides are compared in a greedy answer, where only the likeliest token counts
_LAST_DISTANCE_SHARE = 0.9  # as in DSpark's own loss. The distance has next to no gradient while q is far from p


def needed_bytes(design: Design, context: int, runs: int, is_host: bool) -> int:
    """An estimate of a step's peak on the device, less the stored rows."""
    config, vocabulary, heads = design.model.config, design.model.fit.vocabulary, design.attention
    anchors, logit = (_CPU_ANCHORS, _CPU_LOGIT_BYTES) if is_host else (_GPU_ANCHORS, _GPU_LOGIT_BYTES)
    rows, width = anchors * design.block.size, heads.heads * heads.head_size
    keys = min(design.reach, context) + anchors + rows
    layer = rows * (24 * config.hidden + 10 * config.intermediate + 16 * width + 4 * keys)
    layer += keys * (8 * config.hidden + 12 * width)
    run = rows * vocabulary * logit + len(config.layers) * layer + 8 * (keys - rows) * design.columns
    return design.parameters * _PARAMETER_BYTES + 8 * vocabulary * config.hidden + runs * run


def wanted_runs(design: Design, is_host: bool) -> int:
    """Enough to keep a GPU busy, and no more: in a given time, more steps teach more than larger ones."""
    multiplied = design.parameters + design.model.fit.vocabulary * design.target.hidden
    busy = round(_STEP_FLOPS / (6 * multiplied * _GPU_ANCHORS * design.block.size))
    return _CPU_RUNS if is_host else min(max(busy, _GPU_RUNS.start), _GPU_RUNS.stop)


class Trainer:
    """Carries on from its `file` if that exists, and else starts from the `existing` tensors, if there are any."""

    def __init__(
        self,
        design: Design,
        ends: Ends,
        stores: tuple[Store, Store],
        sampling: Sampling,
        device: torch.device,
        memory: int,
        file: Path,
        existing: Callable[[], dict[str, Tensor]] | None,
    ) -> None:
        """`stores` are for training and held out. It may take `memory` bytes of the device."""
        self._ends, self._file, self._temperature, is_host = ends, file, sampling.temperature, device.type == "cpu"
        longest = max(len(answer.tokens) for store in stores for answer in store.answers)
        self.layout = _layout(design, longest, is_host, memory)
        room = (memory - needed_bytes(design, longest, self.layout.runs, is_host)) * 3 // 4
        embedding = ends.embedding.to(device) if ends.embedding.nbytes <= room else ends.embedding
        self._batches = Batches(stores[0], design, embedding, self.layout, device, room - embedding.nbytes)
        smaller = self.layout._replace(runs=max(1, self.layout.runs // 8))  # its logits are in float32, several times
        self._held_out = HeldOut(Batches(stores[1], design, embedding, smaller, device), ends, sampling, device)

        resumed = torch.load(file, mmap=True, map_location="cpu") if file.exists() else None
        state = resumed or first_state(design, ends, self._batches, existing() if existing else {})
        self.tokens: Tensor = state["tokens"].clone()  # the ids of the head's rows, in rising order
        self.steps: int = state["steps"]
        dtype = torch.float32 if is_host else torch.bfloat16
        weights = {name: own.to(device, copy=True).requires_grad_() for name, own in state["weights"].items()}
        scales = {name: own.to(device, copy=True) for name, own in state["scales"].items()}
        head, mask = state["head"].to(device, dtype, copy=True), ends.embedding[design.block.mask_token].to(device)
        self.drafter = Drafter(design, weights, scales, head, mask)
        self._emitted = self.tokens[self.tokens < ends.vocabulary].to(device)
        self._target_head = ends.head[self._emitted.cpu()].to(device, dtype)

        self._rate = _RATE_AT_1024 * math.sqrt(1024 / design.target.hidden) * (_ADAPTING_RATE if existing else 1)
        self._optimizer = Optimizer(weights, dtype)
        if resumed:
            self._optimizer.restore(resumed["optimizer"])
        self._share, self._losses, self._reported = torch.zeros((), device=device), torch.zeros((), device=device), 0
        self._run = self._learn if is_host else Replayer(self._learn)
        self._drafts = [design.block.drafts]  # of each step in turn
        if all(mask.causal for mask in design.model.shape):
            self._drafts += [min(_FIRST_DRAFTS, design.block.drafts)] * (_WHOLE_EVERY - 1)
        if not is_host:
            self._compile()

    def step(self, progress: float) -> None:
        """Only queues its work on a GPU. `progress` is the share of all training that is done."""
        drafts = self._drafts[self.steps % len(self._drafts)]
        batch = self._batches.random(drafts, np.random.default_rng(self.steps))
        self.steps += 1
        self._reported += 1
        schedule = min(self.steps / _WARM_UP_STEPS, 1, max(0, 1 - progress) / _COOLING_SHARE)
        self._optimizer.rate.fill_(self._rate * schedule)
        self._share.fill_(_LAST_DISTANCE_SHARE * min(1, 2 * progress))
        self._run(batch)

    def recent_loss(self) -> float:
        """The mean since the last call."""
        mean, self._reported = float(self._losses) / self._reported, 0
        self._losses.zero_()
        return mean

    def acceptance(self) -> Acceptance:
        return self._held_out.measure(self.drafter, self._emitted)

    def save(self) -> None:
        """Never replaces sound weights with broken ones."""
        weights = {name: own.detach() for name, own in self.drafter.weights.items()}
        if not all(own.isfinite().all() for own in weights.values()):
            raise NumericalError(f"the drafter's weights are not finite after step {self.steps}, and were not saved")
        state = {"weights": weights, "scales": self.drafter.scales, "head": self.drafter.head, "tokens": self.tokens}
        with replacing(self._file) as path, path.open("wb") as file:
            torch.save(state | {"steps": self.steps, "optimizer": self._optimizer.state()}, file)

    def _compile(self) -> None:
        with kernels.gathering():
            for drafts in set(self._drafts):
                batch = self._batches.random(drafts, np.random.default_rng(0))
                torch.autograd.grad(self._loss(batch), list(self.drafter.weights.values()))

    def _learn(self, batch: Batch) -> None:
        torch.autograd.backward(loss := self._loss(batch))
        self._optimizer.step()
        self._losses += loss.detach()
        for own in self.drafter.weights.values():
            own.grad = None

    def _loss(self, batch: Batch) -> Tensor:
        head, usual = self._target_head, self._temperature
        sharpness = torch.where(batch.greedy, 1 / min(usual, _GREEDY_TEMPERATURE), 1 / usual).to(head.dtype)
        scores = self._ends.capped(F.linear(batch.finals.to(head.dtype), head)).mul_(sharpness[:, None, None])
        p = scores.softmax(2).to(head.dtype)
        return loss_of(self.drafter(batch), self.drafter.head[: len(head)], p, sharpness, batch.known, self._share)


def _layout(design: Design, context: int, is_host: bool, memory: int) -> Layout:
    counts = range(wanted_runs(design, is_host), 1, -1)
    runs = next((runs for runs in counts if needed_bytes(design, context, runs, is_host) <= memory), 1)
    if is_host:
        return Layout(runs, _CPU_ANCHORS, None)
    return Layout(runs, _GPU_ANCHORS, -(-min(design.reach, context) // _GPU_ANCHORS) * _GPU_ANCHORS)
