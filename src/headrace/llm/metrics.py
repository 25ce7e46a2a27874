"""Metrics of a step's groups, and of an evaluation's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, pstdev

from headrace.core.schedule import Outcome
from headrace.core.types import Group, Metrics
from headrace.llm.types import SCORED_LOGPROBS, Trajectory


def step_metrics(groups: Sequence[Group], prefix: str = "") -> Metrics:
    rewards = reward_metrics(groups, f"{prefix}reward/", f"{prefix}rewards/")
    return rewards | length_metrics(groups, f"{prefix}completion/")


def source_metrics(groups: Sequence[Group], source: str) -> Metrics:
    """Return the step's metrics over one source's groups, under `sources/NAME/`."""
    own, prefix = [group for group in groups if group.source == source], f"sources/{source}/"
    found = Metrics({f"{prefix}groups/count": len(own)})
    if own:
        found[f"{prefix}groups/with_gradient"] = fmean(g.outcome is Outcome.GRADIENT for g in own)
        found[f"{prefix}epoch"] = max(int(group.about["epoch"]) for group in own)
        found |= step_metrics(own, prefix)
    return found


def held_out_loss(groups: Sequence[Group], prefix: str) -> Metrics:
    """Return the mean over tokens of the recorded logprob less the scored one.

    That is a sample's reverse KL from the teacher. A demonstration records 0, so for it, that is
    the cross-entropy.
    """
    turns = (turn for group in groups for episode in group.payload for turn in episode.turns)
    differences = [
        recorded - scored
        for turn in turns
        if SCORED_LOGPROBS in turn.arrays
        for recorded, scored in zip(
            turn.completion.logprobs, turn.arrays[SCORED_LOGPROBS], strict=True
        )
    ]
    return {f"{prefix}loss": fmean(differences)} if differences else {}


def reward_metrics(groups: Sequence[Group], prefix: str, parts_prefix: str) -> Metrics:
    """Summarise the rewards. A mean of no values is NaN, which the log writes as null.

    Only training gets `reward/correct`, since an evaluation reports its accuracy instead.
    """
    # Distillation needs no reward, and a group that has none has not failed.
    groups = [g for g in groups if g.error or any(reward is not None for reward in g.rewards)]
    if not (rewards := [reward for group in groups for reward in group.rewards]):
        return {}
    scored = [reward for reward in rewards if reward is not None]
    parts: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        columns = group.record.get("reward_parts", {}) | group.record.get("reward_numbers", {})
        for name, values in columns.items():
            parts[name] += [value for value in values if value is not None]
    metrics = {
        f"{prefix}mean": fmean(scored or [math.nan]),
        f"{prefix}std": pstdev(scored) if scored else math.nan,
        f"{prefix}failed": len(rewards) - len(scored),
        **{f"{parts_prefix}{name}": fmean(part or [math.nan]) for name, part in parts.items()},
    }
    judged = [c for group in groups for c in group.record.get("correct", ()) if c is not None]
    if judged and not prefix.startswith("eval/"):
        metrics[f"{prefix}correct"] = fmean(judged)
    return metrics


def length_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    trajectories = [trajectory for group in groups for trajectory in group.payload]
    tokens = [trajectory.length for trajectory in trajectories]
    metrics = {
        f"{prefix}length_mean": fmean(tokens),
        f"{prefix}length_max": max(tokens),
        f"{prefix}truncation_rate": fmean(t.finish_reason == "length" for t in trajectories),
    }
    if any("messages" in group.record for group in groups):
        metrics[f"{prefix}turns_mean"] = fmean(len(trajectory.turns) for trajectory in trajectories)
        metrics[f"{prefix}branches_mean"] = fmean(map(_branches, trajectories))
        malformed = (turn.is_malformed for t in trajectories for turn in t.turns)
        metrics[f"{prefix}malformed_calls"] = sum(malformed)
    return metrics


def cache_metrics(groups: Sequence[Group]) -> Metrics:
    turns = [turn for group in groups for episode in group.payload for turn in episode.turns]
    cached = sum(turn.completion.cached_tokens for turn in turns)
    return {"speed/prefix_cache_hit_rate": cached / (sum(len(t.context) for t in turns) or 1)}


def _branches(trajectory: Trajectory) -> int:
    """The number of sequences that the learner computes for an episode: its tree's leaves."""
    inputs = sorted(turn.context + turn.completion.tokens[:-1] for turn in trajectory.turns)
    return len(inputs) - sum(later[: len(one)] == one for one, later in pairwise(inputs))
