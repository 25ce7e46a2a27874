"""A run's metrics as curves, in memory that does not grow with the run's length."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from headrace.core.types import with_gradient
from headrace.telemetry.events import Record
from headrace.telemetry.jsonl import is_number

WITH_GRADIENT = "groups/with_gradient"
"""A curve that is derived from the counts of groups, and is not itself a metric."""
_METRICS = frozenset({
    "reward/mean", "reward/correct", "eval/reward_mean", "eval/accuracy",
    "completion/length_mean", "episode/length_mean", "eval/length_mean",
    "completion/truncation_rate", "eval/truncation_rate",
    "policy/loss", "eval/loss", "policy/teacher_kl",
    "policy/entropy", "policy/kl", "policy/approx_kl", "policy/grad_norm", "policy/clipfrac",
    "policy/logprob_gap", "async/gen_buffer_qsize_at_wait_start", "async/gen_buffer_maxsize",
    "async/staleness_max", "async/staleness_mean", "async/keep_rate", "timing/step", WITH_GRADIENT,
    "policy/explained_variance", "eval/win_rate", "eval/draw_rate", "eval/loss_rate",
})  # fmt: skip
# The metrics that users name: those of each reward, of a reward's own numbers, of an episode's
# info, of each set and of each source.
_NAMED = re.compile(
    r"(?:eval/)?rewards/(?:(?P<rewards>[^/]+)|(?P<numbers>.+))"
    r"|(?:eval/)?info/(?P<infos>.+)"
    r"|eval/(?P<sets>[^/]+)/(?:accuracy|loss)"
    r"|sources/(?P<sources>[^/]+)/(?:reward/mean|policy/loss|groups/with_gradient)",
    re.DOTALL,
)
_MOST_NAMES = 12  # of each of those kinds


@dataclass(slots=True)
class Bin:
    """The values of a metric over neighbouring steps."""

    step: float
    """The last of those steps."""
    total: float
    low: float
    high: float
    count: int = 1

    @property
    def mean(self) -> float:
        return self.total / self.count

    def merged(self, other: "Bin") -> "Bin":
        step, total = max(self.step, other.step), self.total + other.total
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Bin(step, total, low, high, self.count + other.count)


class Curve:
    """A metric's values in at most `limit` bins, each of which keeps its extremes.

    Every bin spans `width` steps. That is a power of two, so the bins of two curves can be aligned.
    """

    def __init__(self, limit: int = 1000) -> None:
        self._limit, self.width = limit, 1
        self._bins: dict[int, Bin] = {}

    def add(self, step: float, value: float) -> None:
        _put(self._bins, Bin(step, value, value, value), self.width)
        while len(self._bins) > self._limit:
            self.width *= 2
            self._bins = self.bins(self.width)

    def bins(self, width: int) -> dict[int, Bin]:
        """Return the bins by position, merged to `width`, which is a multiple of `self.width`."""
        merged: dict[int, Bin] = {}
        for _, each in sorted(self._bins.items()):
            _put(merged, each, width)
        return merged

    @property
    def steps(self) -> list[float]:
        return sorted(each.step for each in self._bins.values())


def _put(bins: dict[int, Bin], new: Bin, width: int) -> None:
    position = math.ceil(new.step / width)  # step 0, before any training, keeps a bin of its own
    bins[position] = bins[position].merged(new) if position in bins else new


class Curves:
    """The curves that a report draws. Takes each line of `metrics.jsonl` through `add`."""

    def __init__(self) -> None:
        self.by_metric: defaultdict[str, Curve] = defaultdict(Curve)
        """An interval's ends have the suffixes `_low` and `_high`, as in `metrics.jsonl`."""
        self.names: dict[str, list[str]] = {kind: [] for kind in _NAMED.groupindex}
        """The held-out sets, sources, rewards and rewards' own numbers that have curves."""
        self.has_more_names = False
        self.nonfinite = Curve(100)
        """Has a value at each step whose gradient was not finite."""
        self._skipped_updates = 0.0

    def add(self, metrics: Record) -> None:
        numbers = {name: value for name, value in metrics.items() if is_number(value)}
        step = numbers["step"]
        if (share := with_gradient(numbers)) is not None:
            numbers[WITH_GRADIENT] = share
        # A parallel evaluation is logged some steps after the one whose weights it measured.
        version = numbers.get("eval/version", step)
        for name, value in numbers.items():
            if name in self.by_metric or self._admit(name):
                self.by_metric[name].add(version if name.startswith("eval/") else step, value)
        skipped = numbers.get("policy/skipped_updates", self._skipped_updates)
        has_no_norm = "policy/grad_norm" in metrics and "policy/grad_norm" not in numbers
        if has_no_norm or skipped > self._skipped_updates:
            self.nonfinite.add(step, 1)
        self._skipped_updates = skipped

    def _admit(self, metric: str) -> bool:
        """Return whether a metric gets a curve, and note the user's name in it."""
        is_builtin, named = _classified(metric)
        if not named:
            return is_builtin
        kind, name = named
        if name not in (names := self.names[kind]):
            if len(names) == _MOST_NAMES:
                self.has_more_names = True
                return False
            names.append(name)
        return True


@lru_cache(maxsize=1024)
def _classified(metric: str) -> tuple[bool, tuple[str, str] | None]:
    """Return whether a metric is always drawn, or else the kind of name in it, and that name."""
    estimate = metric.removesuffix("_low").removesuffix("_high")
    if named := _NAMED.fullmatch(metric) or _NAMED.fullmatch(estimate):
        kind = str(named.lastgroup)
        return False, (kind, named[kind])
    return estimate in _METRICS, None


def aligned(curves: Collection[Curve], limit: int) -> list[list[Bin]]:
    """Merge curves to one width, and return the bins that they have at up to `limit` positions."""
    width = max(curve.width for curve in curves)
    while True:
        positions = defaultdict(list)
        for curve in curves:
            for position, each in curve.bins(width).items():
                positions[position].append(each)
        if len(positions) <= limit:
            return [positions[position] for position in sorted(positions)]
        width *= 2
