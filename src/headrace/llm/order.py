"""The order in which a run draws its rows: from each source by its weight, and by difficulty.

The draws form one endless sequence, which follows from the seed alone. A group takes the draw at
its id plus the number of draws that were skipped before it, so without `llm.draw_by_difficulty`
there is nothing to save. With it, the buffer's thread draws while the main thread saves, under
`_lock`.
"""

import base64
import heapq
import math
import threading
import zlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.core.schedule import Outcome
from headrace.core.types import Group
from headrace.llm.tasks import Stream

_TIES_TO_SKIP = 2
_RETRY_EVERY = 10  # epochs


class Draw(NamedTuple):
    """One row, drawn in one of its source's own epochs."""

    source: str
    row: int
    epoch: int


class Mix:
    """Interleaves sources evenly. The `k`th draw of one with the weight `w` is at (k + 1/2) / w."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._names = list(weights)
        self._weights = [Fraction(str(weight)) for weight in weights.values()]

    def at(self, position: int) -> tuple[str, int]:
        """Return the source of a draw, and how many draws that source had before it."""
        counts, source = self._before(position)
        return self._names[source], counts[source]

    def counts(self, position: int) -> dict[str, int]:
        """Return how many of the draws before this one are each source's."""
        return dict(zip(self._names, self._before(position)[0], strict=True))

    def _before(self, position: int) -> tuple[list[int], int]:
        if len(weights := self._weights) == 1:
            return [position], 0
        half = Fraction(1, 2)
        # Rounding adds under one draw for each source, so this time is surely not too late.
        time = max(position - len(weights), 0) / sum(weights)
        counts = [math.ceil(time * weight - half) for weight in weights]
        due = [((counts[at] + half) / weight, at) for at, weight in enumerate(weights)]
        heapq.heapify(due)
        for _ in range(position - sum(counts)):
            counts[at := due[0][1]] += 1
            heapq.heapreplace(due, ((counts[at] + half) / weights[at], at))
        return counts, due[0][1]


class RowOrder:
    """Gives each group its row. Every source is shuffled anew for each of its own epochs."""

    def __init__(
        self,
        rows: Mapping[str, NDArray[np.int64]],
        weights: Mapping[str, float],
        seed: int,
        *,
        by_difficulty: bool,
        max_staleness: int,
        state: Mapping[str, Any],
    ) -> None:
        """`state` is what `state()` returned, or empty."""
        self._rows, self._mix, self._seed = rows, Mix(weights), seed
        self._by_difficulty, self._max_staleness = by_difficulty, max_staleness
        self._shuffled: dict[str, tuple[int, NDArray[np.int64]]] = {}
        self._lock, self._steps = threading.Lock(), 0
        self._skipped: int = state.get("skipped", 0)
        self._open = {int(group): (at, 0) for group, at in state.get("open", {}).items()}
        """For each group that has not ended, its draw's position, and the step when it began."""
        self._ties = {name: np.zeros(own.max() + 1, np.uint8) for name, own in rows.items()}
        """For each row, how many of its latest groups in a row gave no gradient."""
        for name, packed in state.get("ties", {}).items() if by_difficulty else ():
            self._ties[name][:] = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8)

    def draw(self, group: int) -> Draw:
        with self._lock:
            if group in self._open:
                position = self._open[group][0]
            else:
                while self._is_skipped(self._at(position := group + self._skipped)):
                    self._skipped += 1
            if self._by_difficulty:
                self._open[group] = position, self._steps
            return self._at(position)

    def end_step(self, groups: Sequence[Group]) -> None:
        """Note which of the rows of the groups that ended in a step gave a gradient."""
        with self._lock:
            self._steps += 1
            for group in groups:
                self._open.pop(group.id, None)
                if self._by_difficulty and group.outcome is not Outcome.FAILED:
                    ties, row = self._ties[group.source], int(group.about["row"])
                    is_tied = group.outcome is Outcome.ZERO_VARIANCE
                    ties[row] = min(ties[row] + 1, _TIES_TO_SKIP) if is_tied else 0
            # A group's deadline runs from its first token, which may itself come that late.
            oldest = self._steps - 2 * self._max_staleness - 1
            self._open = {group: at for group, at in self._open.items() if at[1] >= oldest}

    def epoch(self, group: int) -> int:
        """Return the number of times that every source has been gone through before a group."""
        with self._lock:
            counts = self._mix.counts(self._open.get(group, (group + self._skipped,))[0])
        return min(count // len(self._rows[source]) for source, count in counts.items())

    def rarely_drawn(self, source: str) -> int:
        return int(np.count_nonzero(self._ties[source] >= _TIES_TO_SKIP))

    def state(self) -> dict[str, Any]:
        with self._lock:
            if not (self._by_difficulty or self._skipped):
                return {}
            packed = {name: zlib.compress(ties.tobytes()) for name, ties in self._ties.items()}
            return {
                "skipped": self._skipped,
                "open": {str(group): position for group, (position, _) in self._open.items()},
                "ties": {name: base64.b64encode(data).decode() for name, data in packed.items()},
            }

    def _at(self, position: int) -> Draw:
        source, count = self._mix.at(position)
        epoch, place = divmod(count, len(self._rows[source]))
        if self._shuffled.get(source, (None,))[0] != epoch:
            key = [self._seed, Stream.SHUFFLE, epoch, *source.encode()]
            order = np.random.default_rng(key).permutation(self._rows[source])
            self._shuffled[source] = epoch, order
        return Draw(source, int(self._shuffled[source][1][place]), epoch)

    def _is_skipped(self, draw: Draw) -> bool:
        """The rows' retries are staggered, so that every epoch has a tenth of them."""
        is_retried = (draw.epoch + draw.row) % _RETRY_EVERY == 0
        return self._ties[draw.source][draw.row] >= _TIES_TO_SKIP and not is_retried
