"""Counts the experts that a graph really routes to."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.engines import read_buffer
from benchmarks.pieces import pausing
from recipec.runtime.devices.base import Device
from recipec.schema.program import Program


def routings(program: Program) -> list[int]:
    """The ops that choose experts."""
    return [index for index, op in enumerate(program.ops) if op.name in ("route", "route_and_multiply")]


@contextmanager
def counting_experts(device: Device, program: Program) -> Iterator[dict[str, float]]:
    """At its end, the dictionary holds the mean count of distinct experts in each buffer of chosen ids.

    Those buffers are scratch, so meanwhile the program pauses after each routing.
    """
    buffers = {buffer.name: buffer for buffer in program.buffers}
    counts: dict[str, list[int]] = defaultdict(list)

    def count(index: int) -> None:
        route = program.ops[index]
        chosen, live = route.writes["chosen"], read_buffer(device, buffers[route.reads["count"]])[0]
        counts[chosen].append(len(np.unique(read_buffer(device, buffers[chosen])[:live])))

    means: dict[str, float] = {}
    with pausing(device, program, routings(program), count):
        yield means
    means |= {name: statistics.mean(each) for name, each in counts.items()}
