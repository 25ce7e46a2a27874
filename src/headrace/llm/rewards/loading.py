"""Loading the functions that `llm.reward` names, and calling them.

The driver makes a `RewardPlan`, and each reward process loads it as `Rewards`. A call that fails
gives a `Cause`, and never counts as a reward of 0.
"""

import asyncio
import functools
import importlib.util
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from headrace.diagnose.failure import Cause
from headrace.errors import InputError, suggest
from headrace.llm.agents.types import AGENT
from headrace.llm.limits import LARGEST_REWARD, as_reward
from headrace.llm.rewards.builtin import BUILTINS
from headrace.llm.rewards.format import has_format
from headrace.llm.rewards.function import RewardFunction
from headrace.llm.rewards.judge import JUDGE, Judge
from headrace.llm.rewards.rate_limit import RateLimit, divide
from headrace.llm.rewards.sample import Offer, Poll, Postponed, RewardCall, Score
from headrace.llm.rewards.sample import Sample as Sample
from headrace.llm.rewards.sample import Scores as Scores
from headrace.llm.rewards.sample import Scoring as Scoring
from headrace.llm.rewards.transient import TOO_MANY_REQUESTS, Transient
from headrace.llm.types import RewardResult
from headrace.sandbox.child import Service
from headrace.sandbox.user_code import Spec, serialize

if TYPE_CHECKING:
    from headrace.config.judge import RateLimitConfig
    from headrace.config.llm import LLMConfig

ENV = "env"
_POLL_S = 0.02


@dataclass(frozen=True)
class RewardPlan:
    """The reward functions of a run and their weights, in a form that can be pickled."""

    specs: dict[str, Spec | Judge]
    weights: Sequence[float] = ()
    prompt_key: str = "prompt"
    steps: int = 0
    fields: Collection[str] = ()
    """The names of the data set's fields. TRL passes None for one that a row lacks."""
    limit: RateLimit = field(default_factory=RateLimit)
    answer_key: str = "answer"

    @property
    def judges(self) -> dict[str, Judge]:
        """The built-in judge, by its name. The worker calls it, and no reward process does."""
        return {name: spec for name, spec in self.specs.items() if isinstance(spec, Judge)}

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


def plan_rewards(
    llm: "LLMConfig", steps: int, *, for_other_processes: bool, workers: int = 1
) -> RewardPlan:
    """`workers` is the number of rollout and evaluation workers, which share `llm.rate_limit`."""
    factors = {
        "reward_weights": llm.reward_weights,
        "truncation_penalty": [llm.truncation_penalty],
        "overlong_penalty": [llm.overlong_penalty],
        "on_reward_error": [] if isinstance(llm.on_reward_error, str) else [llm.on_reward_error],
    }
    for setting, values in factors.items():
        if not all(abs(value) <= LARGEST_REWARD for value in values):
            raise InputError(f"llm.{setting} is past the limit of {LARGEST_REWARD:g}; lower it")
    specs: dict[str, Spec | Judge] = {}
    remote = []  # the rewards that may call a server
    for reward in llm.rewards:
        name = _name(reward)
        while name in specs or name == ENV or (name == AGENT and llm.has_agent):
            name += "_"
        if reward == JUDGE:
            specs[name] = Judge.of(llm)
            remote.append(name)
            continue
        source = _resolved(reward, llm, for_other_processes) if isinstance(reward, str) else reward
        specs[name] = serialize(source, "llm.reward", for_other_processes=for_other_processes)
        if source is reward:  # it is the user's own
            remote.append(name)
    limit = divide(llm.rate_limit, workers, specs, remote)
    return RewardPlan(
        specs, llm.reward_weights, llm.prompt_key, steps, limit=limit, answer_key=llm.answer_key
    )


def limited_rewards(llm: "LLMConfig") -> list[str]:
    """Name those of the rewards that `llm.rate_limit` applies to."""
    if named := [name.rpartition(":")[2] for name in llm.rate_limit.rewards]:
        return [name for name in named if name in map(_name, llm.rewards)]
    remote = [r for r in llm.rewards if not isinstance(r, str) or r == JUDGE or ":" in r]
    return list(map(_name, remote))


def own_limit(llm: "LLMConfig") -> "RateLimitConfig":
    """Return `llm.rate_limit` for one source of a mix, which may lack the rewards that it names."""
    limit, names = llm.rate_limit, limited_rewards(llm)
    lifted = {} if names else {"per_second": None, "max_concurrency": None}
    return limit.model_copy(update={"rewards": limit.rewards and names} | lifted)


def _name(reward: Any) -> str:
    if isinstance(reward, str):
        return reward.rpartition(":")[2]
    reward = getattr(reward, "func", reward)
    return str(getattr(reward, "__name__", type(reward).__name__)).strip("<>")


def _resolved(reward: str, llm: "LLMConfig", is_sandboxed: bool) -> Spec:
    if reward == "reasoning_gym":
        from headrace.llm.data import reasoning_tasks  # which imports pydantic, slowly

        return reasoning_tasks.scorer(is_sandboxed=is_sandboxed)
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
        + (hint or suggest(reward, [*BUILTINS, "format", "reasoning_gym", JUDGE]))
    )


class Rewards:
    """A plan's reward functions, loaded. Calling it answers a request."""

    def __init__(self, plan: RewardPlan) -> None:
        self._rewards = {
            name: RewardFunction(spec, plan)
            for name, spec in plan.specs.items()
            if not isinstance(spec, Judge)
        }
        self._loop = asyncio.Runner()  # one for all calls, since a reward may keep an async client
        self._throttled = set(plan.limit.rewards)
        """The rewards that have a limit, or have met a 429."""
        self._open: dict[int, asyncio.Task[list[Score]]] = {}

    def __call__(self, request: Scoring | Offer | RewardCall | Poll) -> Any:
        if isinstance(request, Offer):
            return self._take_offer(request.scoring)
        if isinstance(request, RewardCall):
            return self._columns(request.scoring, [request.name])[request.name]
        if isinstance(request, Poll):
            return self._loop.run(self._poll(request))
        return _by_sample(request, self._columns(request, self._due(request)))

    def _due(self, request: Scoring) -> list[str]:
        return [name for name, r in self._rewards.items() if r.together == request.together]

    def _columns(self, request: Scoring, names: list[str]) -> dict[str, list[Score]]:
        due = {name: self._rewards[name] for name in names}
        columns = {name: r.score(request) for name, r in due.items() if not r.is_async}
        if waiting := {name: r for name, r in due.items() if r.is_async}:

            async def all_at_once() -> list[list[Score]]:
                return await asyncio.gather(*(r.score_async(request) for r in waiting.values()))

            columns |= zip(waiting, self._loop.run(all_at_once()), strict=True)
        return columns

    def _take_offer(self, request: Scoring) -> tuple[list[Scores], list[Postponed]]:
        due, places = self._due(request), list(range(len(request.samples)))
        columns = self._columns(request, [name for name in due if name not in self._throttled])
        postponed = []
        for name in due:
            reward = self._rewards[name]
            for call in [places] if reward.is_batch else [[place] for place in places]:
                if name not in columns:
                    postponed.append(Postponed(name, call, reward.is_async))
                elif isinstance(failure := columns[name][call[0]], Transient):
                    postponed.append(Postponed(name, call, reward.is_async, [failure] * len(call)))
                    if failure.status == TOO_MANY_REQUESTS:
                        self._throttled.add(name)
        return _by_sample(request, columns), postponed

    async def _poll(self, request: Poll) -> dict[int, list[Score]]:
        for number, call in request.calls.items():
            self._open[number] = asyncio.create_task(self._in_time(call, request.timeout_s))
        if self._open:
            await asyncio.wait(self._open.values(), timeout=_POLL_S)
        ended = [number for number, task in self._open.items() if task.done()]
        return {number: self._open.pop(number).result() for number in ended}

    async def _in_time(self, call: RewardCall, timeout_s: float) -> list[Score]:
        running = asyncio.create_task(self._rewards[call.name].score_async(call.scoring))
        await asyncio.wait([running], timeout=timeout_s)
        if not running.cancel():
            return running.result()
        cause = Cause("TimeoutError", f"the reward did not return in {timeout_s:g} s")
        return [cause] * len(call.scoring.samples)


def _by_sample(request: Scoring, columns: dict[str, list[Score]]) -> list[Scores]:
    return [{name: columns[name][at] for name in columns} for at in range(len(request.samples))]
