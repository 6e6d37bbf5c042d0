"""Ops that take a second matmul into their launch. Neither of the two reads what the other writes."""

from collections.abc import Mapping
from typing import Any, TypeVar

from recipec.ops.matmul import fused
from recipec.ops.matmul.linear import linear
from recipec.ops.registry import OPS, F, op_with
from recipec.schema.program import Op

SIDE = "side_"  # before each operand and attribute of the second matmul, which is a `linear`

T = TypeVar("T")


def as_side(arguments: Mapping[str, T]) -> dict[str, T]:
    return {SIDE + name: value for name, value in arguments.items()}


def with_side(function: F) -> F:
    """Lets an op take those operands."""
    OPS[function.__name__].access.update(as_side(OPS["linear"].access))
    return function


def parted(arguments: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Returns the op's own arguments, and those of the second matmul under their names in `linear`."""
    own = {name: value for name, value in arguments.items() if not name.startswith(SIDE)}
    return own, {name.removeprefix(SIDE): value for name, value in arguments.items() if name not in own}


def parts_of(whole: Op) -> list[Op]:
    """The op without any second matmul, and then that matmul."""
    parts = zip(
        (whole.name, "linear"), parted(whole.reads), parted(whole.writes), parted(whole.attributes), strict=True
    )
    return [Op(name, whole.phase, reads, writes, attributes) for name, reads, writes, attributes in parts if reads]


@with_side
@op_with([linear, *(own.function for own in fused.PROLOGUES + fused.EPILOGUES)])
def linear_pair(**arguments: Any) -> None:
    """Two of `linear`."""
    for part in parted(arguments):
        linear(**part)
