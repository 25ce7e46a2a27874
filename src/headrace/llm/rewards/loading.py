"""Loading the functions that `llm.reward` names, and calling them.

The driver makes a `RewardPlan`, and each reward process loads it as `Rewards`. A call that fails
gives a `Cause`, and never counts as a reward of 0.
"""

import asyncio
import functools
import importlib.util
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from headrace.diagnose.failure import Cause
from headrace.errors import InputError, suggest
from headrace.llm.limits import LARGEST_REWARD, USER_ERRORS, as_reward, cause_of, excerpt
from headrace.llm.rewards.builtin import BUILTINS, has_format
from headrace.llm.rewards.results import as_result
from headrace.llm.types import FinishReason, Message, RewardResult, Row
from headrace.sandbox.child import Service
from headrace.sandbox.user_code import Spec, as_input_error, deserialize, load_callable, serialize

if TYPE_CHECKING:
    from headrace.config.llm import LLMConfig

ENV = "env"
_EXTRAS = ("messages", "finish_reason", "token_ids")
_TRL_NAMES = {
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
}

Score = RewardResult | Cause | None
"""A result, a failure, or None, which in TRL means "does not apply to this row"."""
Scores = dict[str, Score]
"""One sample's scores, by the name of the reward."""


@dataclass(frozen=True)
class Sample:
    """A finished episode, as reward functions see it."""

    completion: str
    row: Row
    messages: list[Message]
    finish_reason: FinishReason | None
    token_ids: list[int]
    replies: int = 1
    """How many of the messages follow the prompt."""


@dataclass(frozen=True)
class Scoring:
    """A request to score samples.

    Plain functions get each sample as it ends. Async and TRL-style functions get a group's samples
    afterwards, in a request that has `together` set.
    """

    samples: list[Sample]
    together: bool = False
    step: int = 0

    def __str__(self) -> str:
        return f"scoring {self.samples[0].completion!r}{' and its group' if self.together else ''}"


@dataclass(frozen=True)
class RewardPlan:
    """The reward functions of a run and their weights, in a form that can be pickled."""

    specs: dict[str, Spec]
    weights: Sequence[float] = ()
    prompt_key: str = "prompt"
    steps: int = 0
    fields: Collection[str] = ()
    """The names of the data set's fields. TRL passes None for one that a row lacks."""

    @property
    def service(self) -> Service:
        return Service("the reward", "llm.reward", functools.partial(Rewards, self))

    def total(self, scores: Scores) -> float | Cause:
        """The weighted sum of a sample's scores, or the first failure among them."""
        weights = dict(zip(self.specs, self.weights, strict=False))
        if failed := [score for score in scores.values() if isinstance(score, Cause)]:
            return failed[0]
        parts = [
            weights.get(name, 1) * result.score
            for name, result in scores.items()
            if isinstance(result, RewardResult)
        ]
        if not parts:
            return Cause("ValueError", "every reward returned None")
        return as_reward(sum(parts), "the weighted rewards add up to")


def plan_rewards(llm: "LLMConfig", steps: int, *, for_other_processes: bool) -> RewardPlan:
    factors = {
        "reward_weights": llm.reward_weights,
        "truncation_penalty": [llm.truncation_penalty],
        "overlong_penalty": [llm.overlong_penalty],
    }
    for setting, values in factors.items():
        if not all(abs(value) <= LARGEST_REWARD for value in values):
            raise InputError(f"llm.{setting} is past the limit of {LARGEST_REWARD:g}; lower it")
    specs: dict[str, Spec] = {}
    for reward in llm.rewards:
        name = _name(reward)
        while name in specs or name == ENV:
            name += "_"
        source = _resolved(reward, llm) if isinstance(reward, str) else reward
        specs[name] = serialize(source, "llm.reward", for_other_processes=for_other_processes)
    return RewardPlan(specs, llm.reward_weights, llm.prompt_key, steps)


def _name(reward: Any) -> str:
    if isinstance(reward, str):
        return reward.rpartition(":")[2]
    reward = getattr(reward, "func", reward)
    return str(getattr(reward, "__name__", type(reward).__name__)).strip("<>")


def _resolved(reward: str, llm: "LLMConfig") -> Spec:
    if reward == "math" and not importlib.util.find_spec("math_verify"):
        raise InputError("llm.reward: math needs the math-verify package; install it")
    if reward in BUILTINS:
        return functools.partial(BUILTINS[reward].score, llm.answer_key)
    if reward == "format":
        return functools.partial(has_format, llm.format_pattern)
    if ":" in reward and not reward.endswith(".py"):
        return reward
    hint = f"name the function too: {reward}:FUNCTION" if reward.endswith(".py") else None
    raise InputError(
        f"llm.reward: {reward!r} is neither a built-in nor file.py:function; "
        + (hint or suggest(reward, [*BUILTINS, "format"]))
    )


class Rewards:
    """A plan's reward functions, loaded. Calling it answers a `Scoring` request."""

    def __init__(self, plan: RewardPlan) -> None:
        self._rewards = {name: _Reward(spec, plan) for name, spec in plan.specs.items()}
        self._loop = asyncio.Runner()  # one for all calls, since a reward may keep an async client

    def __call__(self, request: Scoring) -> list[Scores]:
        due = {name: r for name, r in self._rewards.items() if r.together == request.together}
        columns = {name: r.score(request) for name, r in due.items() if not r.is_async}
        if waiting := {name: r for name, r in due.items() if r.is_async}:

            async def all_at_once() -> list[list[Score]]:
                return await asyncio.gather(*(r.score_async(request) for r in waiting.values()))

            columns |= zip(waiting, self._loop.run(all_at_once()), strict=True)
        return [{name: columns[name][at] for name in columns} for at in range(len(request.samples))]


class _Reward:
    """One reward function, which takes either `(completion, row)` or TRL's lists by keyword."""

    def __init__(self, spec: Spec, plan: RewardPlan) -> None:
        with as_input_error("llm.reward failed to load"):
            self._function = function = load_callable(deserialize(spec), "llm.reward")
        self._plan = plan
        self.is_async = any(map(inspect.iscoroutinefunction, [function, type(function).__call__]))
        signature = inspect.signature(function)
        self._params = signature.parameters
        self._has_kwargs = any(p.kind is p.VAR_KEYWORD for p in self._params.values())
        self._is_batch = self._is_in_trls_style()
        self.together = self._is_batch or self.is_async
        self._extras = [name for name in _EXTRAS if name in list(self._params)[2:]]
        try:
            if not self._is_batch:
                signature.bind("completion", "row", **dict.fromkeys(self._extras))
        except TypeError as error:
            raise InputError(
                f"llm.reward takes {signature} ({error}); it should take (completion, row), "
                f"and may also name {', '.join(_EXTRAS)}; or, as in TRL, (completions, **kwargs)"
            ) from None

    def _is_in_trls_style(self) -> bool:
        """TRL passes every argument by keyword, so their order says nothing."""
        params = self._params
        if "completions" in params:
            return True
        if not self._has_kwargs or "completion" in params or "row" in params:
            return False
        named = [p for p in params.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = {p.name for p in named if p.default is p.empty}
        if _TRL_NAMES & {*required, *list(params)[:2]}:
            return True
        # What cannot take `(completion, row)` may still ask for nothing but fields of the rows.
        takes_two = len(named) >= 2 or any(p.kind is p.VAR_POSITIONAL for p in params.values())
        if takes_two and len(required - {*_EXTRAS}) <= 2:
            return False
        return not self._plan.fields or required <= {*self._plan.fields}

    def score(self, request: Scoring) -> list[Score]:
        results = []
        for call in self._calls(request):
            try:
                results.append(call())
            except USER_ERRORS as error:
                results.append(cause_of(error))
        return self._checked(results, len(request.samples))

    async def score_async(self, request: Scoring) -> list[Score]:
        async def attempt(call: Callable[[], Any]) -> Any:
            try:
                return await call()
            except USER_ERRORS as error:
                return cause_of(error)

        results = await asyncio.gather(*map(attempt, self._calls(request)))
        return self._checked(results, len(request.samples))

    def _calls(self, request: Scoring) -> list[Callable[[], Any]]:
        if self._is_batch:
            return [functools.partial(self._function, **self._trl_arguments(request))]
        calls: list[Callable[[], Any]] = []
        for sample in request.samples:
            extras = {name: getattr(sample, name) for name in self._extras}
            calls.append(functools.partial(self._function, sample.completion, sample.row, **extras))
        return calls

    def _trl_arguments(self, request: Scoring) -> dict[str, Any]:
        samples, plan = request.samples, self._plan
        given: dict[str, Any] = {
            key: [s.row.get(key) for s in samples] for key in {*plan.fields, *samples[0].row}
        }
        prompts = given["prompts"] = given.pop(plan.prompt_key)
        is_chat = not isinstance(prompts[0], str)
        given["completions"] = [_replies(s) if is_chat else s.completion for s in samples]
        given["completion_ids"] = [s.token_ids for s in samples]
        given["trainer_state"] = SimpleNamespace(global_step=request.step, max_steps=plan.steps)
        given["log_metric"] = given["log_extra"] = lambda *args, **kwargs: None  # TRL's logging
        return {k: v for k, v in given.items() if self._has_kwargs or k in self._params}

    def _checked(self, results: list[Any], count: int) -> list[Score]:
        if not self._is_batch:
            return [as_result(result) for result in results]
        (values,) = results
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, list | tuple) and len(values) == count:
            return [None if _is_absent(value) else as_result(value) for value in values]
        message = f"the reward returned {excerpt(values)}, not a list of {count} numbers or dicts"
        return [values if isinstance(values, Cause) else Cause("ValueError", message)] * count


def _replies(sample: Sample) -> list[Message]:
    """The messages after the prompt, up to the model's last one."""
    replies = sample.messages[-sample.replies :]
    return replies[: max(n for n, m in enumerate(replies, 1) if m["role"] == "assistant")]


def _is_absent(value: Any) -> bool:
    """TRL takes NaN, like None, to mean that a reward does not apply."""
    value = value.tolist() if getattr(value, "shape", None) == () else value
    return value is None or (isinstance(value, float) and math.isnan(value))
