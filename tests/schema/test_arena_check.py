import random
from dataclasses import replace
from itertools import combinations

import pytest

from recipec.schema.arena_check import arena_faults, live_peak, overlap_faults
from recipec.schema.buffers import Buffer, aligned
from recipec.schema.program import Launch, Op, Program


def scratch(name: str, offset: int, size: int = 256) -> Buffer:
    return Buffer(name, "scratch", "scratch", "int32", (size // 4,), offset)


def result(name: str, offset: int, size: int = 256) -> Buffer:
    return replace(scratch(name, offset, size), kind="output", arena="results")


def op(reads: str, writes: str, workspace: str = "") -> Op:
    """Each letter is a buffer."""
    maps = [{name: name for name in names} for names in (reads, writes, workspace)]
    return Op("step", "verify", maps[0], maps[1], workspace=maps[2])


def launch(index: int, *arguments: str | int) -> Launch:
    return Launch(index, "kernel", (1, 1, 1), arguments, dependent=False)


# w, which the manifest would hold, -> a -> b -> c -> r. The first and third share their bytes.
CHAIN = Program(
    "chain",
    (scratch("a", 0), scratch("b", 256), scratch("c", 0), result("r", 0)),
    (op("w", "a"), op("a", "b"), op("b", "c"), op("c", "r")),
)


def with_buffer(buffer: Buffer) -> Program:
    return replace(CHAIN, buffers=(*(other for other in CHAIN.buffers if other.name != buffer.name), buffer))


def with_op(index: int, changed: Op, program: Program = CHAIN) -> Program:
    return replace(program, ops=(*program.ops[:index], changed, *program.ops[index + 1 :]))


def with_launches(*launches: Launch) -> Program:
    return replace(CHAIN, launches={"sm_90": launches})


@pytest.mark.parametrize(
    "program",
    [
        CHAIN,
        Program("empty", (), ()),
        with_op(2, op("b", "bc")),
        with_buffer(scratch("unused", 0)),
        with_op(0, op("w", "a", "k"), with_buffer(scratch("k", 256))),
        with_launches(launch(0, "w", "a", 7), launch(1, "a"), launch(1, "b")),
    ],
    ids=["reuse", "empty", "in place", "unused", "workspace", "launches"],
)
def test_sound_plans_pass(program: Program) -> None:
    assert arena_faults(program) == []


FAULTS = {
    "a and b share bytes 0 to 256": with_buffer(scratch("b", 0)),
    "b and c share bytes 256 to 260": with_buffer(scratch("c", 0, 260)),
    "a and c share bytes 0 to 256 of the scratch arena, and both are live at op 2": with_op(3, op("ac", "r")),
    "b and k share": with_op(2, op("b", "c", "k"), with_buffer(scratch("k", 256))),
    "r and s share bytes 0 to 256 of the results arena": with_buffer(result("s", 0)),
    "op 0 (step) reads scratch buffer a before": with_op(0, op("a", "a")),
    "op 1 (step) reads scratch buffer k before": with_op(1, op("ak", "b"), with_buffer(scratch("k", 512))),
    "state buffer b cannot lie": with_buffer(replace(scratch("b", 256), kind="state")),
    "output buffer b cannot lie": with_buffer(replace(scratch("b", 256), kind="output")),
    "scratch buffer r cannot lie": with_buffer(replace(result("r", 0), kind="scratch")),
    "b starts at byte 260": with_buffer(scratch("b", 260)),
    "r is declared twice": replace(CHAIN, buffers=(*CHAIN.buffers, result("r", 256))),
    "has w as its workspace, but it is not in the scratch arena": with_op(1, op("a", "b", "w")),
    "has b as its workspace, but another op names it too": with_op(1, op("a", "", "b")),
    "launch 0 names c, which is not a buffer of its op 1": with_launches(launch(1, "a", "c")),
    "launch 0 belongs to op 4, but there are 4 ops": with_launches(launch(4)),
    "launch 1 belongs to op 0, but follows a launch of op 1": with_launches(launch(1), launch(0)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message: str) -> None:
    assert message in arena_faults(FAULTS[message])[0]


def test_one_parameter_cannot_hide_a_buffer() -> None:
    program = with_op(3, Op("step", "verify", {"x": "a", "y": "c"}, {"x": "r"}))
    assert "a and c share" in arena_faults(program)[0]


def test_a_long_buffer_overlaps_all_that_it_covers() -> None:
    assert len(list(overlap_faults([result("a", 0, 1024), result("b", 256), result("c", 768), result("d", 1024)]))) == 2


def test_the_sweep_agrees_with_comparing_every_pair() -> None:
    rng, sound = random.Random(0), 0
    for _ in range(500):
        buffers = [scratch(name, 256 * rng.randrange(24), rng.choice((4, 256, 260, 1024))) for name in "abcde"]
        lives = {buffer.name: sorted(rng.choices(range(8), k=2)) for buffer in buffers}
        ops = [op("", "".join(name for name, life in lives.items() if index in life)) for index in range(8)]
        program = Program("random", tuple(buffers), tuple(ops))
        live = [[each for each in buffers if lives[each.name][0] <= now <= lives[each.name][1]] for now in range(8)]
        collides = any(a.offset < b.end and b.offset < a.end for group in live for a, b in combinations(group, 2))
        assert bool(arena_faults(program)) == collides
        assert live_peak(program) == max(sum(aligned(buffer.size) for buffer in group) for group in live)
        sound += not collides
    assert 100 < sound < 400
