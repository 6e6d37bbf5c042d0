"""Counts the experts that a graph really routes to."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from recipec.runtime.devices.base import Device
from recipec.schema.buffers import Buffer
from recipec.schema.program import Program


@contextmanager
def counting_experts(device: Device, program: Program) -> Iterator[dict[str, float]]:
    """At its end, the dictionary holds the mean count of distinct experts in each buffer of chosen ids.

    Those buffers are scratch, so meanwhile the program runs in pieces that end at each routing, and slowly.
    """
    buffers, launch = {buffer.name: buffer for buffer in program.buffers}, device.launch
    ends = [index + 1 for index, op in enumerate(program.ops) if op.name == "route"]
    pieces = [_piece(program, start, end) for start, end in itertools.pairwise([0, *ends, len(program.ops)])]
    for piece in pieces:
        device.load(piece)
    counts: dict[str, list[int]] = defaultdict(list)

    def read(buffer: Buffer) -> np.ndarray:
        return device.memory("scratch", buffer.offset, buffer.size).view(np.int32).reshape(buffer.shape)

    def in_pieces(name: str, frame: int) -> None:
        if name != program.name:
            return launch(name, frame)
        for piece in pieces:
            launch(piece.name, frame)
            if (last := piece.ops[-1]).name == "route":
                chosen, live = last.writes["chosen"], read(buffers[last.reads["count"]])[0]
                counts[chosen].append(len(np.unique(read(buffers[chosen])[:live])))

    means: dict[str, float] = {}
    with mock.patch.object(device, "launch", in_pieces):
        yield means
    means |= {name: statistics.mean(each) for name, each in counts.items()}


def _piece(program: Program, start: int, end: int) -> Program:
    launches = {
        target: tuple(replace(launch, op=launch.op - start) for launch in every if start <= launch.op < end)
        for target, every in program.launches.items()
    }
    return replace(program, name=f"{program.name}/{start}", ops=program.ops[start:end], launches=launches)
