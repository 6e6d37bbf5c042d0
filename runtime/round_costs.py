"""What each width costs at one batch capacity, relative to the others.

Seconds drift with the context and the machine's load, but they drift for all widths together. So a round is only ever
compared with the few rounds just before it.
"""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low

_WINDOW = 6  # rounds with which a new one is compared
_REFERENCES = 3  # of them must have other, measured widths: the fewest whose median drops an outlier
_STALE_ROUNDS = 32  # after this many rounds at other capacities, the window is too old to compare with
_SAMPLES = 7  # kept for each width
_MIN_SAMPLES = 2  # a graph's first replay can be many times slower than its second


class RoundCosts:
    """`fill` is the share of a round's draft rows that held drafts. The others are padding, which is free."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = sorted(widths)
        self.measured = {1: 1.0}  # the cost of a full round, in rounds of width 1
        self._full = dict.fromkeys(self.widths, 1.0)  # the same for every width, with guesses in the gaps
        self._samples: dict[int, deque[tuple[float, float]]] = {width: deque(maxlen=_SAMPLES) for width in widths}
        self._window: deque[tuple[int, float, float]] = deque(maxlen=_WINDOW)  # width, fill, seconds
        self._updated = 0

    def cost(self, width: int, fill: float) -> float:
        return 1 + fill * (self._full[width] - 1)

    def can_measure(self, width: int) -> bool:
        return len(self._references(width)) >= _REFERENCES

    def observe(self, now: int, width: int, fill: float, seconds: float) -> None:
        if now - self._updated > _STALE_ROUNDS:
            self._window.clear()
        self._updated = now
        if not fill:
            width, fill = 1, 1.0
        references = self._references(width)
        if len(references) >= _REFERENCES:
            unit = median_low([taken / self.cost(other, filled) for other, filled, taken in references])
            self._add_sample(width, 1 + (seconds / unit - 1) / fill, fill)
        self._window.append((width, fill, seconds))

    def _references(self, width: int) -> list[tuple[int, float, float]]:
        return [earlier for earlier in self._window if earlier[0] != width and earlier[0] in self.measured]

    def _add_sample(self, width: int, cost: float, fill: float) -> None:
        samples = self._samples[width]
        samples.append((cost, fill))
        if len(samples) < _MIN_SAMPLES:
            return
        # The lower median, weighted by fill: a nearly empty round says little of what a full one costs.
        remaining = sum(weight for _, weight in samples) / 2
        for value, weight in sorted(samples):
            remaining -= weight
            if remaining <= 0:
                self.measured[width] = value
                break
        if self.measured[1] != 1:
            self._rescale(self.measured[1])
        self._fill_gaps()

    def _rescale(self, step: float) -> None:
        """Width 1 is the unit, so finding it dearer means that all the others are cheaper."""
        self.measured = {width: cost / step for width, cost in self.measured.items()}
        for width, samples in self._samples.items():
            self._samples[width] = deque([(cost / step, fill) for cost, fill in samples], _SAMPLES)

    def _fill_gaps(self) -> None:
        """A straight line between measured widths. Beyond the last it is flat, so that a wider one gets its turn."""
        known = [(width, max(cost, 1.0)) for width, cost in sorted(self.measured.items())]
        self._full = dict.fromkeys(self.widths, known[-1][1])
        for (low, low_cost), (high, high_cost) in pairwise(known):
            for width in range(low, high):
                self._full[width] = low_cost + (high_cost - low_cost) * (width - low) / (high - low)
