"""A run's metrics, as the learning verdict needs them, in a bounded amount of memory."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.analysis.learning.series import Series
from headrace.core.spikes import SpikeDetector
from headrace.core.types import Metrics, with_gradient
from headrace.telemetry.jsonl import is_number

REWARD, SPREAD, CORRECT = "reward/mean", "reward/std", "reward/correct"
ENTROPY, TRUNCATION = "policy/entropy", "completion/truncation_rate"
LENGTH, GRADIENT = "completion/length_mean", "policy/grad_norm"
EXPLAINED, WIN_RATE = "policy/explained_variance", "episode/win_rate"
CPU_BFLOAT16 = "speed/cpu_bfloat16"
# These are derived. The logprob gap is split by whether a step had any stale group.
WITH_GRADIENT, GROUPS, FRESH_GAP, STALE_GAP = "with gradient", "groups", "fresh gap", "stale gap"

LOSS, TEACHER_KL, HELD_OUT_LOSS = "policy/loss", "policy/teacher_kl", "eval/loss"

_PLAIN = (
    *(SPREAD, ENTROPY, TRUNCATION, LENGTH, LOSS, TEACHER_KL),
    *("policy/std", "policy/approx_kl", "policy/lr", "policy/clipfrac", "policy/updates"),
    *(EXPLAINED, "policy/value_loss", "policy/observation_rms", "episode/length_mean"),
)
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
        self.losses: dict[str, Metrics] = {}
        """The same, for evaluations that measured a loss."""
        self.sources: defaultdict[str, History] = defaultdict(History)
        """For each source of a mix, its own metrics, under the names that a whole run's have."""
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
            name = "eval/accuracy" if "eval/accuracy" in metrics else "eval/reward_mean"
            _rank(self.evaluations, metrics, name, sign=1)
        if HELD_OUT_LOSS in metrics:
            _rank(self.losses, metrics, HELD_OUT_LOSS, sign=-1)
        for source, own in _by_source(metrics, self.sources).items():
            self.sources[source].add(own)
        if (step := int(metrics["step"])) == self.step:
            return
        if WIN_RATE in metrics:  # in self-play, the opponent improves as fast as the policy
            metrics.pop(REWARD, None)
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


def _rank(evaluations: dict[str, Metrics], new: Metrics, name: str, sign: int) -> None:
    evaluations.setdefault("first", new)
    if sign * new[name] >= sign * evaluations.get("best", {}).get(name, -sign * math.inf):
        evaluations["best"] = new
    evaluations["last"] = new


def _by_source(metrics: Metrics, known: Collection[str]) -> dict[str, Metrics]:
    """Split a line's metrics by source. A held-out set counts for the source of its name."""
    lines: defaultdict[str, Metrics] = defaultdict(lambda: {"step": metrics["step"]})
    sources = set(known)
    for name in metrics:
        kind, _, rest = name.partition("/")
        source, is_nested, own = rest.partition("/")
        if is_nested and kind in ("sources", "eval") and source not in ("rewards", "info"):
            lines[source][own if kind == "sources" else f"eval/{own}"] = metrics[name]
            # Step 0 is evaluated before any source has been trained on.
            sources.update([source] if kind == "sources" or not metrics["step"] else [])
    for line in lines.values():
        count = line.get("groups/count", 0)
        line["groups/trained"] = round(count * line.get("groups/with_gradient", 0))
        line["groups/zero_variance"] = count - line["groups/trained"]
    return {source: line for source, line in lines.items() if source in sources}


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
