"""Ranks changes of settings by the speed-up that the simulator predicts for them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from headrace.analysis.prediction import Predictor
from headrace.analysis.profile import Profile, RunLayout

_MIN_SPEEDUP = 1.1
_NEARLY_AS_GOOD = 0.9  # a smaller change is preferred if it has this share of the best speed-up
_MAX_REWARD_PROCESSES = 64
_MIN_STEPS = 2
_MOSTLY_WAITING = 0.5  # of a core
# The field of `RunLayout` that each setting controls.
_FIELDS = {
    "rollout.workers": "workers",
    "rollout.reward_processes": "reward_processes",
    "rollout.max_staleness": "max_staleness",
    "eval.every": "eval_every",
    "checkpoint.every": "checkpoint_every",
    "llm.sample_full_batch": "sample_full_batch",
    "llm.groups_per_step": "groups_per_step",
    "steps": "steps",
    "gym.epochs": "epochs",
}
_PRICES = {
    "rollout.max_staleness": "the learner then trains on older samples",
    "checkpoint.every": "a crash then loses more steps",
    "llm.sample_full_batch": "each step then has fewer groups with a gradient",
    "llm.groups_per_step": "the same number of groups then gives fewer, larger updates",
    "gym.epochs": "the policy then learns less from each batch",
}

Change = dict[str, Any]
"""New values, by the names of their settings."""


@dataclass(frozen=True)
class Advice:
    """A change of settings that should speed a run up. Its fields are keys in `--json`."""

    set: Change
    predicted_speedup: float
    price: str | None = None
    """The drawback of the change, if it has one."""

    @property
    def settings(self) -> str:
        """The change as overrides for the command line."""
        return " ".join(f"{name}={str(value).lower()}" for name, value in self.set.items())

    def __str__(self) -> str:
        price = f"  ({self.price})" if self.price else ""
        return f"{self.predicted_speedup:.1f}x  {self.settings}{price}"


def advise(profile: Profile, bottleneck: str) -> list[Advice]:
    """Return the changes that are predicted to speed the run up by 10% or more, best first."""
    layout = profile.layout
    has_gradient = any(cost.outcome == "GRADIENT" for cost in list(profile.groups))
    if not (layout and profile.trained and has_gradient):
        return []
    predictor = Predictor(profile, layout)
    seconds, worthwhile = predictor.seconds(layout), []
    useful = replace(layout, most_workers=_most_useful_workers(profile, layout))
    for changes in _candidates(useful, bottleneck):
        speedups = [seconds / predictor.seconds(_apply(change, layout)) for change in changes]
        for change, speedup in zip(changes, speedups, strict=True):
            if speedup >= max(_MIN_SPEEDUP, _NEARLY_AS_GOOD * max(speedups)):
                worthwhile.append(Advice(change, round(speedup, 2), _price(change, layout)))
                break
    # A change of two settings must clearly beat the change of either one alone.
    alone = {name: a.predicted_speedup for a in worthwhile if len(a.set) == 1 for name in a.set}
    kept = [
        advice
        for advice in worthwhile
        if len(advice.set) == 1
        or advice.predicted_speedup * _NEARLY_AS_GOOD > max(alone.get(n, 1) for n in advice.set)
    ]
    return sorted(kept, key=lambda advice: -advice.predicted_speedup)


def _most_useful_workers(profile: Profile, layout: RunLayout) -> int:
    """Allow more workers than cores only if they spend their time waiting, as for a server."""
    # Workers that shared a core were measured using less of it than they would have liked.
    wanted = profile.worker_cores() * max(layout.workers / layout.cores, 1)
    if layout.rollout_on_gpu or wanted < _MOSTLY_WAITING:
        return layout.most_workers
    return min(layout.most_workers, max(int(layout.cores), 1))


def _apply(change: Change, layout: RunLayout) -> RunLayout:
    return replace(layout, **{_FIELDS[name]: value for name, value in change.items()})


def _price(change: Change, layout: RunLayout) -> str | None:
    if change.get("rollout.workers") == 0:
        return "a crash of the worker then ends the run"
    prices = [_PRICES[name] for name in change if name in _PRICES]
    if change.get("rollout.workers", 0) > layout.cores and not layout.rollout_on_gpu:
        prices.append("that is more workers than cores, which helps only because they mostly wait")
    return "; ".join(prices) or None


def _candidates(layout: RunLayout, bottleneck: str) -> Iterator[list[Change]]:
    """Yield each kind of change that is worth simulating, as a list from smallest to largest."""
    counts = [layout.workers * 2, layout.workers * 4] if layout.workers else [1, 2, 4]
    counts = sorted({min(count, layout.most_workers) for count in counts} - {layout.workers, 0})
    stalenesses = [layout.max_staleness + 1, 2 * layout.max_staleness + 2]
    if not layout.colocate:
        yield [{"rollout.workers": count} for count in counts]
        yield [{"rollout.max_staleness": staleness} for staleness in stalenesses]
        if not layout.max_staleness:
            yield [{"rollout.workers": count, "rollout.max_staleness": 1} for count in counts]
    is_one_cpu_actor = layout.workers == 1 and not (layout.rollout_on_gpu or layout.remote_learner)
    if bottleneck == "weight_sync" and is_one_cpu_actor:
        yield [{"rollout.workers": 0}]
    if 0 < layout.reward_processes < _MAX_REWARD_PROCESSES:
        more = [min(layout.reward_processes * times, _MAX_REWARD_PROCESSES) for times in (2, 4, 8)]
        yield [{"rollout.reward_processes": count} for count in more]
    for name in ("eval.every", "checkpoint.every"):
        if every := getattr(layout, _FIELDS[name]):
            yield [{name: min(every * times, layout.steps)} for times in (2, 5, 10)]
    # These trade learning for speed, so each is offered only for its own bottleneck.
    if bottleneck == "filtering":
        yield [{"llm.sample_full_batch": False}]
    if bottleneck in ("agent", "environment") and not layout.splits_batch:
        yield [
            {"llm.groups_per_step": layout.groups_per_step * times, "steps": steps}
            for times in (2, 4)
            if (steps := math.ceil(layout.steps / times)) >= _MIN_STEPS
        ]
    if bottleneck == "training" and layout.epochs > 1:
        yield [{"gym.epochs": layout.epochs // 2}]
