"""Reading what a reward returned: a number, or a dict with a score and what explains it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.diagnose.failure import Cause, shorten
from headrace.diagnose.redact import redact
from headrace.llm.limits import USER_ERRORS, as_reward, cause_of, excerpt
from headrace.llm.types import RewardResult

_FIELDS = ("score", "correct", "reason")
# These two bound what crosses between processes. `GroupRecorder` keeps less.
_MOST_ENTRIES_READ = 1_000
_LONGEST_TEXT_READ = 10_000


def as_result(value: Any, what: str = "the reward returned") -> RewardResult | Cause:
    """The value as a reward's result, or why it cannot be one. `what` introduces a bad number."""
    if not isinstance(value, Mapping):
        score = as_reward(value, what)
        return score if isinstance(score, Cause) else RewardResult(score)
    try:
        return _from_mapping(value)
    except USER_ERRORS as error:  # the mapping, or an object in it, may be of the user's own class
        return cause_of(error)


def episode_result(turns: Sequence[RewardResult]) -> RewardResult | Cause:
    """Add up the turns' scores. Of anything else that they give, the latest value counts."""
    score = as_reward(sum(turn.score for turn in turns), "the rewards from step() add up to")
    if isinstance(score, Cause):
        return score
    return RewardResult(
        score,
        correct=next((turn.correct for turn in reversed(turns) if turn.correct is not None), None),
        reason=next((turn.reason for turn in reversed(turns) if turn.reason), None),
        numbers={key: number for turn in turns for key, number in turn.numbers.items()},
    )


def _from_mapping(given: Mapping[Any, Any]) -> RewardResult | Cause:
    if "score" not in given:
        message = f'the reward is a dict with no "score"; add that to {excerpt(list(given))}'
        return Cause("ValueError", message)
    score = as_reward(given["score"], 'the "score" of the reward is')
    if isinstance(score, Cause):
        return score
    correct, reason = given.get("correct"), given.get("reason")
    if correct is not None and as_reward(correct) not in (0, 1):
        message = f'the "correct" of the reward is {excerpt(correct)}, not True, False or None'
        return Cause("ValueError", message)
    numbers = {
        _safe_text(key): number
        for key, value in itertools.islice(given.items(), _MOST_ENTRIES_READ)
        if isinstance(key, str) and key and key not in _FIELDS
        if isinstance(number := as_reward(value), float)
    }
    return RewardResult(
        score,
        correct=None if correct is None else bool(correct),
        reason=None if reason is None else _safe_text(reason) or None,
        numbers=numbers,
    )


def _safe_text(value: Any) -> str:
    return redact(shorten(str(value), _LONGEST_TEXT_READ))
