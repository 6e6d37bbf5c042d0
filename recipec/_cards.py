"""The device that a recipe is planned for, which need not be this machine's."""

from dataclasses import dataclass

from recipec._options import memory_limit
from recipec.runtime.devices import local_target
from recipec.runtime.devices.base import cuda_headroom
from recipec.schema.buffers import FRAMES
from recipec.schema.errors import RecipecError
from recipec.schema.targets import CPU

_USUAL_TARGET = "sm_90"  # memory hardly depends on the architecture


@dataclass(frozen=True)
class Card:
    target: str
    memory: int | None  # bytes; None: unknown

    @property
    def name(self) -> str:
        return "CPU" if self.is_host else f"{self.memory / 2**30:.1f} GiB card" if self.memory else "card"

    @property
    def is_host(self) -> bool:
        return self.target == CPU

    @property
    def depth(self) -> int:
        return 1 if self.is_host else FRAMES

    def budget(self, ranks: int) -> int | None:
        """What the loader would give the arenas."""
        if self.memory is None or self.is_host:
            return self.memory
        return max(0, self.memory - cuda_headroom(has_peers=ranks > 1))


def card_for(target: str | None, gpu_memory: str | None) -> Card:
    """Giving a GPU's memory means a GPU, even on a machine that has none."""
    limit = None if gpu_memory is None else memory_limit(gpu_memory)
    target = (target or local_target()).strip().lower() if target or limit is None else _gpu_target()
    if limit is not None and limit <= 1:
        if (total := local_memory()) is None:
            raise RecipecError(
                f"--gpu-memory is the share {gpu_memory}, but there is no GPU here; give a size such as 24GB"
            )
        limit *= total
    return Card(target, None if limit is None else int(limit))


def local_memory() -> int | None:
    """Of this machine's first GPU, in bytes."""
    if local_target() == CPU:
        return None
    from recipec.runtime.devices.driver import checked, cu, visible_gpu

    return int(checked(cu.cuDeviceTotalMem(visible_gpu(0))))


def local_gpus() -> int:
    if local_target() == CPU:
        return 0
    from recipec.runtime.devices.driver import gpu_count

    return gpu_count()


def _gpu_target() -> str:
    return _USUAL_TARGET if (local := local_target()) == CPU else local
