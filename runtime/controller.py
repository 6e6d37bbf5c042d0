"""Chooses the width of each round. Pure: no clock, no device and no randomness."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

from recipec.runtime.round_costs import RoundCosts
from recipec.runtime.survival import Survival

EXPLORATION_SHARE = 0.01  # of each round's worth is set aside to pay for probes
EXPLORATION_CAP = 2.0  # rounds' worth that can be saved up, and the opening balance
_NEAR_TIE = 0.05  # widths within about this share of the best rate are equally worth a probe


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


class _Probe(NamedTuple):
    batch: int
    width: int
    deadline: int  # the last round that it can be
    usual_tokens: float  # what the best width was expected to emit
    usual_cost: float


class Adaptive:
    """The width with the most expected tokens per second, and now and then a probe of another, if it can be paid for.

    `widths` are those compiled at each batch capacity. `lag` is the number of rounds in flight when `choose` is called.
    """

    def __init__(self, widths: Mapping[int, Sequence[int]], lag: int) -> None:
        self._lag = lag
        self._survival = Survival(lag)
        self._costs = {batch: RoundCosts(compiled) for batch, compiled in widths.items()}
        self._last_run = {batch: dict.fromkeys(compiled, 0) for batch, compiled in widths.items()}
        self._now = 0  # rounds observed
        self._balance = EXPLORATION_CAP
        self._probe: _Probe | None = None

    def choose(self, batch: int, requests: Sequence[int]) -> int:
        costs = self._costs[batch]
        offering, accepted = self._survival.forecast(requests)
        if not offering:
            return 1
        fill = offering / len(requests)
        tokens = list(accumulate(accepted, initial=len(requests)))  # by number of drafts
        rates = {width: tokens[width - 1] / costs.cost(width, fill) for width in costs.widths}
        best = max(rates, key=rates.__getitem__)
        if best not in costs.measured:
            # Its cost is a guess, which holds only until there are rounds to measure it against.
            return best if costs.can_measure(best) else max(costs.measured, key=rates.__getitem__)
        if self._balance > 0 and self._probe is None and len(rates) > 1:
            width = self._most_overdue(batch, rates, best)
            if costs.can_measure(width):
                self._probe = _Probe(batch, width, self._now + self._lag + 1, tokens[best - 1], costs.cost(best, fill))
                return width
        return best

    def observe(self, batch: int, width: int, seconds: float, outcomes: Sequence[Outcome]) -> None:
        if not outcomes:
            return
        self._now += 1
        offered, tokens = 0, len(outcomes)
        for outcome in outcomes:
            self._survival.observe(self._now, outcome.request, outcome.offered, outcome.accepted, outcome.next_match)
            offered += outcome.offered
            tokens += outcome.accepted
        fill = offered / (len(outcomes) * (width - 1)) if offered else 0.0
        if seconds > 0:
            self._costs[batch].observe(self._now, width, fill, seconds)
        self._last_run[batch][width if offered else 1] = self._now
        self._settle(batch, width, fill, tokens)

    def admit(self, request: int, next_match: int) -> None:
        self._survival.admit(request, next_match)

    def forget(self, request: int) -> None:
        self._survival.forget(request)

    def _most_overdue(self, batch: int, rates: Mapping[int, float], best: int) -> int:
        """The width that has waited longest, where a close rival's wait counts for much more than a distant one's."""
        last_run = self._last_run[batch]

        def urgency(width: int) -> float:
            return (self._now - last_run[width]) / (1 - rates[width] / rates[best] + _NEAR_TIE) ** 2

        return max((width for width in rates if width != best), key=urgency)

    def _settle(self, batch: int, width: int, fill: float, tokens: int) -> None:
        """A probe pays for what it really lost, so one that wins pays for the next."""
        self._balance += EXPLORATION_SHARE
        if probe := self._probe:
            if (probe.batch, probe.width) == (batch, width):
                self._balance += tokens / probe.usual_tokens - self._costs[batch].cost(width, fill) / probe.usual_cost
                self._probe = None
            elif self._now >= probe.deadline:  # its requests ended before it ran
                self._probe = None
        self._balance = min(self._balance, EXPLORATION_CAP)
