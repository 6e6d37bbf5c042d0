"""Chooses the width of each round. Pure: no clock, no device and no randomness."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Outcome:
    """What one round did for one request, as in `records.Completion`."""

    request: int
    offered: int  # may be below width - 1
    accepted: int
    next_match: int


class Controller(Protocol):
    def choose(self, batch: int, requests: Sequence[int]) -> int:
        """A width that is compiled at this batch capacity."""

    def observe(self, batch: int, width: int, seconds: float, outcomes: Sequence[Outcome]) -> None:
        """A round has completed. Rounds are observed in the order in which they were chosen."""

    def admit(self, request: int, next_match: int) -> None:
        """The request's prefill has completed. `choose` may name it before this."""

    def forget(self, request: int) -> None:
        """The request has ended."""


class FixedWidth:
    """One width at each batch capacity where it is compiled, and 1 elsewhere."""

    def __init__(self, widths: Mapping[int, Sequence[int]], width: int) -> None:
        self._widths = {batch: width if width in compiled else 1 for batch, compiled in widths.items()}

    def choose(self, batch: int, requests: Sequence[int]) -> int:
        return self._widths[batch]

    def observe(self, batch: int, width: int, seconds: float, outcomes: Sequence[Outcome]) -> None:
        """A fixed policy learns nothing."""

    def admit(self, request: int, next_match: int) -> None:
        """It keeps nothing about a request."""

    def forget(self, request: int) -> None:
        """So it has nothing to drop."""
