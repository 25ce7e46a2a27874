"""Spacing, limiting and retrying one worker's calls to a server."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import tenacity

from headrace.diagnose.failure import Cause
from headrace.llm.rewards.sample import Score
from headrace.llm.rewards.transient import TOO_MANY_REQUESTS, Transient
from headrace.watchdog import heartbeat

_MARGIN = 1.05  # requests do not arrive as evenly as they are sent
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.5, max=10)
# Each 429 widens the gap between calls, within these bounds, and each success narrows it.
_WIDER, _NARROWER = 1.5, 0.95
_SHORTEST_GAP_S, _LONGEST_GAP_S = 0.05, 1.0


class Throttle:
    """The limits that some rewards share in one worker. Use it from one event loop."""

    def __init__(self, per_second: float | None, concurrency: int, retry_s: float) -> None:
        self._set_gap_s = _MARGIN / per_second if per_second else 0.0
        self._learnt_gap_s = 0.0
        self._slots, self._turn = asyncio.Semaphore(concurrency), asyncio.Lock()
        self._retry_s = retry_s
        self._started_at = self._paused_until = -math.inf
        self._refused_since = math.inf
        """When the first 429 since the last success arrived."""
        self._has_warned = False

    async def admit(self, call: Callable[[], Awaitable[list[Score]]]) -> list[Score]:
        """Make a call once the limits allow it."""
        async with self._turn:
            await self._slots.acquire()
            try:
                while (wait_s := self._next_start() - time.monotonic()) > 0:
                    await asyncio.sleep(wait_s)
            except asyncio.CancelledError:
                self._slots.release()
                raise
            self._started_at = time.monotonic()
        # A call that has begun keeps its slot to its end, even if its group is cancelled.
        return await asyncio.shield(self._run(call))

    async def retrying(
        self, attempt: Callable[[], Awaitable[list[Score]]], failed: list[Score] | None = None
    ) -> list[Score]:
        """Repeat `attempt` while it fails transiently. `failed` is what an earlier one gave."""
        earlier = [failed] if failed else []
        if failed:
            self._learn(failed[0])

        async def next_attempt() -> list[Score]:
            return earlier.pop() if earlier else await attempt()

        slept_s = 0.0  # after errors other than 429

        def is_spent(state: tenacity.RetryCallState) -> bool:
            nonlocal slept_s
            if _failure(state).status == TOO_MANY_REQUESTS:  # if others succeed, so will this one
                return self._refuses_all()
            slept_s += state.upcoming_sleep
            return slept_s - state.upcoming_sleep >= self._retry_s

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda scores: isinstance(scores[0], Transient)),
            wait=lambda state: _failure(state).retry_after_s + _BACK_OFF(state),
            stop=is_spent,
            before_sleep=self._warn,
            retry_error_callback=self._give_up,
        )
        return await retrying(next_attempt)

    async def _run(self, call: Callable[[], Awaitable[list[Score]]]) -> list[Score]:
        try:
            scores = await call()
            self._learn(scores[0])  # before the next call takes the slot
            return scores
        finally:
            self._slots.release()

    def _next_start(self) -> float:
        return max(self._started_at + max(self._set_gap_s, self._learnt_gap_s), self._paused_until)

    def _refuses_all(self) -> bool:
        return max(time.monotonic() - self._refused_since, 0) >= self._retry_s

    def _learn(self, score: Score) -> None:
        now = time.monotonic()
        if not isinstance(score, Transient):
            self._learnt_gap_s *= _NARROWER
            self._refused_since = math.inf
        elif score.status == TOO_MANY_REQUESTS:
            self._refused_since = min(self._refused_since, now)
            if self._refuses_all():  # the waiting calls should now fail without delay
                self._learnt_gap_s = 0.0
                return
            if now >= self._paused_until:  # the 429s of one burst count once
                gap_s = _WIDER * max(self._set_gap_s, self._learnt_gap_s)
                self._learnt_gap_s = min(max(gap_s, _SHORTEST_GAP_S), _LONGEST_GAP_S)
            pause_s = max(score.retry_after_s, self._learnt_gap_s)
            self._paused_until = max(self._paused_until, now + pause_s)

    def _warn(self, state: tenacity.RetryCallState) -> None:
        if not self._has_warned:
            self._has_warned = True
            heartbeat.notify(
                f"calls to a reward are failing, and are retried for up to {self._retry_s:g} s "
                f"(llm.rate_limit.retry_s)\n{_failure(state).brief}\nif the server is overloaded, "
                "set or lower llm.rate_limit.per_second or llm.rate_limit.max_concurrency"
            )

    def _give_up(self, state: tenacity.RetryCallState) -> list[Score]:
        assert state.outcome is not None
        last = _failure(state)
        message = f"{last.message} (given up after llm.rate_limit.retry_s, {self._retry_s:g} s)"
        return [Cause(last.type, message, last.traceback)] * len(state.outcome.result())


def _failure(state: tenacity.RetryCallState) -> Transient:
    assert state.outcome is not None
    failure: Transient = state.outcome.result()[0]
    return failure
