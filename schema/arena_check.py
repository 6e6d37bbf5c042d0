"""Checks a program's arena plan from what its ops read and write, and shares no code with the planner."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from recipec.schema.buffers import ALIGNMENT, Buffer, aligned
from recipec.schema.program import Op, Program


class Life(NamedTuple):
    buffer: Buffer
    first: int  # op indices, both included
    last: int


def arena_faults(program: Program) -> list[str]:
    """Everything that is wrong with the places of the program's own buffers. Empty if the plan is sound."""
    lives = scratch_lives(program)
    return [
        *_placement_faults(program),
        *_first_use_faults(program, lives),
        *_live_overlaps(lives),
        *overlap_faults(buffer for buffer in program.buffers if buffer.arena == "results"),
        *_workspace_faults(program, lives),
        *_launch_faults(program),
    ]


def live_peak(program: Program) -> int:
    """The largest sum of live scratch bytes, which no plan can go below."""
    changes = [0] * (len(program.ops) + 1)
    for buffer, first, last in scratch_lives(program):
        changes[first] += aligned(buffer.size)
        changes[last + 1] -= aligned(buffer.size)
    return max(accumulate(changes))


def overlap_faults(buffers: Iterable[Buffer]) -> Iterator[str]:
    """For buffers that are all live at once."""
    furthest: dict[str, Buffer] = {}
    for buffer in sorted(buffers, key=lambda buffer: buffer.offset):
        before = furthest.get(buffer.arena)
        if before and buffer.offset < before.end:
            yield _overlap(before, buffer)
        if not before or buffer.end > before.end:
            furthest[buffer.arena] = buffer


def alignment_faults(buffers: Iterable[Buffer]) -> Iterator[str]:
    for buffer in buffers:
        if buffer.offset % ALIGNMENT:
            yield f"buffer {buffer.name} starts at byte {buffer.offset}, which is not a multiple of {ALIGNMENT}"


def named_by(op: Op) -> set[str]:
    # Not `op.buffers`, in which a parameter that stands in two of the maps would hide one of its buffers.
    return {*op.reads.values(), *op.writes.values(), *op.workspace.values()}


def scratch_lives(program: Program) -> list[Life]:
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for index, op in enumerate(program.ops):
        for name in named_by(op):
            first.setdefault(name, index)
            last[name] = index
    return [
        Life(buffer, first[buffer.name], last[buffer.name])
        for buffer in program.buffers
        if buffer.arena == "scratch" and buffer.name in first
    ]


def _placement_faults(program: Program) -> Iterator[str]:
    seen = set()
    for buffer in program.buffers:
        if buffer.name in seen:
            yield f"buffer {buffer.name} is declared twice"
        seen.add(buffer.name)
        if (buffer.kind, buffer.arena) not in (("scratch", "scratch"), ("output", "results")):
            yield f"{buffer.kind} buffer {buffer.name} cannot lie in a program's part of the {buffer.arena} arena"
    yield from alignment_faults(program.buffers)


def _first_use_faults(program: Program, lives: list[Life]) -> Iterator[str]:
    for buffer, first, _ in lives:
        op = program.ops[first]
        if buffer.name in op.reads.values():
            yield f"op {first} ({op.name}) reads scratch buffer {buffer.name} before any op has written it"


def _live_overlaps(lives: list[Life]) -> Iterator[str]:
    """A sweep through time. The live buffers are kept disjoint and in order, so only two neighbours can collide."""
    # Within one op, births come before deaths: an op's input and output are live together.
    events = sorted(
        event for index, life in enumerate(lives) for event in ((life.first, False, index), (life.last, True, index))
    )
    live: list[Buffer] = []
    for op, dies, index in events:
        buffer = lives[index].buffer
        place = bisect_left(live, buffer.offset, key=lambda other: other.offset)
        if dies:
            if place < len(live) and live[place] is buffer:
                del live[place]
        elif place > 0 and live[place - 1].end > buffer.offset:
            yield f"{_overlap(live[place - 1], buffer)}, and both are live at op {op}"
        elif place < len(live) and live[place].offset < buffer.end:
            yield f"{_overlap(live[place], buffer)}, and both are live at op {op}"
        else:
            live.insert(place, buffer)


def _overlap(one: Buffer, other: Buffer) -> str:
    start, end = max(one.offset, other.offset), min(one.end, other.end)
    return f"buffers {one.name} and {other.name} share bytes {start} to {end} of the {one.arena} arena"


def _workspace_faults(program: Program, lives: list[Life]) -> Iterator[str]:
    private = {buffer.name for buffer, first, last in lives if first == last}
    shared = {buffer.name for buffer, _, _ in lives} - private
    for index, op in enumerate(program.ops):
        for name in op.workspace.values():
            if name not in private:
                reason = "another op names it too" if name in shared else "it is not in the scratch arena"
                yield f"op {index} ({op.name}) has {name} as its workspace, but {reason}"


def _launch_faults(program: Program) -> Iterator[str]:
    """Lifetimes are counted in ops, so they hold for kernels only if launches keep to their ops' buffers and order."""
    allowed = [named_by(op) for op in program.ops]
    for target, launches in program.launches.items():
        previous = 0
        for index, launch in enumerate(launches):
            if launch.op >= len(allowed):
                yield f"{target} launch {index} belongs to op {launch.op}, but there are {len(allowed)} ops"
                continue
            if launch.op < previous:
                yield f"{target} launch {index} belongs to op {launch.op}, but follows a launch of op {previous}"
            previous = launch.op
            for argument in launch.arguments:
                if isinstance(argument, str) and argument not in allowed[launch.op]:
                    owner = f"op {launch.op} ({program.ops[launch.op].name})"
                    yield f"{target} launch {index} names {argument}, which is not a buffer of its {owner}"
