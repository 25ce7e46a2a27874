"""How the held-out score has changed since the first evaluation."""

import math
from dataclasses import dataclass

from headrace.analysis.intervals import Z_95
from headrace.analysis.learning.history import History
from headrace.analysis.learning.series import Change, number
from headrace.core.types import Metrics

_ACCURACY, _REWARD = "eval/accuracy", "eval/reward_mean"


@dataclass(frozen=True)
class HeldOutChange(Change):
    """A change between two evaluations."""

    name: str
    first_step: int
    last_step: int
    is_paired: bool = False
    centre: float = math.nan
    """The middle of the change's 95% interval."""

    def rose(self, errors: float = Z_95) -> bool:
        return self.centre > errors * self.error

    def fell(self, errors: float = 3) -> bool:
        return self.centre < -errors * self.error

    @property
    def highest(self) -> float:
        return self.centre + Z_95 * self.error

    def describe(self) -> str:
        low, paired = self.centre - Z_95 * self.error, ", on paired rows" if self.is_paired else ""
        return (
            f"held-out {self.name} went {self} between steps {self.first_step} and "
            f"{self.last_step} (95% interval of the change: {number(low)} to "
            f"{number(self.highest)}{paired})"
        )


def accuracy_change(history: History, since: str = "first") -> HeldOutChange | None:
    """Compare the last evaluation with the `first` or the `best`. None unless there are two."""
    before, after = _pair(history, since)
    if not all(f"{_ACCURACY}{end}" in e for e in (before, after) for end in ("", "_low", "_high")):
        return None
    low, high = (after.get(f"{_ACCURACY}_change_{end}") for end in ("low", "high"))
    if low is not None and high is not None and not before["step"]:
        error, centre = (high - low) / (2 * Z_95), (low + high) / 2
        ends = before[_ACCURACY], after[_ACCURACY]
        return HeldOutChange(*ends, error, "accuracy", 0, int(after["step"]), True, centre)
    if before.get("eval/rows") != after.get("eval/rows"):  # a resume changed `eval.data`
        return None
    errors = [
        (e[f"{_ACCURACY}_high"] - e[f"{_ACCURACY}_low"]) / (2 * Z_95) for e in (before, after)
    ]
    return _unpaired(before, after, _ACCURACY, "accuracy", math.hypot(*errors))


def reward_change(history: History) -> HeldOutChange | None:
    before, after = _pair(history, "first")
    counts = [e.get("eval/rows") or e.get("eval/episodes", 0) for e in (before, after)]
    if min(counts) < 2:
        return None
    stds = [evaluation.get("eval/reward_std", math.inf) for evaluation in (before, after)]
    error = math.hypot(*(std / math.sqrt(n - 1) for std, n in zip(stds, counts, strict=True)))
    return _unpaired(before, after, _REWARD, "reward", error)


def _pair(history: History, since: str) -> tuple[Metrics, Metrics]:
    before, after = (history.evaluations.get(which, {}) for which in (since, "last"))
    return ({}, {}) if before is after else (before, after)


def _unpaired(before: Metrics, after: Metrics, key: str, name: str, error: float) -> HeldOutChange:
    steps = int(before["step"]), int(after["step"])
    return HeldOutChange(
        before[key], after[key], error, name, *steps, centre=after[key] - before[key]
    )
