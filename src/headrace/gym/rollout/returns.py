"""Sums the rewards of each environment's episodes, for many steps at once, which is quicker."""

from collections.abc import Sequence

import numpy as np

from headrace.gym.envs.base import VectorStep
from headrace.gym.envs.infos import Numbers
from headrace.gym.envs.spaces import Array
from headrace.gym.episodes import GymEpisode

_LARGEST_REWARD = np.float64(1e15)  # its square, in the value loss, still fits in float32
_MOST_PENDING_STEPS = 1024


def reward_grid(steps: Sequence[VectorStep]) -> Array:
    """A reward that does not fit becomes NaN, for the runner to report. Infinity would warn."""
    rewards = np.array([step.rewards for step in steps])
    return np.where(np.abs(rewards) <= _LARGEST_REWARD, rewards, np.nan).astype(np.float32)


class EpisodeTracker:
    """The return and the length of each environment's episode so far, and the finished episodes."""

    def __init__(self, count: int) -> None:
        self._pending: list[VectorStep] = []
        self._finished: list[GymEpisode] = []
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)

    def add(self, step: VectorStep) -> None:
        self._pending.append(step)
        if len(self._pending) == _MOST_PENDING_STEPS:
            self._catch_up()

    def lengths(self) -> Array:
        self._catch_up()
        return self._lengths

    def cut_off(self, indices: Sequence[int], numbers: Numbers) -> None:
        """Count the episodes of these environments as finished, and forget those of the others."""
        self._catch_up()
        for index in indices:
            total, length = float(self._returns[index]), int(self._lengths[index])
            self._finished.append(GymEpisode(total, length, numbers))
        self._returns[:] = self._lengths[:] = 0

    def pop_finished(self) -> list[GymEpisode]:
        self._catch_up()
        finished, self._finished = self._finished, []
        return finished

    def _catch_up(self) -> None:
        steps, self._pending = self._pending, []
        if not steps:
            return
        # Each environment's row has its totals so far, its steps, and room for an episode to begin.
        rewards, taken = np.zeros((2, len(self._returns), len(steps) + 2))
        rewards[:, 0], rewards[:, 1:-1] = self._returns, reward_grid(steps).T
        taken[:, 0], taken[:, 1:-1] = self._lengths, np.array([step.valid for step in steps]).T
        ends = [(env, time) for time, step in enumerate(steps) for env in step.ended]
        envs, times = np.array(ends, np.int64).reshape(-1, 2).T
        begins = np.zeros(rewards.shape, bool)
        begins[:, 0] = begins[envs, times + 2] = True
        episode = begins.cumsum().reshape(begins.shape) - 1
        returns, lengths = (np.bincount(episode.ravel(), x.ravel()) for x in (rewards, taken))
        lengths, finished = lengths.astype(np.int64), episode[envs, times + 1]
        numbers = (steps[time].ended[env] for env, time in ends)
        columns = returns[finished].tolist(), lengths[finished].tolist(), numbers
        self._finished += map(GymEpisode, *columns)
        self._returns, self._lengths = returns[episode[:, -1]], lengths[episode[:, -1]]
