"""Finished episodes: their fields in `groups.jsonl`, and their metrics."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from headrace.analysis.intervals import mean_interval, with_interval
from headrace.core.types import Group, Metrics
from headrace.gym.envs.infos import INFO, MOST_NUMBERS, Numbers
from headrace.watchdog import heartbeat

_RECENT_EPISODES = 100


class GymEpisode(NamedTuple):
    """A finished episode of a Gymnasium environment or of a game."""

    total: float
    length: int
    numbers: Numbers
    """Those of its last info, under their metrics' names, and a game's outcome."""


def as_record(episodes: Sequence[GymEpisode]) -> dict[str, Any]:
    record: dict[str, Any] = {"lengths": [episode.length for episode in episodes]}
    if any(episode.numbers for episode in episodes):
        record["numbers"] = [episode.numbers for episode in episodes]
    return record


class EpisodeMetrics:
    """Turns the episodes of training steps, and of evaluations, into metrics."""

    def __init__(self, state: dict[str, Any]) -> None:
        recent = state.get("recent", [])
        numbers = state.get("recent_numbers") or [{}] * len(recent)
        episodes = (GymEpisode._make([*two, own]) for two, own in zip(recent, numbers, strict=True))
        self._recent = deque(episodes, _RECENT_EPISODES)
        self._env_steps, self._count = state.get("env_steps", 0), state.get("episodes", 0)
        self._info_names: set[str] = set()
        self._is_full = False

    def state(self) -> dict[str, Any]:
        return {
            "env_steps": self._env_steps,
            "episodes": self._count,
            "recent": [episode[:2] for episode in self._recent],
            "recent_numbers": [episode.numbers for episode in self._recent],
        }

    def of_step(self, groups: Sequence[Group]) -> Metrics:
        """Count a step's episodes. The means also cover earlier ones, to make up 100."""
        episodes = _episodes(groups)
        self._recent.extend(episodes)
        self._env_steps += sum(group.record["env_steps"] for group in groups)
        self._count += len(episodes)
        latest = episodes if len(episodes) > _RECENT_EPISODES else self._recent
        mean, std, length = _stats(latest)
        means = self._means(latest).items()
        return {
            "reward/mean": mean,
            "reward/std": std,
            "episode/length_mean": length,
            "episode/count": self._count,
            "env_steps": self._env_steps,
            **{name if name.startswith(INFO) else f"episode/{name}": x for name, x in means},
        }

    def of_evaluation(self, groups: Sequence[Group]) -> Metrics:
        episodes = _episodes(groups)
        mean, std, length = _stats(episodes)
        metrics = {"eval/reward_mean": mean}
        if len(episodes) > 1:
            interval = mean_interval(mean, std, len(episodes))
            metrics = with_interval("eval/reward_mean", mean, interval)
        return metrics | {
            "eval/reward_std": std,
            "eval/length_mean": length,
            "eval/episodes": len(episodes),
            **{f"eval/{name}": value for name, value in self._means(episodes).items()},
        }

    def _means(self, episodes: Collection[GymEpisode]) -> Numbers:
        """Average each number over the episodes that have it."""
        values = defaultdict(list)
        for episode in episodes:
            for name, value in episode.numbers.items():
                values[name].append(value)
        return {name: statistics.fmean(each) for name, each in values.items() if self._admits(name)}

    def _admits(self, name: str) -> bool:
        if not name.startswith(INFO) or name in self._info_names:
            return True
        if len(self._info_names) < MOST_NUMBERS:
            self._info_names.add(name)
            return True
        if not self._is_full:
            self._is_full = True
            heartbeat.notify(
                f"the infos hold over {MOST_NUMBERS} different numbers, so {name} and any later "
                "ones are not metrics (docs/limits.md)"
            )
        return False


def _episodes(groups: Sequence[Group]) -> list[GymEpisode]:
    episodes = []
    for group in groups:
        numbers = group.record.get("numbers") or [{}] * len(group.rewards)
        columns = group.rewards, group.record["lengths"], numbers
        episodes += list(map(GymEpisode._make, zip(*columns, strict=True)))
    return episodes


def _stats(episodes: Collection[GymEpisode]) -> tuple[float, float, float]:
    """Return the mean and standard deviation of the returns, and the mean length, or NaNs."""
    if not episodes:
        return math.nan, math.nan, math.nan
    returns, lengths, _ = zip(*episodes, strict=True)
    mean = statistics.fmean(returns)
    std = math.sqrt(statistics.fmean([(value - mean) ** 2 for value in returns]))
    return mean, std, statistics.fmean(lengths)
