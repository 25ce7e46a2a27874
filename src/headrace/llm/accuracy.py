"""The accuracy of an evaluation."""

from collections.abc import Sequence
from statistics import fmean

from headrace.analysis.intervals import pass_at, wilson
from headrace.core.types import Group, Metrics


def accuracy_metrics(groups: Sequence[Group], pass_reward: float) -> Metrics:
    """Return accuracy and pass@k over rows, with 95% intervals. Unscored samples are left out."""
    tallies = []
    for group in groups:
        first = next(iter(group.record.get("reward_parts", {}).values()), group.rewards)
        if scored := [reward for reward in first if reward is not None]:
            tallies.append((len(scored), sum(reward >= pass_reward for reward in scored)))
    samples, metrics = len(groups[0].rewards), Metrics()
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        if chances := [pass_at(k, count, right) for count, right in tallies if count >= k]:
            name = f"eval/pass@{k}" if k > 1 else "eval/accuracy"
            low, high = wilson(mean := fmean(chances), len(chances))
            metrics |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    return metrics
