"""One metric over a run's steps, and whether it has changed by more than its noise."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

_MOST_BINS, _UNMERGED = 288, 32  # the first steps stay apart, since much happens in them
_NOISE_STEPS = 10
# Training wanders, so steps that are far apart are not independent samples of one level.
_MOST_INDEPENDENT_STEPS = 100


class Steps(NamedTuple):
    """A range of steps, with both its ends."""

    first: int
    last: int

    def __str__(self) -> str:
        one = self.first == self.last
        return f"step {self.first}" if one else f"steps {self.first} to {self.last}"


@dataclass(frozen=True)
class Change:
    """The difference between two means. Each comparison is false if either mean is missing."""

    before: float
    after: float
    error: float
    """The standard error of the difference."""

    @property
    def size(self) -> float:
        return self.after - self.before

    def rose(self, errors: float = 3) -> bool:
        return self.size > errors * self.error

    def fell(self, errors: float = 3) -> bool:
        return self.size < -errors * self.error

    def __str__(self) -> str:
        return f"from {number(self.before)} to {number(self.after)}"


@dataclass(slots=True)
class _Bin:
    first: int
    steps: int
    total: float
    jitter: float
    """The sum of half the squared differences from one step to the next, which a trend spares."""
    variance: float

    def merge(self, later: "_Bin") -> "_Bin":
        self.steps += later.steps
        self.total += later.total
        self.jitter += later.jitter
        self.variance += later.variance
        return self


class Series:
    """A metric's values, in a bounded number of bins."""

    def __init__(self) -> None:
        self._bins: list[_Bin] = []
        self._width, self._last = 1, math.nan

    def __bool__(self) -> bool:
        return bool(self._bins)

    def add(self, step: int, value: float, variance: float = 0.0) -> None:
        """Add a step. `variance` is the least that sampling alone gives to its value."""
        bins, difference = self._bins, value - self._last if self._bins else 0.0
        new, self._last = _Bin(step, 1, value, difference * difference / 2, variance), value
        if bins and bins[-1].steps < self._width:
            bins[-1].merge(new)
            return
        if len(bins) == _MOST_BINS:
            bins[_UNMERGED:] = map(_Bin.merge, bins[_UNMERGED::2], bins[_UNMERGED + 1 :: 2])
            self._width *= 2
        bins.append(new)

    def mean(self, steps: Steps) -> float:
        """Return the mean over these steps, or NaN if none of them has a value."""
        bins = self._within(steps)
        return sum(b.total for b in bins) / sum(b.steps for b in bins) if bins else math.nan

    def change(self, early: Steps, late: Steps) -> Change:
        error = math.sqrt(self._squared_error(early) + self._squared_error(late))
        return Change(self.mean(early), self.mean(late), error)

    def first_steps(self, count: int) -> Steps:
        """Return the range that starts at the first value."""
        first = self._bins[0].first if self._bins else 1
        return Steps(first, first + count - 1)

    def peak(self, width: int, before: int) -> Steps:
        """Return the `width` consecutive steps with the highest mean that end before a step."""
        starts = [b.first for b in self._bins if b.first + width <= before]
        ranges = [Steps(first, first + width - 1) for first in starts[:: len(starts) // 40 + 1]]
        return max(ranges, key=self.mean, default=self.first_steps(width))

    def onset(self, change: Change, since: int = 0) -> int:
        """Return the step from which the values stay past a quarter of this change."""
        return self.crossing(change.before + change.size / 4, upward=change.size > 0, since=since)

    def crossing(self, level: float, *, upward: bool, since: int = 0) -> int:
        """Return the step that best splits the values into those short of a level and past it."""
        bins, sign = [b for b in self._bins if b.first >= since], 1 if upward else -1
        sums = list(accumulate((sign * (b.total - level * b.steps) for b in bins[:-1]), initial=0))
        return bins[sums.index(min(sums))].first if bins else since

    def _within(self, steps: Steps) -> list[_Bin]:
        return [b for b in self._bins if steps.first <= b.first <= steps.last]

    def _squared_error(self, steps: Steps) -> float:
        if not (count := sum(b.steps for b in self._within(steps))):
            return math.nan
        extra = max(_NOISE_STEPS - count, 0)
        near = self._within(Steps(steps.first - extra, steps.last + extra))
        noise = max(sum(b.jitter for b in near), sum(b.variance for b in near))
        return noise / sum(b.steps for b in near) / min(count, _MOST_INDEPENDENT_STEPS)


def number(value: float) -> str:
    """Write a number with three significant digits, and an exponent only if it is extreme."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
