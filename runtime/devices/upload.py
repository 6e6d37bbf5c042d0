"""Reads weights to where kernels address them, on several threads, since one cannot read as fast as PCIe."""

import os
import queue
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from recipec.runtime.devices.driver import checked, cu, host_bytes
from recipec.schema.errors import BundleError
from recipec.schema.shards import StoredTensor

_THREADS = 8
_PIECE_BYTES = 8 << 20


class _Piece(NamedTuple):
    path: Path
    start: int  # in the file
    size: int
    address: int


def upload(context: Any, tensors: Iterable[tuple[StoredTensor, int]]) -> None:
    """Copies each tensor to its device address, through pinned buffers."""
    pieces = _pieces(tensors)
    threads = _threads(pieces)
    pinned = int(checked(cu.cuMemHostAlloc(threads * _PIECE_BYTES, 0)))
    idle: queue.SimpleQueue[int] = queue.SimpleQueue()
    for thread in range(threads):
        idle.put(pinned + thread * _PIECE_BYTES)

    def copy(piece: _Piece) -> None:
        staging = idle.get()
        try:
            _read(piece._replace(address=staging))
            checked(cu.cuMemcpyHtoD(piece.address, staging, piece.size))
        finally:
            idle.put(staging)

    try:
        with ThreadPoolExecutor(threads, initializer=cu.cuCtxSetCurrent, initargs=(context,)) as pool:
            list(pool.map(copy, pieces))
    finally:
        cu.cuMemFreeHost(pinned)


def read_in_place(tensors: Iterable[tuple[StoredTensor, int]]) -> None:
    """Reads each tensor straight to its host address."""
    pieces = _pieces(tensors)
    with ThreadPoolExecutor(_threads(pieces)) as pool:
        list(pool.map(_read, pieces))


def _pieces(tensors: Iterable[tuple[StoredTensor, int]]) -> list[_Piece]:
    return [
        _Piece(tensor.path, tensor.start + done, min(_PIECE_BYTES, tensor.size - done), address + done)
        for tensor, address in tensors
        for done in range(0, tensor.size, _PIECE_BYTES)
    ]


def _threads(pieces: Sequence[_Piece]) -> int:
    return max(1, min(_THREADS, len(pieces), len(os.sched_getaffinity(0))))


def _read(piece: _Piece) -> None:
    try:
        with piece.path.open("rb") as file:
            file.seek(piece.start)
            if file.readinto(host_bytes(piece.address, piece.size).data) != piece.size:
                raise BundleError(f"{piece.path} was cut short while it was being read")
    except OSError as error:
        raise BundleError(f"{piece.path} cannot be read: {error.strerror}") from None
