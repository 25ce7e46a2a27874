"""The environment server, which keeps an environment for each episode that is under way."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from headrace.diagnose.failure import Cause, shorten
from headrace.errors import InputError
from headrace.llm import limits
from headrace.llm.envs import openenv, skyrl
from headrace.llm.envs.calling import call_or_await
from headrace.llm.rewards.results import as_result
from headrace.llm.types import Message, RewardResult, Row
from headrace.log import ignoring
from headrace.sandbox.child import Service
from headrace.sandbox.dispatcher import PROCESS_LOST
from headrace.sandbox.user_code import Spec, as_input_error, deserialize, load_callable, serialize

if TYPE_CHECKING:
    from headrace.config.llm import LLMConfig


EVERY = -1
"""The episode id that stands for all episodes, in a request that closes them."""
_LONGEST_ROLE = 100
_NO_REWARD = RewardResult(0.0)


@dataclass(frozen=True)
class EnvRequest:
    """A request to an `EnvServer` about one episode.

    With a row it opens the episode, with a message it takes a step, and with neither it closes it.
    """

    episode: int
    row: Row | None = None
    seed: int = 0
    message: Message | None = None
    is_evaluation: bool = False

    def __str__(self) -> str:
        if self.message:
            return f"answering {self.message['content']!r}"
        return "opening an episode" if self.row else "closing an episode"


@dataclass(frozen=True)
class StepResult:
    """An environment's answer: its messages, the turn's reward, and whether the episode ended."""

    messages: list[Message] = field(default_factory=list)
    reward: RewardResult = _NO_REWARD
    done: bool = False
    is_cut: bool = False
    """Whether the messages were too long for any episode, and so have been shortened."""


@dataclass(frozen=True)
class EpisodePlan:
    """The environment or tools of a run, in a form that can be pickled."""

    env: Spec | None
    arguments: dict[str, Any] | bytes
    tools: list[Spec]
    prompt_key: str
    max_turns: int
    longest_reply: int
    """The most characters that are kept of one answer's messages."""
    for_evaluation: "EpisodePlan | None" = None
    """The same plan with `eval.env_config` in its arguments, if that is set."""

    @property
    def service(self) -> Service:
        what, setting = ("the environment", "llm.env") if self.env else ("a tool", "llm.tools")
        return Service(what, setting, functools.partial(EnvServer, self))


def plan_episodes(llm: "LLMConfig", *, for_other_processes: bool) -> EpisodePlan:
    portable = functools.partial(serialize, for_other_processes=for_other_processes)
    tools = llm.tools if isinstance(llm.tools, list) else [llm.tools]
    return EpisodePlan(
        env=llm.env and portable(llm.env, "llm.env"),
        arguments=portable(llm.env_config, "llm.env_config"),
        tools=[portable(tool, "llm.tools") for tool in tools],
        prompt_key=llm.prompt_key,
        max_turns=llm.max_turns,
        longest_reply=limits.longest_text(llm.max_episode_tokens),
    )


@dataclass
class _Episode:
    env: Any = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Keeps a request to close from overtaking a step."""
    variables: dict[ContextVar[Any], Any] = field(default_factory=dict)
    """The context variables that it has set, such as `decimal`'s. Each request is a new task."""


class EnvServer:
    """Answers `EnvRequest`s, and closes an episode's environment when it ends or fails.

    A child process awaits `answer` for many episodes at once. A call runs one request to its end.
    """

    def __init__(self, plan: EpisodePlan) -> None:
        self.schemas: list[dict[str, Any]] = []
        self._open: dict[int, _Episode] = {}
        self._longest_reply = plan.longest_reply
        self._runner = asyncio.Runner(
            loop_factory=asyncio.new_event_loop
        )  # one for all calls, since they may share an async client
        self._make: Callable[[], Any]
        if plan.env:
            self._make = _env_factory(plan)
        else:
            from headrace.llm.envs.tools import Toolbox  # pydantic is slow to import

            tools = Toolbox(plan.tools)
            self._make, self.schemas = lambda: tools, tools.schemas
        self._make_for_evaluation = plan.for_evaluation and _env_factory(plan.for_evaluation)

    def __call__(self, request: EnvRequest) -> StepResult | Cause:
        # `Runner.run` would hold back Ctrl-C until a plain function had returned.
        return self._runner.get_loop().run_until_complete(self.answer(request))

    async def answer(self, request: EnvRequest) -> StepResult | Cause:
        if request.episode == EVERY:
            await asyncio.gather(*map(self._close, list(self._open)))
            return StepResult(done=True)
        if request.row is not None:
            self._open[request.episode] = _Episode()
        if not (episode := self._open.get(request.episode)):
            return PROCESS_LOST if request.message else StepResult(done=True)
        async with episode.turn:
            given = copy_context()
            for variable, value in episode.variables.items():
                variable.set(value)
            try:
                reply = await self._answer(episode, request)
            except limits.USER_ERRORS as error:
                reply = limits.cause_of(error)
            episode.variables = {k: v for k, v in copy_context().items() if given.get(k) is not v}
            if isinstance(reply, Cause) or reply.done:
                await self._close(request.episode)
        return reply

    async def _close(self, number: int) -> None:
        with ignoring(*limits.USER_ERRORS, because="the episode's outcome is already known"):
            episode = self._open.pop(number, None)
            if close := episode and getattr(episode.env, "close", None):
                await call_or_await(close)

    async def _answer(self, episode: _Episode, request: EnvRequest) -> StepResult | Cause:
        if request.row is not None:
            make = (request.is_evaluation and self._make_for_evaluation) or self._make
            env = episode.env = await call_or_await(make)
            seeded = "seed" in inspect.signature(env.reset).parameters
            options = {"seed": request.seed} if seeded else {}
            opening = self._result(await call_or_await(env.reset, request.row, **options))
            if opening.is_cut:
                raise ValueError(
                    f"reset() returned more than {self._longest_reply:,} characters; "
                    "shorten that, or raise llm.max_episode_tokens"
                )
            return opening
        if request.message is None:
            return StepResult(done=True)
        result = await call_or_await(episode.env.step, request.message)
        if not (isinstance(result, tuple | list) and len(result) == 3):
            shown = limits.excerpt(result)
            raise TypeError(f"step() should return (messages, reward, done), not {shown}")
        reward = as_result(result[1], "step() gave the reward")
        if isinstance(reward, Cause):
            return reward
        return self._result(result[0], reward, bool(result[2]))

    def _result(
        self, given: Any, reward: RewardResult = _NO_REWARD, done: bool = False
    ) -> StepResult:
        """Check the environment's messages, and cut them before they leave this process."""
        kept, room = [], self._longest_reply
        for message in _messages(given):
            if (size := len(str(message))) > room:
                content = shorten(str(message["content"]), max(room, limits.LONGEST_EXCERPT))
                kept.append({"role": message["role"][:_LONGEST_ROLE], "content": content})
                return StepResult(_with_valid_text(kept), reward, done, is_cut=True)
            kept.append(message)
            room -= size
        return StepResult(_with_valid_text(kept), reward, done)


def _env_factory(plan: EpisodePlan) -> Callable[[], Any]:
    with as_input_error("llm.env failed to load"):
        source, arguments = deserialize(plan.env), deserialize(plan.arguments)
        if isinstance(source, str) and source.startswith(openenv.PREFIX):
            source = openenv.by_url(source, plan.prompt_key)
        by_id = isinstance(source, str) and source.startswith(skyrl.PREFIX)
        factory = skyrl.by_id(source) if by_id else load_callable(source, "llm.env")
    # An environment of skyrl-gym has `init` where ours have `reset`.
    if by_id or (hasattr(factory, "init") and not hasattr(factory, "reset")):
        with as_input_error("llm.env failed to load"):
            arguments = skyrl.default_config(source if by_id else factory) | arguments
        return lambda: skyrl.SkyRLEnv(factory, arguments, plan.prompt_key, plan.max_turns)
    if isinstance(factory, type) and not (hasattr(factory, "reset") and hasattr(factory, "step")):
        raise InputError("llm.env needs the methods reset(row) and step(message)")
    return lambda: factory(**_copy_containers(arguments))


def _copy_containers(value: Any) -> Any:
    """Copy lists and dicts, which an episode may change. Other objects, like clients, stay."""
    if type(value) is dict:
        return {key: _copy_containers(part) for key, part in value.items()}
    return [_copy_containers(part) for part in value] if type(value) is list else value


def _messages(given: Any) -> list[Message]:
    """Make a list of messages from what an environment returned. Text is one user message."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages = [given] if isinstance(given, dict) else list(given or [])
    for message in messages:
        has_content = isinstance(message, dict) and "content" in message
        if not (has_content and isinstance(message.get("role"), str)):
            shown = limits.excerpt(message)
            raise TypeError(f'a message needs a "role" and a "content", unlike {shown}')
        if limits.is_too_deep(message):
            raise ValueError(f"a message is {limits.TOO_DEEP}")
    return [dict(message) for message in messages]


def _with_valid_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_valid_text(key): _with_valid_text(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_valid_text(part) for part in value]
    return limits.valid_text(value) if isinstance(value, str) else value
