"""Telling a spike in the gradient's norm from its usual variation."""

import math
import statistics
from collections import deque

_WINDOW, _FEWEST = 50, 8
_FACTOR, _EARLY_FACTOR = 10, 100


class SpikeDetector:
    """Follows a run's gradient norms.

    A norm is a spike if it is not finite, or if it is far above the median of the recent ones and
    at least twice the largest of them. Steps with no gradient are left out.
    """

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_WINDOW)

    @property
    def usual(self) -> float:
        """The median of the recent norms, or NaN if there are none."""
        return statistics.median(self._recent) if self._recent else math.nan

    def is_spike(self, norm: float) -> bool:
        if not math.isfinite(norm):
            return True
        recent = self._recent
        factor = _FACTOR if len(recent) >= _FEWEST else _EARLY_FACTOR
        return len(recent) >= 2 and norm >= 2 * max(recent) and norm >= factor * self.usual

    def add(self, norm: float) -> None:
        """Add a norm to the recent ones. A spike counts too, so a lasting rise is reported once."""
        if norm > 0 and math.isfinite(norm):
            self._recent.append(norm)
