"""Runs a training step as a CUDA graph. The host would take longer to launch its kernels than the GPU to run them."""

# mypy: allow-untyped-calls

from collections import Counter
from collections.abc import Callable

import torch

from recipec.tools.train.batches import Batch

_REHEARSALS = 2  # in which libraries plan, and the optimizer makes its state


class Replayer:
    """Has a graph for each number of drafts. Batches must be alike in all else."""

    def __init__(self, step: Callable[[Batch], None]) -> None:
        self._step, self._rehearsed = step, Counter[int]()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Batch]] = {}
        self._pool = torch.cuda.graph_pool_handle()  # a step leaves nothing in it, so they can share it
        self._stream, self._last = torch.cuda.Stream(), torch.cuda.Event()

    def __call__(self, batch: Batch) -> None:
        """Waits for the step before, so that the clock is the GPU's and batches do not pile up."""
        before, self._last = self._last, torch.cuda.Event()
        if self._rehearsed[batch.drafts] < _REHEARSALS:
            self._rehearsed[batch.drafts] += 1
            self._rehearse(batch)
        else:
            if batch.drafts not in self._graphs:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self._pool, self._stream, "thread_local"):
                    self._step(batch)
                self._graphs[batch.drafts] = graph, batch
            graph, inputs = self._graphs[batch.drafts]
            for own, values in zip(inputs.tensors, batch.tensors, strict=True):
                own.copy_(values)
            graph.replay()
        self._last.record()
        before.synchronize()

    def _rehearse(self, batch: Batch) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._step(batch)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph cannot use what torch has cached
