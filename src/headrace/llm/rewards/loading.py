"""From the `llm.reward` setting to a function that gives a finite number or a cause."""

import functools
import importlib
import importlib.util
import inspect
import math
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from headrace.diagnose.failure import Cause
from headrace.errors import InputError, suggest
from headrace.llm.rewards.builtin import BUILTINS
from headrace.llm.types import FinishReason, Message, Row
from headrace.text import require_file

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
        try:
            self._function = _load(spec)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            cause = Cause.of(error)
            own = cause.place and "importlib" not in cause.place and __file__ not in cause.place
            place = f" ({cause.place})" if own else ""
            raise InputError(f"llm.reward failed to load: {cause}{place}") from None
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


def _load(spec: RewardSpec) -> Callable[..., Any]:
    if isinstance(spec, bytes):
        spec = pickle.loads(spec)
    if not isinstance(spec, str):
        assert callable(spec)
        return spec
    where, _, name = spec.rpartition(":")
    module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(
            f"llm.reward: {where} has no function {name!r}; {suggest(name, functions)}"
        )
    return function


def _import_file(path: Path) -> ModuleType:
    require_file(path, "llm.reward")
    # It may import the files beside it, as a script can.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"headrace_reward_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
