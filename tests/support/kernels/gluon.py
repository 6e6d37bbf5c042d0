"""Stands in for Gluon, which has no interpreter, in Triton's.

Layouts mean nothing here. A kernel's partitions take turns, and each runs until it must wait, so a barrier that is
missing shows as a wrong result and one that never completes as an error. Copies land at once and products are made as
late as they may be, which is the worst case for a buffer that is reused too soon.
"""

import functools
import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

__all__ = [
    *("async_copy", "copy_async", "fence_async_shared", "gl", "gluon", "mbarrier", "reinterpret", "sync_threads"),
    *("mma_v2", "warpgroup_mma", "warpgroup_mma_wait"),
]
_WARPGROUP = 128  # threads


def standing_in(text):
    """A kernel's source, with this module's names in place of Gluon's."""
    text = text.replace("from triton.experimental import gluon\n", f"from {__name__} import *\n")
    return re.sub(r"(?m)^(from triton\.experimental|\w+ = getattr\().*\n", "", text)


def _tensor(data, dtype):
    return tl.core.tensor(TensorHandle(np.array(data), dtype), tl.block_type(dtype, list(data.shape)))


def _number(value):
    return int(value.handle.data.item() if isinstance(value, tl.core.tensor) else getattr(value, "value", value))


def _nothing(*_, **__):
    pass


class _Turns:
    def __init__(self):
        self.lock, self.partitions, self.waiting, self.errors = threading.Condition(), 0, [], []
        self.named_barriers = defaultdict(list)  # by number: the partitions that have arrived

    def wait_until(self, ready):
        self.waiting.append(ready)
        while not ready():
            can_go_on = len(self.waiting) < self.partitions or any(other() for other in self.waiting)
            assert can_go_on and not self.errors, "the kernel's partitions wait for each other"
            self.lock.notify_all()
            self.lock.wait()
        self.waiting.remove(ready)

    def run(self, function, arguments):
        with self.lock:
            try:
                function(*arguments)
            except Exception as error:
                self.errors.append(error)
            finally:
                self.partitions -= 1
                self.lock.notify_all()


_turns = _Turns()


class _Shared:
    def __init__(self, data, dtype):
        self.data, self.dtype = data, dtype

    def index(self, index):
        return _Shared(self.data[_number(index)], self.dtype)

    def slice(self, start, length, dim=0):
        start = _number(start)
        return _Shared(self.data[(slice(None),) * dim + (slice(start, start + length),)], self.dtype)

    def permute(self, order):
        return _Shared(self.data.transpose(order), self.dtype)

    def load(self, layout=None):
        return _tensor(self.data, self.dtype)

    def store(self, value):
        assert value.dtype == self.dtype and value.handle.data.shape == self.data.shape
        self.data[:] = value.handle.data


class _Language:
    """What it does not define is Triton's."""

    def __getattr__(self, name):
        return _nothing if name.endswith("Layout") else getattr(tl, name)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def zeros(self, shape, dtype, layout):
        return tl.full(shape, 0, dtype)

    def full_like(self, x, value):
        return tl.full(x.shape, value, x.dtype)

    def convert_layout(self, x, layout):
        return x

    def to_tensor(self, value):
        return tl.full((), value, tl.int32)

    def allocate_shared_memory(self, dtype, shape, layout, value=None):
        shared = _Shared(np.empty(shape, _get_np_dtype(dtype)), dtype)
        shared.data.view(np.uint8).fill(0xFF)
        if value is not None:
            shared.store(value)
        return shared

    def warp_specialize(self, partitions, warps, registers):
        global _turns
        _turns = _Turns()
        _turns.partitions = len(partitions)
        with ThreadPoolExecutor(len(partitions)) as threads:
            list(threads.map(lambda partition: _turns.run(*partition), partitions))
        if _turns.errors:
            raise _turns.errors[0]
        assert not any(len(arrived) % 2 for arrived in _turns.named_barriers.values())

    def inline_asm_elementwise(self, text, constraints, arguments, *_):
        if "cvt.rn.f16x2.e4m3x2" in text:
            codes = torch.tensor(arguments[0].handle.data.copy()[..., None].view(np.uint8))
            return [_tensor(own.numpy(), tl.float16) for own in codes.view(torch.float8_e4m3fn).half().unbind(-1)]
        if text.startswith("mov.b32"):
            return arguments[0]
        if "mul.rn.f32" in text:
            return arguments[0] * arguments[1]
        assert re.match(rf"bar\.(sync|arrive) \$1, {2 * _WARPGROUP};", text), text
        arrived = _turns.named_barriers[_number(arguments[0])]
        arrived.append(threading.get_ident())
        assert len(arrived) % 2 or arrived[-1] != arrived[-2], "a warpgroup has met itself at a barrier"
        if text.startswith("bar.sync"):
            _turns.wait_until(functools.partial(lambda before: len(arrived) >= before + before % 2, len(arrived)))
        return None


def _init(barrier, count):
    """A barrier's word holds its count, and below that all arrivals so far."""
    barrier.data[0] = count << 32


def _arrive(barrier, count=1):
    barrier.data[0] += count


def _wait(barrier, parity, wanted=True):
    def has_left_that_phase():
        count, arrivals = divmod(int(barrier.data[0]), 1 << 32)
        return arrivals // count % 2 != _number(parity)

    if _number(wanted):
        _turns.wait_until(has_left_that_phase)


def copy_async(shared, pointers, mask=None):
    shared.store(tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0))


def reinterpret(shared, dtype, shape, layout):
    assert dtype == shared.dtype
    return _Shared(shared.data.reshape(shape), dtype)


def mma_v2(a, b, accumulator):
    return tl.dot(a, b, accumulator)


class _Product:
    def __init__(self, *operands):
        self.operands = operands

    def load(self):
        return tl.dot(*(own.load() if isinstance(own, _Shared | _Product) else own for own in self.operands))


def warpgroup_mma(a, b, accumulator, *, is_async, use_acc=True):
    return _Product(a, b, accumulator if use_acc else None)


def warpgroup_mma_wait(outstanding, values):
    made = tuple(own.load() if isinstance(own, _Product) else own for own in values)
    return made if len(made) > 1 else made[0]


gl, gluon = _Language(), SimpleNamespace(jit=triton.jit)
mbarrier = SimpleNamespace(MBarrierLayout=_nothing, init=_init, arrive=_arrive, wait=_wait)
async_copy = SimpleNamespace(
    mbarrier_arrive=lambda barrier, increment_count: _arrive(barrier, _WARPGROUP * (not increment_count)),
    commit_group=_nothing,
    wait_group=_nothing,
)
fence_async_shared = sync_threads = _nothing
tl.block_type.layout = None
