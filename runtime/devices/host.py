"""How much memory the host has."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory() -> int:
    return min([total_memory(), *_linux_limits()])


def _linux_limits() -> Iterator[int]:
    """Bytes that are available on the machine, and that a container allows."""
    for path, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable:\s*(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"(\d+)", 1),
    ):
        with contextlib.suppress(OSError):
            yield from (int(number) * unit for number in re.findall(pattern, Path(path).read_text()))
