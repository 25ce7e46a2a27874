"""The endpoint's side of one training episode: its limits, its retries and its record.

`reply` runs on the server's thread, and hands each request to the worker's event loop. All else
runs on that loop.
"""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from headrace.core import clock
from headrace.llm.agents.completer import Completer, Exchange
from headrace.llm.endpoint.types import ChatReply, ChatRequest, ContextLengthError, RequestError
from headrace.llm.types import Request

Start = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]


@dataclass
class _Call:
    request: ChatRequest
    answer: asyncio.Task[Exchange | RequestError]
    is_abandoned: bool = False
    """Whether its client disconnected, and has not asked again."""
    is_delivered: bool = False


class EpisodeSession:
    """A `Session` that samples with the run's settings, and records what the agent was given.

    A call goes on when its client disconnects, so that a retry gets the same answer. An answer that
    no client received is not trained on.
    """

    def __init__(
        self,
        completer: Completer,
        defaults: Request,
        max_turns: int,
        start: Start,
        on_request: Callable[[ChatRequest], None],
    ) -> None:
        """`start` creates a task whose errors end the worker, as those of an engine must."""
        self._completer, self._defaults, self._max_turns = completer, defaults, max_turns
        self._start, self._on_request = start, on_request
        self._loop = asyncio.get_running_loop()
        self._calls: list[_Call] = []
        self._numbers = itertools.count()
        self._open_requests = 0
        self._busy_since = 0.0
        self._ended = ""
        self.model_seconds = 0.0
        """The time in which at least one request was waiting for the model."""
        self.last_reply_at = 0.0
        self.refusal = ""
        """Why the latest request was refused, if it was."""
        self.is_truncated = False
        """Whether the episode ran out of turns or time, or its last request out of tokens."""

    @property
    def is_waiting(self) -> bool:
        return self._open_requests > 0

    @property
    def exchanges(self) -> list[Exchange]:
        """The answers that reached the agent, in the order of its requests."""
        results = (call.answer.result() for call in self._calls if call.is_delivered)
        return [result for result in results if isinstance(result, Exchange)]

    async def reply(self, request: ChatRequest) -> ChatReply:
        # Counted on this thread, since a learner in the worker's process may hold its loop up.
        if not self._open_requests:
            self._busy_since = clock.now()
        self._open_requests += 1
        try:
            answering = asyncio.run_coroutine_threadsafe(self._answered(request), self._loop)
            call = await asyncio.wrap_future(answering)
            if not call or call.answer.cancelled():
                raise RequestError(self._ended, code="episode_limit_reached")
            if isinstance(result := call.answer.result(), RequestError):
                raise result
            call.is_delivered, self.last_reply_at = True, clock.now()
            return result.reply
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self.model_seconds += clock.now() - self._busy_since

    def stop_answering(self, why: str) -> None:
        """Refuse every later request."""
        self._ended = self._ended or why

    def close(self) -> None:
        self.stop_answering("the episode has ended")
        for call in self._calls:
            call.answer.cancel()

    async def _answered(self, request: ChatRequest) -> _Call | None:
        """Return the request's call once that has ended, or None if it may not be made."""
        if not (call := self._first_attempt(request)):
            if len(self._calls) >= self._max_turns:
                limit = self._max_turns
                self.stop_answering(f"the episode has had its {limit} replies (llm.max_turns)")
            if self._ended:
                self.refusal, self.is_truncated = self._ended, True
                return None
            self._on_request(request)
            defaults = replace(self._defaults, seed=(*self._defaults.seed, next(self._numbers)))
            call = _Call(
                replace(request, is_retry=False), self._start(self._run(request, defaults))
            )
            self._calls.append(call)
        call.is_abandoned = False
        try:
            await asyncio.wait([call.answer])
        except asyncio.CancelledError:
            call.is_abandoned = True
            raise
        return call

    def _first_attempt(self, request: ChatRequest) -> _Call | None:
        """The call that this request repeats. An agent may also ask twice for two samples."""
        plain = replace(request, is_retry=False)
        same = [call for call in reversed(self._calls) if call.request == plain]
        abandoned = [call for call in same if call.is_abandoned and not call.is_delivered]
        return next(iter(abandoned or (same if request.is_retry else [])), None)

    async def _run(self, request: ChatRequest, defaults: Request) -> Exchange | RequestError:
        try:
            exchange = await self._completer.complete(request, defaults)
        except RequestError as error:
            self._calls = [c for c in self._calls if c.answer is not asyncio.current_task()]
            self.refusal, self.is_truncated = str(error), isinstance(error, ContextLengthError)
            return error
        if not self._ended:  # an agent may recover from a full context, by shortening it
            self.refusal, self.is_truncated = "", False
        return exchange
