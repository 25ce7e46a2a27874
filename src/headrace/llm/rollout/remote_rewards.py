"""Calling the rewards that use a server: within the rate limit, and again after a failure.

All waiting happens here, in the worker, so it holds no reward process and counts against no call's
time limit.

Threads: the `rewards` thread starts with the first such call, and its event loop owns the throttles
and the judge's connections. The worker's own loop would stall them during each step of the engine.
"""

import asyncio
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from headrace.config.rollout import RolloutConfig
from headrace.core import clock
from headrace.diagnose.failure import Cause
from headrace.llm.rewards.judge_client import JudgeClient
from headrace.llm.rewards.loading import RewardPlan
from headrace.llm.rewards.rate_limit import DEFAULT_CONCURRENCY
from headrace.llm.rewards.sample import Poll, RewardCall, Sample, Score
from headrace.llm.rewards.throttle import Throttle
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.llm.rollout.group import OpenGroup, call
from headrace.sandbox.pool import ProcessPool


class RemoteRewards:
    """A worker's throttled calls. Await its methods on the worker's loop."""

    def __init__(
        self,
        plan: RewardPlan,
        rollout: RolloutConfig,
        pool: ProcessPool,
        loop: SteppedLoop,
        warn_s: float,
    ) -> None:
        self._plan, self._rollout, self._pool, self._worker_loop = plan, rollout, pool, loop
        limit, timeout_s = plan.limit, rollout.call_timeout_s
        shared = Throttle(limit.per_second, limit.concurrency, limit.retry_s)
        self._throttles = defaultdict(
            lambda: Throttle(None, DEFAULT_CONCURRENCY, limit.retry_s),
            dict.fromkeys(limit.rewards, shared),
        )
        self._clients = {name: JudgeClient(one, timeout_s) for name, one in plan.judges.items()}
        self._free_processes = asyncio.Semaphore(max(rollout.reward_processes, 1))
        self._async_processes: dict[str, _AsyncProcess] = {}
        self._warn_s = warn_s
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve()), name="rewards", daemon=True
        )

    async def judge(self, group: OpenGroup, name: str, samples: list[Sample]) -> list[Score]:
        client, throttle = self._clients[name], self._throttles[name]
        ask = functools.partial(
            client.ask, client.judge.question(samples, group.id), group.call_times
        )
        return await self._on_thread(throttle.retrying(lambda: throttle.admit(ask)))

    async def call(
        self, group: OpenGroup, request: RewardCall, is_async: bool, failed: list[Score] | None
    ) -> list[Score]:
        """Make a call to one of the user's functions, or repeat one that gave `failed`."""
        throttle = self._throttles[request.name]
        make = self._call_async if is_async and self._rollout.reward_processes else self._call_plain
        attempt = functools.partial(make, throttle, group, request)
        return await self._on_thread(throttle.retrying(attempt, failed))

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.result().call_soon_threadsafe(self._closing.set)
            self._thread.join()
        for process in self._async_processes.values():
            process.pool.close()

    async def _serve(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        await self._closing.wait()
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for task in calls:
            task.cancel()
        for process in self._async_processes.values():
            process.loaded.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        for client in self._clients.values():
            await client.close()

    async def _on_thread(self, work: Coroutine[Any, Any, list[Score]]) -> list[Score]:
        if not self._loop.done():
            self._thread.start()
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(work, self._loop.result())
        )

    async def _call_plain(
        self, throttle: Throttle, group: OpenGroup, request: RewardCall
    ) -> list[Score]:
        async def send() -> list[Score]:
            if self._rollout.reward_processes:
                sent = self._pool.submit(request, group.call_times)
            else:  # the function must run on the worker's own thread
                loop = self._worker_loop
                sent = asyncio.run_coroutine_threadsafe(
                    call(loop, group, self._pool, request), loop
                )
            answer = await asyncio.wrap_future(sent)
            return [answer] * len(request.scoring.samples) if isinstance(answer, Cause) else answer

        # Calls that were admitted and then queued for a process could start in a burst.
        async with self._free_processes:
            return await throttle.admit(send)

    async def _call_async(
        self, throttle: Throttle, group: OpenGroup, request: RewardCall
    ) -> list[Score]:
        if (name := request.name) not in self._async_processes:
            plan = replace(self._plan, specs={name: self._plan.specs[name]})
            process = _AsyncProcess(plan, self._rollout.call_timeout_s, self._warn_s)
            self._async_processes[name] = process
        process = self._async_processes[name]
        await asyncio.shield(process.loaded)
        return await throttle.admit(lambda: process.call(request, group.call_times))


class _AsyncProcess:
    """A reward process in which any number of calls to one async function are open at once."""

    def __init__(self, plan: RewardPlan, timeout_s: float, warn_s: float) -> None:
        self.pool = ProcessPool(plan.service, 1, timeout_s, warn_s)
        self._timeout_s = timeout_s
        self.loaded = self._poll({})
        self._numbers = itertools.count()
        self._unsent: dict[int, RewardCall] = {}
        self._open: set[int] = set()
        self._answers: dict[int, list[Score] | Cause] = {}
        self._exchange: asyncio.Task[None] | None = None

    async def call(self, request: RewardCall, times: list[tuple[float, float]]) -> list[Score]:
        began, number = clock.now(), next(self._numbers)
        self._unsent[number] = request
        while number not in self._answers:
            if not self._exchange or self._exchange.done():
                self._exchange = asyncio.create_task(self._send_and_collect())
            await self._exchange
        answer = self._answers.pop(number)
        times.append((clock.now() - began, 0.0))
        return [answer] * len(request.scoring.samples) if isinstance(answer, Cause) else answer

    async def _send_and_collect(self) -> None:
        calls, self._unsent = self._unsent, {}
        self._open.update(calls)
        ended = await self._poll(calls)
        if isinstance(ended, Cause):  # the process has died, and every open call with it
            ended = dict.fromkeys(self._open, ended)
        self._open.difference_update(ended)
        self._answers |= ended

    def _poll(self, calls: dict[int, RewardCall]) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self.pool.submit(Poll(calls, self._timeout_s)))
