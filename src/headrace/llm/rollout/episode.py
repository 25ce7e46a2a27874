"""Episodes, as coroutines that await `generate(...)`.

An episode never submits work from a `finally` block. The garbage collector runs those too, perhaps
inside another executor's `submit`, and that deadlocks because all executors share one lock.
"""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from headrace.config.llm import LLMConfig
from headrace.config.rollout import RolloutConfig
from headrace.core import clock
from headrace.diagnose.failure import Cause
from headrace.llm.data.messages import shown
from headrace.llm.data.prompts import Chat
from headrace.llm.envs.server import EVERY, EnvRequest, StepResult
from headrace.llm.limits import cause_of
from headrace.llm.preflight import ScoringSpec
from headrace.llm.rewards.format import open_tag
from headrace.llm.rewards.loading import ENV, Sample, Scores, Scoring
from headrace.llm.rewards.results import episode_result
from headrace.llm.rollout.event_loop import SteppedLoop, outside_any_loop
from headrace.llm.types import PromptTask, Request, RewardResult, Trajectory, Turn
from headrace.sandbox.pool import ProcessPool

_CLOSE_TIMEOUT_S = 1
_TAG_TOKENS = 32  # enough for a tag, even at one token for each character


@dataclass
class OpenGroup:
    """A group whose episodes are running, and the time that they have used."""

    id: int
    task: PromptTask
    version: int
    requests: dict[int, int] = field(default_factory=dict)
    """The engine's id for each unfinished request, by the `id()` of the `Request`."""
    began: float = field(default_factory=time.time)
    last_completion_at: float = field(default_factory=time.time)
    latency: float = 0.0
    """The seconds of the engine's steps in which the group had a request."""
    engine_share: float = 0.0
    """The group's part of those seconds, which are split evenly among the groups in a step."""
    call_times: list[tuple[float, float]] = field(default_factory=list)
    """The wall and CPU seconds of each call to a sandbox process."""
    future: asyncio.Task[None] = field(init=False)


Generate = Callable[[OpenGroup, Request, int], Coroutine[Any, Any, Turn]]
"""`await generate(group, request, index)` gives the request's `index`th sample."""


class EpisodeRunner:
    """Runs episodes and scores them. It owns the loop, and the reward and environment processes."""

    def __init__(
        self, llm: LLMConfig, rollout: RolloutConfig, spec: ScoringSpec, chat: Chat, warn_s: float
    ) -> None:
        self._llm, self._spec, self._chat = llm, spec, chat
        processes, limits = rollout.reward_processes, (rollout.call_timeout_s, warn_s)
        self.env_pools: list[ProcessPool] = []
        with outside_any_loop():  # with no processes, the user's code is loaded here
            self.reward_pool = ProcessPool(spec.rewards.service, processes, *limits)
            if spec.episodes:  # an episode's state lives in one process, so each pool has just one
                pool = functools.partial(ProcessPool, spec.episodes.service, min(processes, 1))
                self.env_pools = [pool(*limits) for _ in range(processes or 1)]
        self.env_calls = 0
        """How many episodes are waiting for their environment."""
        self._episode_ids = itertools.count()
        self.loop = SteppedLoop()

    async def run(self, group: OpenGroup, index: int, generate: Generate) -> Trajectory:
        """Run a group's `index`th episode, and apply the rewards that score one at a time."""
        task = group.task
        trajectory = Trajectory(messages=list(task.messages), prompt_messages=len(task.messages))
        if self.env_pools:
            await self._run_multi_turn(trajectory, group, index, generate)
        else:
            _add_turn(trajectory, await generate(group, task.request, index))
        if self._spec.rewards.specs and not _has_failed(trajectory):
            await self._score(group, [trajectory], Scoring([self._sample(trajectory, task)]))
        return trajectory

    async def score_together(self, group: OpenGroup, episodes: list[Trajectory], step: int) -> None:
        """Apply the rewards that score a group in one call."""
        names = self._spec.rewards.specs.keys()
        if unscored := [t for t in episodes if not (_has_failed(t) or names <= t.scores.keys())]:
            samples = [self._sample(trajectory, group.task) for trajectory in unscored]
            await self._score(group, unscored, Scoring(samples, together=True, step=step))

    def close(self) -> None:
        with outside_any_loop(), closing(self.loop), ExitStack() as stack:
            for pool in [self.reward_pool, *self.env_pools]:
                stack.enter_context(closing(pool))
            used = self.env_pools[: next(self._episode_ids)]
            futures.wait([pool.submit(EnvRequest(EVERY)) for pool in used], _CLOSE_TIMEOUT_S)

    async def _run_multi_turn(
        self, trajectory: Trajectory, group: OpenGroup, index: int, generate: Generate
    ) -> None:
        """Alternate between the model and the environment. Tools are one kind of environment."""
        llm, task, episode_id = self._llm, group.task, next(self._episode_ids)
        pool = self.env_pools[episode_id % len(self.env_pools)]
        # Deferred, so that the time runs from the worker's first slice of work on the episode.
        deadline = await self.loop.defer(clock.now) + llm.episode_timeout_s

        async def call_env(**fields: Any) -> Any:
            self.env_calls += 1
            try:
                return await self._call(group, pool, EnvRequest(episode_id, **fields))
            finally:
                self.env_calls -= 1

        # The episodes of a group are compared, so their environments all get the same seed.
        env_seed = int(np.random.default_rng(task.request.seed).integers(1 << 30))
        earned: list[RewardResult] = []
        try:
            reply: StepResult | Cause = await call_env(
                row=task.row, seed=env_seed, is_evaluation=task.is_evaluation
            )
            if isinstance(reply, StepResult) and reply.messages:
                trajectory.messages = self._chat.opening(reply.messages)
                trajectory.prompt_messages = len(trajectory.messages)
            for number in range(llm.max_turns):
                if isinstance(reply, Cause) or reply.done:
                    break
                try:
                    context = self._context(trajectory, task)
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
                _add_turn(trajectory, turn)
                message = self._chat.with_tool_calls(trajectory.messages[-1], turn)
                reply = await call_env(message=message)
                if isinstance(reply, StepResult):
                    trajectory.messages += reply.messages
                    turn.reward = reply.reward.score
                    earned.append(reply.reward)
                    if reply.is_cut and not reply.done:  # no further turn could fit
                        trajectory.finish_reason = "length"
                        break
        except asyncio.CancelledError:  # not `finally`: see the module's docstring
            self.loop.defer(lambda: pool.submit(EnvRequest(episode_id)))
            raise
        if isinstance(reply, Cause) or not reply.done:
            self.loop.defer(lambda: pool.submit(EnvRequest(episode_id)))
        if isinstance(reply, Cause):
            trajectory.scores[ENV] = reply
        elif ENV in self._spec.reward_names:
            trajectory.scores[ENV] = episode_result(earned)

    def _context(self, trajectory: Trajectory, task: PromptTask) -> list[int]:
        last, limit = trajectory.turns[-1] if trajectory.turns else None, task.max_episode_tokens
        chat = self._chat.for_row(task.row)
        context = chat.context(trajectory.messages, last, trajectory.prompt_messages)
        if not last and len(context) >= limit:
            raise ValueError(
                f"the episode opens with {len(context)} tokens, which leaves no room in {limit}; "
                "raise llm.max_episode_tokens"
            )
        return context

    def _sample(self, trajectory: Trajectory, task: PromptTask) -> Sample:
        return Sample(
            completion=trajectory.last_text,
            row=task.row,
            messages=trajectory.messages,
            finish_reason=trajectory.finish_reason,
            token_ids=[token for turn in trajectory.turns for token in turn.completion.tokens],
            replies=len(trajectory.messages) - trajectory.prompt_messages,
            prefill=self._prefill(trajectory),
        )

    def _prefill(self, trajectory: Trajectory) -> str:
        """The start of the last reply that the row or the chat template wrote for the model."""
        turns, last_prompt = trajectory.turns, trajectory.messages[trajectory.prompt_messages - 1]
        if turns and (tag := open_tag(self._chat.decode(turns[-1].context[-_TAG_TOKENS:]))):
            return tag
        return shown(last_prompt) if len(turns) == 1 and last_prompt["role"] == "assistant" else ""

    async def _score(self, group: OpenGroup, episodes: list[Trajectory], request: Scoring) -> None:
        scores: list[Scores] | Cause = await self._call(group, self.reward_pool, request)
        for index, trajectory in enumerate(episodes):
            trajectory.scores |= {"": scores} if isinstance(scores, Cause) else scores[index]

    async def _call(self, group: OpenGroup, pool: ProcessPool, request: Any) -> Any:
        future = await self.loop.defer(lambda: pool.submit(request, group.call_times))
        return future.result() if future.done() else await asyncio.wrap_future(future)


def _add_turn(trajectory: Trajectory, turn: Turn) -> None:
    trajectory.turns.append(turn)
    trajectory.messages.append({"role": "assistant", "content": turn.text})
    if trajectory.finish_reason != "length":
        trajectory.finish_reason = turn.completion.finish_reason


def _has_failed(trajectory: Trajectory) -> bool:
    return any(isinstance(score, Cause) for score in trajectory.scores.values())
