"""Copies each program's taps before the next program overwrites them."""

# mypy: allow-untyped-calls

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from recipec.runtime.engine.core import Engine
from recipec.schema import records
from recipec.schema.buffers import Buffer
from recipec.schema.manifest import Entry

if TYPE_CHECKING:
    from recipec.runtime.devices.cuda import CudaDevice

Copy = AbstractContextManager[Tensor]  # lends [row, column] in bfloat16, once
Copier = Callable[[Entry, int], Copy]  # takes the program that was launched last, and the most rows that it has


def shown_buffers(engine: Engine, entry: Entry) -> list[Buffer]:
    buffers = engine.bundle.program(entry).buffers
    return [own for own in buffers if own.arena == "results" and own.name.startswith(records.TAPS)]


def copier_for(engine: Engine) -> Copier:
    return _on_the_host(engine) if engine.device.is_host else _OnTheGpu(engine)


def _on_the_host(engine: Engine) -> Copier:
    shown = cache(lambda entry: shown_buffers(engine, entry))

    def read(buffer: Buffer, rows: int) -> Tensor:
        data = engine.device.memory("results", buffer.offset, buffer.size // buffer.shape[0] * rows)
        return torch.from_numpy(data).view(getattr(torch, buffer.dtype)).view(rows, -1)

    return lambda entry, rows: nullcontext(torch.cat([read(own, rows) for own in shown(entry)], dim=1).bfloat16())


class _OnTheGpu:
    """The copy is queued on the engine's stream, and is used on torch's. The host waits for neither."""

    def __init__(self, engine: Engine) -> None:
        device = cast("CudaDevice", engine.device)
        self._stream = torch.cuda.ExternalStream(device.stream)
        self._taps = {
            entry: [_tensor_at(device.address(own), own) for own in shown]
            for entry in engine.catalog.entries
            if (shown := shown_buffers(engine, entry))
        }
        largest = max(self._taps.values(), key=lambda taps: len(taps[0]))
        shape = device.depth + 1, len(largest[0]), sum(own.shape[1] for own in largest)
        copies = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        self._copies = itertools.cycle([(own, torch.cuda.Event()) for own in copies])
        torch.cuda.synchronize()

    def __call__(self, entry: Entry, rows: int) -> Copy:
        copy, event = next(self._copies)
        with torch.cuda.stream(self._stream):
            event.wait()
            torch.cat([own[:rows] for own in self._taps[entry]], dim=1, out=copy[:rows])
            event.record()
        return _lent(copy[:rows], event)


@contextmanager
def _lent(rows: Tensor, event: torch.cuda.Event) -> Iterator[Tensor]:
    event.wait()
    yield rows
    event.record()


def _tensor_at(address: int, buffer: Buffer) -> Tensor:
    interface = {"shape": (buffer.size,), "typestr": "|u1", "data": (address, False), "version": 2}
    data = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    return data.view(getattr(torch, buffer.dtype)).view(buffer.shape[0], -1)
