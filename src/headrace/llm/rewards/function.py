"""Calling one reward function with the arguments that its signature asks for."""

import asyncio
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from headrace.diagnose.failure import Cause
from headrace.errors import InputError
from headrace.llm.data.fields import ABSENT, VERL_ANSWER, field_of
from headrace.llm.limits import USER_ERRORS, excerpt
from headrace.llm.rewards.format import has_format
from headrace.llm.rewards.results import as_result
from headrace.llm.rewards.sample import Sample, Score, Scoring
from headrace.llm.rewards.transient import failure_of
from headrace.llm.types import Message, RewardResult
from headrace.sandbox.user_code import Spec, as_input_error, deserialize, load_callable

if TYPE_CHECKING:
    from headrace.llm.rewards.loading import RewardPlan

_EXTRAS = ("messages", "finish_reason", "token_ids")
_VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_NAMES = {
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
}


class RewardFunction:
    """One reward function, which takes `(completion, row)`, TRL's lists or verl's arguments."""

    def __init__(self, spec: Spec, plan: "RewardPlan") -> None:
        with as_input_error("llm.reward failed to load"):
            self._function = function = load_callable(deserialize(spec), "llm.reward")
        self._plan = plan
        self.is_async = any(map(inspect.iscoroutinefunction, [function, type(function).__call__]))
        signature = inspect.signature(function)
        self._params = signature.parameters
        self._has_kwargs = any(p.kind is p.VAR_KEYWORD for p in self._params.values())
        self._is_verls = {"solution_str", "ground_truth"} <= self._params.keys()
        self.is_batch = not self._is_verls and self._is_in_trls_style()
        self.together = self.is_batch or self.is_async
        self._extras = [name for name in _EXTRAS if name in list(self._params)[2:]]
        if getattr(function, "func", None) is has_format:
            self._extras.append("prefill")
        try:
            if self._is_verls:
                signature.bind(**self._accepted(dict.fromkeys([*_VERL_NAMES, *self._extras])))
            elif not self.is_batch:
                signature.bind("completion", "row", **dict.fromkeys(self._extras))
        except TypeError as error:
            raise InputError(
                f"llm.reward takes {signature} ({error}); it should take (completion, row), "
                f"and may also name {', '.join(_EXTRAS)}; or, as in TRL, (completions, **kwargs); "
                f"or, as in verl, ({', '.join(_VERL_NAMES)})"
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
                results.append(failure_of(error))
        return self._checked(results, len(request.samples))

    async def score_async(self, request: Scoring) -> list[Score]:
        async def attempt(call: Callable[[], Any]) -> Any:
            try:
                return await call()
            except USER_ERRORS as error:
                return failure_of(error)

        results = await asyncio.gather(*map(attempt, self._calls(request)))
        return self._checked(results, len(request.samples))

    def _calls(self, request: Scoring) -> list[Callable[[], Any]]:
        if self.is_batch:
            return [functools.partial(self._function, **self._trl_arguments(request))]
        calls: list[Callable[[], Any]] = []
        for sample in request.samples:
            extras = {name: getattr(sample, name) for name in self._extras}
            if self._is_verls:
                calls.append(functools.partial(self._call_as_verl, sample, extras))
            else:
                arguments = sample.completion, sample.row
                calls.append(functools.partial(self._function, *arguments, **extras))
        return calls

    def _call_as_verl(self, sample: Sample, extras: dict[str, Any]) -> Any:
        row, key = sample.row, self._plan.answer_key
        # A verl row may have kept the whole worked solution as its `answer`.
        truth = field_of(row, VERL_ANSWER, ABSENT) if key == "answer" else ABSENT
        if truth is ABSENT and (truth := field_of(row, key, ABSENT)) is ABSENT:
            raise LookupError(f"the row has no {key!r} for ground_truth; set llm.answer_key")
        values = row.get("data_source"), sample.completion, truth, row.get("extra_info") or {}
        given = dict(zip(_VERL_NAMES, values, strict=True))
        return self._function(**self._accepted(given), **extras)

    def _accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in given.items() if self._has_kwargs or k in self._params}

    def _trl_arguments(self, request: Scoring) -> dict[str, Any]:
        samples, plan = request.samples, self._plan
        given: dict[str, Any] = {
            key: [s.row.get(key) for s in samples] for key in {*plan.fields, *samples[0].row}
        }
        given.pop(plan.prompt_key, None)
        # The rows of an agent need no prompt, since it builds its own messages.
        prompts = given["prompts"] = [s.row.get(plan.prompt_key) or s.prompt for s in samples]
        is_chat = not isinstance(prompts[0], str)
        given["completions"] = [_replies(s) if is_chat else s.completion for s in samples]
        given["completion_ids"] = [s.token_ids for s in samples]
        given["trainer_state"] = SimpleNamespace(global_step=request.step, max_steps=plan.steps)
        given["log_metric"] = given["log_extra"] = lambda *args, **kwargs: None  # TRL's logging
        return self._accepted(given)

    def _checked(self, results: list[Any], count: int) -> list[Score]:
        if self._is_verls:
            return [_with_accuracy(as_result(result)) for result in results]
        if not self.is_batch:
            return [as_result(result) for result in results]
        (values,) = results
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, list | tuple) and len(values) == count:
            return [None if _is_absent(value) else as_result(value) for value in values]
        message = f"the reward returned {excerpt(values)}, not a list of {count} numbers or dicts"
        return [values if isinstance(values, Cause) else Cause("ValueError", message)] * count


def _with_accuracy(result: RewardResult | Cause) -> Score:
    """verl's rewards say whether an answer is right under `acc`."""
    if isinstance(result, Cause) or result.correct is not None:
        return result
    accuracy = result.numbers.get("acc")
    return replace(result, correct=bool(accuracy)) if accuracy in (0, 1) else result


def _replies(sample: Sample) -> list[Message]:
    """The messages after the prompt, up to the model's last one."""
    replies = sample.messages[len(sample.prompt) :]
    last = max((n for n, m in enumerate(replies, 1) if m["role"] == "assistant"), default=0)
    return replies[:last]


def _is_absent(value: Any) -> bool:
    """TRL takes NaN, like None, to mean that a reward does not apply."""
    value = value.tolist() if getattr(value, "shape", None) == () else value
    return value is None or (isinstance(value, float) and math.isnan(value))
