"""Calling `llm.agent`, in the process that runs it."""

import asyncio
import inspect
import os
from collections.abc import Mapping

from headrace.diagnose.failure import Cause
from headrace.errors import InputError
from headrace.llm import limits
from headrace.llm.agents.global_keys import KeyInGlobal, in_environment, in_modules
from headrace.llm.agents.results import as_agent_result
from headrace.llm.agents.types import AgentResult, Endpoint
from headrace.llm.types import Row
from headrace.sandbox.user_code import Spec, as_input_error, deserialize, load_callable

_LOOPBACK = ("127.0.0.1", "localhost")


def agent_variables(current: Mapping[str, str]) -> dict[str, str]:
    """The environment variables that every agent needs, given those that are set."""
    listed = ",".join(current.get(name, "") for name in ("no_proxy", "NO_PROXY")).split(",")
    hosts = dict.fromkeys(filter(None, map(str.strip, [*listed, *_LOOPBACK])))
    direct = "*" if "*" in hosts else ",".join(hosts)
    # OpenAI's Agents SDK would upload every episode, with the episode's key.
    tracing = "OPENAI_AGENTS_DISABLE_TRACING"
    return {"NO_PROXY": direct, "no_proxy": direct, tracing: current.get(tracing, "1")}


class FunctionAgent:
    """Runs episodes of `llm.agent`: a coroutine on the event loop, a plain function on a thread."""

    def __init__(self, function: Spec, longest_answer: int, *, shares_process: bool) -> None:
        self._longest_answer = longest_answer
        self._to_search = {False, True} if shares_process else set()
        self._keys: set[str] = set()  # those of the episodes that are under way
        self._key_is_in: str | None = None
        os.environ.update(agent_variables(os.environ))
        with as_input_error("llm.agent failed to load"):
            self._function = function = load_callable(deserialize(function), "llm.agent")
            signature = inspect.signature(function)
        try:
            signature.bind(None, None)
        except TypeError:
            name = getattr(function, "__name__", "run")
            raise InputError(
                f"llm.agent takes {signature}; write it as {name}(row, endpoint)"
            ) from None

    async def answer(self, request: tuple[Row, Endpoint]) -> AgentResult | KeyInGlobal:
        key = request[1].api_key
        # An agent may put the environment back at its end, so it is also read while others run.
        self._key_is_in = self._key_is_in or in_environment(self._keys)
        self._keys.add(key)
        result = await self._run(request)
        self._key_is_in = self._key_is_in or in_environment(self._keys)
        # Searching modules is slow, so it follows only the first failure and the first success.
        if (has_failed := isinstance(result, Cause)) in self._to_search and not self._key_is_in:
            self._to_search.remove(has_failed)
            self._key_is_in = in_modules(self._keys)
        self._keys.discard(key)
        return KeyInGlobal(result, self._key_is_in) if self._key_is_in else result

    async def _run(self, request: tuple[Row, Endpoint]) -> AgentResult:
        try:
            if inspect.iscoroutinefunction(self._function):
                value = self._function(*request)
            else:
                value, error = await asyncio.to_thread(self._call, *request)
                if error:
                    raise error
            value = await value if inspect.isawaitable(value) else value
            return as_agent_result(value, self._longest_answer)
        except BaseException as error:
            return limits.cause_of(_from_their_code(error))

    def _call(self, row: Row, endpoint: Endpoint) -> tuple[object, BaseException | None]:
        """Return the error too, since a future cannot carry `StopIteration`."""
        try:
            return self._function(row, endpoint), None
        except BaseException as error:
            return None, error


def _from_their_code(error: BaseException) -> BaseException:
    """Drop this module's frames from the start of the error's traceback."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return error.with_traceback(frames)
