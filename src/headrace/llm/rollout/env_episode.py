"""Episodes in which the model alternates with an environment. Tools are one kind of environment."""

import asyncio
import functools
import itertools
from concurrent import futures
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.config.llm import LLMConfig
from headrace.config.rollout import RolloutConfig
from headrace.core import clock
from headrace.diagnose.failure import Cause
from headrace.llm.data.chat import Chat
from headrace.llm.envs.server import EVERY, EnvRequest, EpisodePlan, StepResult
from headrace.llm.limits import cause_of
from headrace.llm.rewards.loading import ENV
from headrace.llm.rewards.results import episode_result
from headrace.llm.rollout.conversation import Conversation
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.llm.rollout.group import Generate, OpenGroup, call
from headrace.llm.rollout.session_queue import SessionQueue
from headrace.llm.types import RewardResult, Trajectory
from headrace.sandbox.concurrent_pool import ConcurrentPool

_CLOSE_TIMEOUT_S = 1


class EnvEpisodes:
    """Runs the episodes of `llm.env` or `llm.tools`, in processes that it owns."""

    def __init__(
        self,
        llm: LLMConfig,
        rollout: RolloutConfig,
        plan: EpisodePlan,
        chat: Chat,
        loop: SteppedLoop,
        warn_s: float,
        stop_tokens: frozenset[int] = frozenset(),
    ) -> None:
        self._llm, self._plan, self._chat, self._loop = llm, plan, chat, loop
        self._stop_tokens = stop_tokens
        processes, limits = rollout.reward_processes, (rollout.call_timeout_s, warn_s)
        # An episode's state lives in one process, so each pool has just one.
        pool = functools.partial(ConcurrentPool, plan.service, min(processes, 1))
        self.pools = [pool(*limits) for _ in range(processes or 1)]
        self.waiting = 0
        """How many episodes are waiting for their environment."""
        self._episode_ids = itertools.count()
        self._queue = SessionQueue(llm.episode_timeout_s)

    def close(self) -> None:
        with ExitStack() as stack:
            for pool in self.pools:
                stack.enter_context(closing(pool))
            used = self.pools[: next(self._episode_ids)]
            futures.wait([pool.submit(EnvRequest(EVERY)) for pool in used], _CLOSE_TIMEOUT_S)

    async def run(
        self, trajectory: Trajectory, group: OpenGroup, index: int, generate: Generate
    ) -> None:
        llm, task, episode_id = self._llm, group.task, next(self._episode_ids)
        pool = self.pools[episode_id % len(self.pools)]
        # Deferred, so that the time runs from the worker's first slice of work on the episode.
        deadline = await self._loop.defer(clock.now) + llm.episode_timeout_s

        async def call_env(**fields: Any) -> Any:
            ask = functools.partial(call, self._loop, group, pool, EnvRequest(episode_id, **fields))
            self.waiting += 1
            try:
                return await (self._queue.open(ask) if "row" in fields else ask())
            finally:
                self.waiting -= 1

        # The episodes of a group are compared, so their environments all get the same seed.
        env_seed = int(np.random.default_rng(task.request.seed).integers(1 << 30))
        earned: list[RewardResult] = []
        conversation = Conversation(self._chat, task, trajectory, self._stop_tokens)
        try:
            reply: StepResult | Cause
            reply, queued_s = await call_env(
                row=task.row, seed=env_seed, is_evaluation=task.is_evaluation
            )
            deadline += queued_s
            if isinstance(reply, StepResult) and reply.messages:
                trajectory.messages = self._chat.opening(reply.messages)
                trajectory.prompt_messages = len(trajectory.messages)
            for number in range(llm.max_turns):
                if isinstance(reply, Cause) or reply.done:
                    break
                try:
                    context = conversation.context()
                except ValueError as error:
                    reply = replace(cause_of(error), traceback=None)
                    break
                room = min(task.max_episode_tokens - len(context), llm.max_new_tokens)
                if room < 1 or (number and clock.now() > deadline):
                    trajectory.finish_reason = "length"
                    break
                request = replace(task.request, prompt=context, samples=1, max_new_tokens=room)
                seed = (*request.seed, index, number)
                turn = await generate(group, replace(request, seed=seed), 0)
                said = conversation.add_turn(turn, seed, has_tools=not self._plan.env)
                if said.error:
                    reply = StepResult([{"role": "tool", "name": "", "content": said.error}])
                else:
                    reply = await call_env(message=said.message)
                if isinstance(reply, StepResult):
                    trajectory.messages += reply.messages
                    turn.reward = reply.reward.score
                    earned.append(reply.reward)
                    if reply.is_cut and not reply.done:  # no further turn could fit
                        trajectory.finish_reason = "length"
                        break
        except asyncio.CancelledError:  # not `finally`: see `group.py`
            self._loop.defer(lambda: pool.submit(EnvRequest(episode_id)))
            raise
        if isinstance(reply, Cause) or not reply.done:
            self._loop.defer(lambda: pool.submit(EnvRequest(episode_id)))
        if isinstance(reply, Cause):
            trajectory.scores[ENV] = reply
        elif self._plan.env:
            trajectory.scores[ENV] = episode_result(earned)
