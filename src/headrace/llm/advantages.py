"""From a group's rewards to how hard each completion is pushed."""

import statistics
from collections.abc import Sequence

_EPSILON = 1e-6
_ROUNDING = 1e-12


def grpo(rewards: Sequence[float]) -> list[float]:
    """Each reward's distance from the group's mean, in standard deviations."""
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    if deviation <= _ROUNDING * abs(mean):  # 0.1 + 0.2 has not beaten 0.3
        return [0.0] * len(rewards)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


def group_advantages(
    rewards: Sequence[float | None], truncated: Sequence[bool], *, mask: bool, penalty: float
) -> list[float | None]:
    """None for a completion that is not trained on. Needs two rewards that did not fail."""
    shaped = {i: r - penalty * truncated[i] for i, r in enumerate(rewards) if r is not None}
    scored = dict(zip(shaped, grpo(list(shaped.values())), strict=True))
    return [None if mask and cut else scored.get(i) for i, cut in enumerate(truncated)]
