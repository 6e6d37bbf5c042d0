"""Replays programs as CUDA graphs, with the driver alone: no torch and no Triton."""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recipec.runtime.bundle import StoredWeight
from recipec.runtime.bundle.shard_reader import STAGING_BYTES, read_weights
from recipec.runtime.devices import nccl
from recipec.runtime.devices.base import POISON, Member, RankDevice, cuda_budget
from recipec.runtime.devices.capture import Capturer
from recipec.runtime.devices.driver import checked, cu, gpu_target, host_bytes, is_integrated, visible_gpu
from recipec.runtime.devices.host import available_memory, total_memory, unified_room
from recipec.runtime.devices.versions import OLDER_TRITON, check_driver
from recipec.schema.buffers import FRAMES, Arena, Buffer
from recipec.schema.errors import DeviceError
from recipec.schema.manifest import CudaTarget
from recipec.schema.program import Program

_PINNED: tuple[Arena, ...] = ("frames", "host")  # host memory, which kernels address directly
_HOST_HEADROOM = 1 << 30  # bytes left unpinned beside the host arena, for the processes themselves


class CudaDevice(RankDevice):
    depth = FRAMES
    is_host = False

    def __init__(self, target: CudaTarget, read: Callable[[str], bytes], ordinal: int = 0) -> None:
        """`target` is the bundle's for this GPU, and `read` gives the bytes of its cubins."""
        self._gpu, self._architecture = visible_gpu(ordinal), gpu_target(ordinal)
        check_driver(checked(cu.cuDriverGetVersion()), target.cuda_major, "the bundle's GPU code", OLDER_TRITON)
        self.is_unified = is_integrated(self._gpu)
        gpu = checked(cu.cuDeviceGetName(256, self._gpu)).partition(b"\0")[0].decode()
        self.name = f"{gpu} ({self._architecture})"
        self._context = checked(cu.cuDevicePrimaryCtxRetain(self._gpu))
        self._enter()
        self._stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._events = [[checked(cu.cuEventCreate(0)) for _ in ("begin", "end")] for _ in range(FRAMES)]
        self._capturer = Capturer(self._gpu, self._stream, target.kernels, read)
        self._bases: dict[Arena, int] = {}
        self._sizes: dict[Arena, int] = {}
        self._addresses: list[dict[str, int]] = []  # of the shared buffers, by frame
        self._on_host: set[str] = set()  # weights
        self._graphs: dict[tuple[str, int], Any] = {}
        self._phases: dict[str, list[Any]] = {}
        self._drafted = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._member: Member | None = None
        self._shared: NDArray[np.uint8] | None = None  # the host arena, if it is one for all ranks

    def invitation(self, ranks: int) -> AbstractContextManager[Any]:
        return nullcontext(nccl.invitation())

    def join(self, member: Member, invitation: Any) -> None:
        self._enter()
        self._member, self._capturer.peers = member, nccl.NcclPeers(member, invitation, self._stream)

    def abort(self) -> None:
        if self._capturer.peers:
            self._capturer.peers.abort()

    def memory_budget(self, limit: float | None) -> int:
        self._enter()
        if self.is_unified:  # the driver would count the page cache as taken
            free, total = unified_room(available_memory(), total_memory()), total_memory()
        else:
            free, total = checked(cu.cuMemGetInfo())
        return cuda_budget(free, total, limit, is_unified=self.is_unified, has_peers=self._member is not None)

    def allocate(self, arenas: Mapping[Arena, int], blocks: Mapping[Arena, int], buffers: Sequence[Buffer]) -> None:
        self._enter()
        if "host" in arenas and self._fills_host:
            _check_host_memory(arenas["host"])
        for arena, size in arenas.items():
            total = self._sizes[arena] = size * blocks[arena]
            if arena == "host" and self._member:
                self._bases[arena] = self._pin_shared(self._member.host_memory, total)
            else:
                self._bases[arena] = _pin(total) if arena in _PINNED else int(checked(cu.cuMemAlloc(total)))
        self._on_host = {buffer.name for buffer in buffers if buffer.arena == "host"}
        self._addresses = [{buffer.name: self._address(buffer, frame) for buffer in buffers} for frame in range(FRAMES)]

    def load_weights(self, stored: Mapping[str, StoredWeight]) -> None:
        """Each chunk goes through pinned memory, where it is verified. Rank 0 alone fills the host arena."""
        addresses = self._addresses[0]
        shift = 0 if self._shared is None else self._shared.ctypes.data - self._bases["host"]

        def deliver(name: str, offset: int, data: NDArray[np.uint8]) -> None:
            if name in self._on_host:
                ctypes.memmove(addresses[name] + shift + offset, data.ctypes.data, data.size)
            else:
                self._enter()
                checked(cu.cuMemcpyHtoD(addresses[name] + offset, data.ctypes.data, data.size))

        own = {name: weight for name, weight in stored.items() if self._fills_host or name not in self._on_host}
        self._enter()
        staging = _pin(STAGING_BYTES)
        try:
            read_weights(own, deliver, host_bytes(staging, STAGING_BYTES))
        finally:
            cu.cuMemFreeHost(staging)

    def load(self, program: Program, in_phases: bool = False) -> None:
        """A graph holds addresses, so each frame gets its own."""
        self._enter()
        own = {buffer.name: self._address(buffer, 0) for buffer in program.buffers}
        launches = program.launches[self._architecture]
        for frame, shared in enumerate(self._addresses):
            self._graphs[program.name, frame] = self._capturer.capture(launches, shared | own)
        if in_phases:
            phases = itertools.groupby(launches, key=lambda launch: program.ops[launch.op].phase)
            addresses = self._addresses[0] | own
            self._phases[program.name] = [self._capturer.capture(list(part), addresses) for _, part in phases]

    def memory(self, arena: Arena, offset: int, size: int) -> NDArray[np.uint8]:
        self._enter()
        copy = np.empty(size, np.uint8)
        checked(cu.cuMemcpyAsync(copy.ctypes.data, self._bases[arena] + offset, size, self._stream))
        checked(cu.cuStreamSynchronize(self._stream))
        return copy

    def write(self, arena: Arena, offset: int, values: NDArray[Any]) -> None:
        # The driver stages pageable memory before it returns.
        self._enter()
        packed = np.ascontiguousarray(values)
        checked(cu.cuMemcpyHtoDAsync(self._bases[arena] + offset, packed.ctypes.data, packed.nbytes, self._stream))

    def frame(self, buffer: Buffer, frame: int) -> NDArray[Any]:
        return host_bytes(self._address(buffer, frame), buffer.size).view(buffer.dtype).reshape(buffer.shape)

    def poison(self, arena: Arena) -> None:
        self._enter()
        checked(cu.cuMemsetD8Async(self._bases[arena], POISON, self._sizes[arena], self._stream))

    def launch(self, program: str, frame: int) -> None:
        self._enter()
        begin, end = self._events[frame]
        checked(cu.cuEventRecord(begin, self._stream))
        checked(cu.cuGraphLaunch(self._graphs[program, frame], self._stream))
        checked(cu.cuEventRecord(end, self._stream))

    def launch_in_phases(self, program: str, before_commit: Callable[[], None]) -> None:
        self._enter()
        (draft, verify, commit), (begin, end) = self._phases[program], self._events[0]
        checked(cu.cuEventRecord(begin, self._stream))
        checked(cu.cuGraphLaunch(draft, self._stream))
        checked(cu.cuEventRecord(self._drafted, self._stream))
        checked(cu.cuGraphLaunch(verify, self._stream))
        checked(cu.cuEventSynchronize(self._drafted))
        before_commit()
        checked(cu.cuGraphLaunch(commit, self._stream))
        checked(cu.cuEventRecord(end, self._stream))

    def wait(self, frame: int) -> float:
        self._enter()
        begin, end = self._events[frame]
        checked(cu.cuEventSynchronize(end))
        return float(checked(cu.cuEventElapsedTime(begin, end))) / 1000

    def close(self) -> None:
        """Ignores failures: after a fault every call fails, and the fault has been reported already."""
        if self._context is None:
            return
        cu.cuCtxSetCurrent(self._context)
        cu.cuStreamSynchronize(self._stream)
        self._capturer.close()
        if self._capturer.peers:
            self._capturer.peers.close()
        if self._shared is not None:
            cu.cuMemHostUnregister(self._shared.ctypes.data)
            self._bases.pop("host", None)
            self._shared = None
        for arena, base in self._bases.items():
            (cu.cuMemFreeHost if arena in _PINNED else cu.cuMemFree)(base)
        for event in (self._drafted, *itertools.chain(*self._events)):
            cu.cuEventDestroy(event)
        cu.cuStreamDestroy(self._stream)
        cu.cuDevicePrimaryCtxRelease(self._gpu)
        self._context = None

    @property
    def stream(self) -> int:
        """Its handle, for another library to queue work between two programs."""
        return int(self._stream)

    def address(self, buffer: Buffer) -> int:
        return self._address(buffer, 0)

    @property
    def _fills_host(self) -> bool:
        return self._member is None or self._member.rank == 0

    def _pin_shared(self, descriptor: int, size: int) -> int:
        """Returns the address for kernels, which need not be the host's."""
        shared = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        _pinned(cu.cuMemHostRegister(shared.ctypes.data, size, cu.CU_MEMHOSTREGISTER_DEVICEMAP), size)
        self._shared = shared
        return int(checked(cu.cuMemHostGetDevicePointer(shared.ctypes.data, 0)))

    def _enter(self) -> None:
        """A context belongs to a thread, and the caller may have moved to another."""
        if self._context is None:
            raise DeviceError("the engine has been closed")
        checked(cu.cuCtxSetCurrent(self._context))

    def _address(self, buffer: Buffer, frame: int) -> int:
        block = frame * self._sizes["frames"] // FRAMES if buffer.arena == "frames" else 0
        return self._bases[buffer.arena] + block + buffer.offset


def _check_host_memory(size: int) -> None:
    """Pinned memory cannot be swapped, so asking for too much may get the process killed rather than refused."""
    if (needed := size + _HOST_HEADROOM) > (available := available_memory()):
        raise DeviceError(
            f"the bundle keeps {size / 2**30:.1f} GiB of weights in host memory, so it needs {needed / 2**30:.1f} GiB "
            f"there, and {available / 2**30:.1f} GiB is available; free some, or set model.lookup_tables and "
            "model.embedding to gpu"
        )


def _pin(size: int) -> int:
    """With unified addressing, which every 64-bit process has, the address is the same for the host and for kernels."""
    return int(_pinned(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP), size))


def _pinned(result: tuple[Any, ...], size: int) -> Any:
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceError(
            f"the driver could not pin {size / 2**20:,.1f} MiB of host memory: too little is free, or this system "
            "limits pinned memory, as WSL does"
        )
    return checked(result)
