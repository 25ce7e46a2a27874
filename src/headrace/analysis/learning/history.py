"""A run's metrics, as the learning verdict needs them, in a bounded amount of memory."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.analysis.learning.series import Series
from headrace.core.spikes import SpikeDetector
from headrace.core.types import Metrics, with_gradient
from headrace.telemetry.jsonl import is_number

REWARD, SPREAD, CORRECT = "reward/mean", "reward/std", "reward/correct"
ENTROPY, TRUNCATION = "policy/entropy", "completion/truncation_rate"
LENGTH, GRADIENT = "completion/length_mean", "policy/grad_norm"
# These are derived. The logprob gap is split by whether a step had any stale group.
WITH_GRADIENT, GROUPS, FRESH_GAP, STALE_GAP = "with gradient", "groups", "fresh gap", "stale gap"

_PLAIN = (SPREAD, ENTROPY, TRUNCATION, LENGTH, "policy/std", "policy/approx_kl", "policy/lr")
_WATCHED_FOR_JUMPS = (REWARD, LENGTH, ENTROPY)
_RECENT_STEPS, _FEWEST_STEPS = 20, 8
_MOST_EVENTS = 20


@dataclass(frozen=True)
class Jump:
    """A step at which a metric left its usual range."""

    step: int
    metric: str
    value: float
    """It is NaN for a gradient that was not finite."""
    usual: float


class History:
    """Takes each line of `metrics.jsonl`, in order, through `add`."""

    def __init__(self) -> None:
        self.step = 0
        self.latest: Metrics = {}
        self.series: defaultdict[str, Series] = defaultdict(Series)
        self.evaluations: dict[str, Metrics] = {}
        """The lines of the `first`, `best` and `last` evaluations."""
        self.spikes: list[Jump] = []
        self.jumps: list[Jump] = []
        """The first and the latest sudden changes in reward, length and entropy."""
        self._norms = SpikeDetector()
        self._recent = {name: deque[float](maxlen=_RECENT_STEPS) for name in _WATCHED_FOR_JUMPS}

    def add(self, line: Mapping[str, Any]) -> None:
        metrics = {name: value for name, value in line.items() if is_number(value)}
        if "step" not in metrics or metrics["step"] < self.step:  # the file was edited
            return
        if "eval/reward_mean" in metrics:
            self._add_evaluation(metrics)
        if (step := int(metrics["step"])) == self.step:
            return
        spread = self.latest.get(SPREAD, 0)
        self.step, self.latest = step, metrics
        self._add_series(step, metrics)
        # With no signal in any group, a KL penalty leaves an unusually tiny gradient.
        if GRADIENT in line and (metrics.get("groups/trained") != 0 or GRADIENT not in metrics):
            if self._norms.is_spike(norm := metrics.get(GRADIENT, math.nan)):
                _keep(self.spikes, Jump(step, GRADIENT, norm, self._norms.usual))
            self._norms.add(norm)
        for name, recent in self._recent.items():
            if name in metrics:
                if _is_sudden(name, metrics[name], recent, spread):
                    _keep(self.jumps, Jump(step, name, metrics[name], sum(recent) / len(recent)))
                recent.append(metrics[name])

    def _add_evaluation(self, metrics: Metrics) -> None:
        name = "eval/accuracy" if "eval/accuracy" in metrics else "eval/reward_mean"
        self.evaluations.setdefault("first", metrics)
        if metrics[name] >= self.evaluations.get("best", {}).get(name, -math.inf):
            self.evaluations["best"] = metrics
        self.evaluations["last"] = metrics

    def _add_series(self, step: int, metrics: Metrics) -> None:
        series = self.series
        for name in (*_PLAIN, *(name for name in metrics if name.startswith("rewards/"))):
            if name in metrics:
                series[name].add(step, metrics[name])
        groups = sum(
            metrics.get(f"groups/{e}", 0) for e in ("trained", "zero_variance", "filtered")
        )
        series[GROUPS].add(step, groups)
        if (share := with_gradient(metrics)) is not None:
            series[WITH_GRADIENT].add(step, share)
        # A group's completions are alike, so each group counts as two independent samples.
        samples = metrics.get("episode/count", 0) / step or 2 * groups or 1
        if REWARD in metrics and (series[REWARD] or _is_representative(metrics)):
            series[REWARD].add(step, metrics[REWARD], metrics.get(SPREAD, 0) ** 2 / samples)
        if (correct := metrics.get(CORRECT)) is not None:
            series[CORRECT].add(step, correct, correct * (1 - correct) / samples)
        if "policy/logprob_gap" in metrics:
            name = STALE_GAP if metrics.get("async/staleness_max") else FRESH_GAP
            series[name].add(step, metrics["policy/logprob_gap"])


def _is_representative(metrics: Metrics) -> bool:
    """False while most of an agent's steps are in unfinished episodes: short ones end first."""
    ended = metrics.get("episode/count", 0) * metrics.get("episode/length_mean", math.inf)
    return "env_steps" not in metrics or 2 * ended >= metrics["env_steps"]


def _is_sudden(name: str, value: float, recent: deque[float], spread: float) -> bool:
    """Whether a value is far outside the recent range, and by an amount that matters."""
    if len(recent) < _FEWEST_STEPS:
        return False
    low, high = min(recent), max(recent)
    least = max(spread, abs(low) / 20) if name == REWARD else max(abs(low) / 2, 0.1)
    return max(value - high, low - value) > max(1.5 * (high - low), least)


def _keep(events: list[Jump], event: Jump) -> None:
    events.append(event)
    if len(events) > _MOST_EVENTS:
        del events[_MOST_EVENTS // 2]
