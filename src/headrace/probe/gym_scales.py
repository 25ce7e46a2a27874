"""The scales of a Gymnasium environment's observations and rewards."""

import math
from typing import Any

import numpy as np

from headrace.analysis.learning.finding import Finding
from headrace.config.gym import GymConfig
from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.envs.spaces import Array
from headrace.probe.report import ProbeReport

# Limits on the root mean square. Beyond the first, a new network's tanh units are saturated.
_LARGE_OBSERVATION, _LARGE_RETURN = 30, 1000
_SMALL = 1e-3  # a limit on the largest magnitude


class Scale:
    """The range of the rows seen so far, and the mean and standard deviation of each column."""

    def __init__(self) -> None:
        self.count = 0
        self.low, self.high = math.inf, -math.inf
        self.mean: Any = 0.0
        self._variance: Any = 0.0

    def add(self, rows: Array) -> None:
        self.count += len(rows)
        self.low, self.high = min(self.low, float(rows.min())), max(self.high, float(rows.max()))
        share, delta = len(rows) / self.count, rows.mean(0, np.float64) - self.mean
        self.mean = self.mean + share * delta
        spread = rows.var(0, np.float64) + (1 - share) * delta**2
        self._variance = (1 - share) * self._variance + share * spread

    @property
    def std(self) -> Any:
        return np.sqrt(self._variance)

    @property
    def largest_rms(self) -> float:
        return float(np.hypot(self.mean, self.std).max())

    @property
    def is_tiny(self) -> bool:
        return 0 < max(-self.low, self.high) < _SMALL


def report_scales(
    report: ProbeReport,
    gym: GymConfig,
    codec: SpaceCodec,
    observations: list[Scale],
    rewards: Scale,
    discounted: Scale,
) -> None:
    """Add the scales, and a finding for each bad one that the settings do not normalise."""
    found = {"min": rewards.low, "max": rewards.high}
    found |= {"mean": float(rewards.mean), "std": float(rewards.std)}
    text = "{mean:.3g} a step (std {std:.3g}, from {min:.3g} to {max:.3g})".format(**found)
    report.add("rewards", text + ("; normalised" if gym.normalize_rewards else ""), rewards=found)
    is_large = discounted.largest_rms > _LARGE_RETURN
    if (is_large or rewards.is_tiny) and not gym.normalize_rewards:
        summary = f"the rewards are too {'large' if is_large else 'small'} for the value network"
        seen = f"{text}; discounted returns are about {discounted.largest_rms:.3g} in size"
        fix = "set gym.normalize_rewards=true"
        report.findings.append(Finding("badly_scaled", 0, summary, fix, [seen]))

    lines, bad, parts = [], [], {}
    for leaf, scale in zip(codec.leaves, observations, strict=True):
        name = leaf.name
        stds = float(np.min(scale.std)), float(np.max(scale.std))
        parts[name] = {"min": scale.low, "max": scale.high, "std_min": stds[0], "std_max": stds[1]}
        line = f"{name}: " if leaf.path else ""
        line += f"from {scale.low:.3g} to {scale.high:.3g}"
        if leaf.kind != "vector":
            line += "; an image" if leaf.kind == "image" else "; discrete, and read as one-hots"
        else:
            line += f"; the std of a feature is {stds[0]:.3g} to {stds[1]:.3g}"
            if gym.normalize_observations:
                line += "; normalised"
            elif scale.largest_rms > _LARGE_OBSERVATION or scale.is_tiny:
                bad.append(line)
        lines.append(line)
    report.add("observations", "\n".join(lines), observations=parts)
    if bad and not gym.model:  # the user's own network may scale them
        summary = "the observations are far from the scale of 1 that the network expects"
        fix = "set gym.normalize_observations=true"
        report.findings.append(Finding("badly_scaled", 0, summary, fix, bad))
