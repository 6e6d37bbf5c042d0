"""Streams files into GPU memory through pinned buffers, on several threads, since one cannot read as fast as PCIe."""

import os
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from recipec.runtime.devices.driver import checked, cu, host_bytes
from recipec.schema.errors import BundleError
from recipec.schema.shards import StoredTensor

_THREADS = 8
_PIECE_BYTES = 8 << 20


def upload(context: Any, tensors: Sequence[tuple[StoredTensor, int]]) -> None:
    """Copies each tensor to its device address."""
    pieces = [(tensor, address, done) for tensor, address in tensors for done in range(0, tensor.size, _PIECE_BYTES)]
    threads = max(1, min(_THREADS, len(pieces), len(os.sched_getaffinity(0))))
    pinned = int(checked(cu.cuMemHostAlloc(threads * _PIECE_BYTES, 0)))
    idle: queue.SimpleQueue[int] = queue.SimpleQueue()
    for thread in range(threads):
        idle.put(pinned + thread * _PIECE_BYTES)

    def copy(piece: tuple[StoredTensor, int, int]) -> None:
        tensor, address, done = piece
        size, staging = min(_PIECE_BYTES, tensor.size - done), idle.get()
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.start + done)
                if file.readinto(host_bytes(staging, size).data) != size:
                    raise BundleError(f"{tensor.path} was cut short while it was being read")
            checked(cu.cuMemcpyHtoD(address + done, staging, size))
        except OSError as error:
            raise BundleError(f"{tensor.path} cannot be read: {error.strerror}") from None
        finally:
            idle.put(staging)

    try:
        with ThreadPoolExecutor(threads, initializer=cu.cuCtxSetCurrent, initargs=(context,)) as pool:
            list(pool.map(copy, pieces))
    finally:
        cu.cuMemFreeHost(pinned)
