"""From the `llm.reward` setting to a function that gives a finite number or a cause."""

import functools
import inspect
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from headrace.diagnose.failure import Cause
from headrace.errors import InputError, suggest
from headrace.llm.rewards.builtin import BUILTINS
from headrace.llm.types import FinishReason, Message, Row
from headrace.user_code import as_input_error, load_callable

_EXTRAS = ("messages", "finish_reason", "token_ids")

RewardSpec = str | bytes | Callable[..., Any]
"""`where:name`, a pickled function, or a function for use in this process."""


@dataclass(frozen=True)
class Sample:
    completion: str
    row: Row
    messages: list[Message]
    finish_reason: FinishReason | None
    token_ids: list[int]


def reward_spec(
    reward: str | Callable[..., Any], answer_key: str, *, for_other_processes: bool
) -> RewardSpec:
    if isinstance(reward, str):
        if reward in BUILTINS:
            reward = functools.partial(BUILTINS[reward].score, answer_key)
        elif ":" in reward and not reward.endswith(".py"):
            return reward
        else:
            hint = f"name the function too: {reward}:FUNCTION" if reward.endswith(".py") else None
            raise InputError(
                f"llm.reward: {reward!r} is neither a built-in nor file.py:function; "
                + (hint or suggest(reward, BUILTINS))
            )
    if not for_other_processes:
        return reward
    try:
        return bytes(cloudpickle.dumps(reward))
    except Exception as error:
        raise InputError(
            f"llm.reward cannot be sent to a reward process ({error}); "
            "put it in a file, and set llm.reward=file.py:function"
        ) from None


class Reward:
    def __init__(self, spec: RewardSpec) -> None:
        with as_input_error("llm.reward failed to load"):
            source = pickle.loads(spec) if isinstance(spec, bytes) else spec
            self._function = load_callable(source, "llm.reward")
        if inspect.iscoroutinefunction(self._function):
            raise InputError("llm.reward is an async function; make it a plain one")
        signature = inspect.signature(self._function)
        self._extras = [name for name in _EXTRAS if name in list(signature.parameters)[2:]]
        try:
            signature.bind("completion", "row", **dict.fromkeys(self._extras))
        except TypeError as error:
            raise InputError(
                f"llm.reward takes {signature} ({error}); it should take (completion, row), "
                f"and may also name {', '.join(_EXTRAS)}"
            ) from None

    def __call__(self, sample: Sample) -> float | Cause:
        extras = {name: getattr(sample, name) for name in self._extras}
        try:
            value = self._function(sample.completion, sample.row, **extras)
        except (Exception, SystemExit) as error:
            return Cause.of(error)
        try:
            if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        return Cause("ValueError", f"the reward returned {value!r:.80}, not a finite number")
