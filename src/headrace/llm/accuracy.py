"""Which completions of an evaluation are correct, and the accuracy that follows."""

from collections.abc import Sequence
from statistics import fmean

from headrace.analysis.answers import Answer
from headrace.analysis.intervals import pass_at, wilson, with_interval
from headrace.core.types import Group, Metrics

_NOT_JUDGED = "the first reward does not apply to this row, and no reward gave `correct`"


def graded(groups: Sequence[Group], pass_reward: float) -> list[Answer]:
    """Return the fields of each group's answer that say what its completions were worth."""
    graders = _graders(groups)
    return [_graded(group, graders, pass_reward) for group in groups]


def unscored(samples: int, reason: str) -> Answer:
    """Return the same fields for a row that was never given to the model."""
    return {
        "completions": [""] * samples,
        "rewards": [None] * samples,
        "correct": [False] * samples,
        "reasons": [reason] * samples,
        "scored": [False] * samples,
    }


def accuracy_metrics(answers: Sequence[Answer], prefix: str) -> Metrics:
    """Return accuracy and pass@k over every row, with 95% intervals."""
    samples, metrics = len(answers[0]["correct"]), Metrics({f"{prefix}rows": len(answers)})
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        mean = fmean(pass_at(k, samples, sum(answer["correct"])) for answer in answers)
        name = f"{prefix}pass@{k}" if k > 1 else f"{prefix}accuracy"
        metrics |= with_interval(name, mean, wilson(mean, len(answers)))
    return metrics | {f"{prefix}unscored": sum(answer["scored"].count(False) for answer in answers)}


def _graders(groups: Sequence[Group]) -> list[str]:
    """Name the rewards that `eval.pass_reward` applies to, in order.

    These are the first, and any that scores only completions which the first does not, as when each
    task has a reward of its own. One that scores them all, such as a format reward, is no grader.
    """
    parts = [group.record["reward_parts"] for group in groups if "reward_parts" in group.record]
    if not parts:
        return []
    first, *others = parts[0]

    def overlaps(name: str) -> bool:
        return any(None not in pair for p in parts for pair in zip(p[first], p[name], strict=True))

    return [first, *(name for name in others if not overlaps(name))]


def _graded(group: Group, graders: list[str], pass_reward: float) -> Answer:
    record, samples = group.record, len(group.rewards)
    verdicts = list(record.get("correct") or [None] * samples)
    reasons = list(record.get("reasons") or [None] * samples)
    columns = [record["reward_parts"][name] for name in graders] or [group.rewards]
    for index, reward in enumerate(group.rewards):
        score = next((column[index] for column in columns if column[index] is not None), None)
        if reward is None:
            verdicts[index] = None
        elif verdicts[index] is None and score is not None:
            verdicts[index] = score >= pass_reward
        elif verdicts[index] is None:
            reasons[index] = _NOT_JUDGED
    return record | {
        "rewards": group.rewards,
        "correct": [bool(verdict) for verdict in verdicts],
        "reasons": reasons,
        "scored": [verdict is not None for verdict in verdicts],
    }
