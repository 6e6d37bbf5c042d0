"""What the engine asks of a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from recipec.schema.buffers import Arena, Buffer
from recipec.schema.program import Program
from recipec.schema.shards import StoredTensor

POISON = 0xFF  # in every byte: NaN in both float types, and -1 as an integer


def within_limit(free: int, total: int, limit: float | None) -> int:
    """`limit` is in bytes, or a share of `total` if it is at most 1."""
    return free if limit is None else min(free, int(limit * total if limit <= 1 else limit))


class Device(Protocol):
    """Writes, launches and reads take effect in the order in which they were called."""

    name: str
    depth: int  # how many programs it pays to keep in flight; it has that many frames
    is_host: bool  # its memory is the host's, so its budget has to cover the host arena too

    def memory_budget(self, limit: float | None) -> int:
        """Bytes that the arenas may take. `limit` is `Options.gpu_memory`."""

    def allocate(self, arenas: Mapping[Arena, int], blocks: Mapping[Arena, int], buffers: Sequence[Buffer]) -> None:
        """`arenas` gives the bytes of one block, and `buffers` are those that all programs share."""

    def load_weights(self, stored: Mapping[str, StoredTensor]) -> None:
        """Comes before `load`."""

    def load(self, program: Program, in_phases: bool = False) -> None:
        """Does all the work that `launch`, and if asked `launch_in_phases`, would otherwise repeat."""

    def memory(self, arena: Arena, offset: int, size: int) -> NDArray[np.uint8]:
        """A copy of some of an arena's bytes, once all that was launched has run."""

    def write(self, arena: Arena, offset: int, values: NDArray[Any]) -> None:
        """`values` may be changed as soon as this returns."""

    def frame(self, buffer: Buffer, frame: int) -> NDArray[Any]:
        """A view, which belongs to the device from `launch` until `wait` returns."""

    def poison(self, arena: Arena) -> None:
        """Fills an arena with POISON."""

    def launch(self, program: str, frame: int) -> None:
        """May return before the program has run."""

    def launch_in_phases(self, program: str, before_commit: Callable[[], None]) -> None:
        """Launches on frame 0. Calls back once the draft phase has run, and launches the commit phase after that."""

    def wait(self, frame: int) -> float:
        """Returns the seconds that the frame's program took."""

    def close(self) -> None:
        """Waits for what is in flight, then frees everything."""
