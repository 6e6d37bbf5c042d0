"""The CUDA device's collectives. NCCL's low-level bindings take plain addresses, and need no torch."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from recipec.runtime.devices.base import Member
from recipec.schema.errors import DeviceError

_FIRST_WITH_ALL_TO_ALL = 22800  # 2.28.0, as NCCL numbers its releases
_ABORT_SECONDS = 10.0
_INSTALL = "install it with `pip install 'recipec[nccl]'`"


def library() -> Any:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # all ranks are on this machine, so it need listen nowhere else
    try:
        from nccl.bindings import nccl

        version = nccl.get_version()  # loads the library itself
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"tensor parallelism on GPUs needs NCCL ({reason}); {_INSTALL}") from None
    if version < _FIRST_WITH_ALL_TO_ALL:
        found = f"{version // 10000}.{version // 100 % 100}"
        raise DeviceError(f"tensor parallelism on GPUs needs NCCL 2.28 or later, and this is {found}; {_INSTALL}")
    return nccl


def invitation() -> bytes:
    nccl = library()
    with _reported(nccl):
        return bytes(nccl.get_unique_id())


class NcclPeers:
    """Belongs to the GPU whose context is current. Making it waits for every rank."""

    def __init__(self, member: Member, invitation: bytes, stream: Any) -> None:
        nccl = self._nccl = library()
        self._stream = int(stream)
        self._calls = {"all_gather": nccl.all_gather, "all_to_all": nccl.allto_all}
        with _reported(nccl):
            self._communicator = nccl.comm_init_rank_scalable(member.ranks, member.rank, 1, bytearray(invitation), 0)
        self._lock = threading.Lock()
        self._aborting: threading.Thread | None = None

    def enqueue(self, collective: str, x: int, out: int, size: int) -> None:
        """`size` is the bytes from one rank to one other. If the stream is capturing, the call joins its graph."""
        if self._aborting:
            raise DeviceError("the ranks have been disconnected")
        with _reported(self._nccl):
            self._calls[collective](x, out, size, int(self._nccl.DataType.Uint8), self._communicator, self._stream)

    def abort(self) -> threading.Thread:
        """Makes kernels stop waiting for other ranks. It finishes only once the graphs that hold them are destroyed."""

        def abort() -> None:
            with suppress(self._nccl.NCCLError):
                self._nccl.comm_abort(self._communicator)

        with self._lock:
            if self._aborting is None:
                self._aborting = threading.Thread(target=abort, daemon=True)
                self._aborting.start()
            return self._aborting

    def close(self) -> None:
        """By aborting, since destroying a communicator may wait for ranks that are gone."""
        self.abort().join(_ABORT_SECONDS)


@contextmanager
def _reported(nccl: Any) -> Iterator[None]:
    try:
        yield
    except nccl.NCCLError as error:
        raise DeviceError(f"NCCL failed: {error}; NCCL_DEBUG=WARN makes it say more") from None
