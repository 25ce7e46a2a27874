"""Scoring given texts as if the model had written them, in the sandbox that training uses."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace

from headrace.config import Config
from headrace.core import clock
from headrace.core.types import Group
from headrace.diagnose.failure import Cause
from headrace.llm.data.chat import Chat
from headrace.llm.engines.protocol import StopConditions
from headrace.llm.limits import valid_text
from headrace.llm.model.loading import ModelInfo
from headrace.llm.preflight import ScoringSpec
from headrace.llm.rollout.episode import EpisodeRunner
from headrace.llm.rollout.group import OpenGroup
from headrace.llm.types import Completion, Request, Trajectory, Turn
from headrace.probe.llm.sampling import Sampled

_WAIT_S = 0.01
_LEAST_TIMEOUT_S = 5
_TIMES_AS_SLOW = 10  # a call is ended once it is this much slower than those on sampled answers


class Scorer:
    """Runs episodes in which every reply is a given text. It owns the sandbox's processes."""

    def __init__(
        self, config: Config, spec: ScoringSpec, chat: Chat, model: ModelInfo, sampled: Sampled
    ) -> None:
        llm = config.llm
        assert llm is not None
        self._sampled, self._rewards = sampled, spec.rewards
        self._tokenizer, self._end = model.tokenizer, sorted(model.stop_tokens)[:1]
        self.text = StopConditions(model.stop_tokens, llm.stop, model.tokenizer).text
        calls = [seconds for g in sampled.groups if g.cost for seconds in g.cost.rewards]
        calls += [g.cost.agent_seconds + g.cost.env_seconds for g in sampled.groups if g.cost]
        limit_s = config.rollout.call_timeout_s
        slowest = max((seconds for seconds in calls if seconds < limit_s), default=0)
        timeout_s = min(max(math.ceil(_TIMES_AS_SLOW * slowest), _LEAST_TIMEOUT_S), limit_s)
        rollout = config.rollout.model_copy(update={"call_timeout_s": timeout_s})
        self._runner = EpisodeRunner(llm, rollout, spec, chat, math.inf, model.stop_tokens)
        # Episodes that share an environment's process would all fail with one that ends it.
        self._at_once = max(rollout.reward_processes, 1)
        self.seconds = 0.0
        """The time spent on scoring so far."""

    def tokens(self, text: str) -> list[int]:
        encoded = self._tokenizer(valid_text(text), add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])

    def score(self, answers: Sequence[tuple[Group, str]]) -> list[Trajectory]:
        """Score each text as an answer to its group's row."""
        began, loop, episodes = clock.now(), self._runner.loop, []
        for first in range(0, len(answers), self._at_once):
            batch = answers[first : first + self._at_once]
            running: list[asyncio.Task[Trajectory]] = [
                loop.create_task(self._episode(group, text)) for group, text in batch
            ]
            loop.step()
            while not all(task.done() for task in running):
                loop.wait(_WAIT_S)
                loop.step()
            episodes += [task.result() for task in running]
        self.seconds += clock.now() - began
        return episodes

    def error(self, episode: Trajectory) -> Cause | None:
        return total if isinstance(total := self._rewards.total(episode.scores), Cause) else None

    def close(self) -> None:
        self._runner.close()

    async def _episode(self, group: Group, text: str) -> Trajectory:
        async def reply(_: OpenGroup, request: Request, __: int) -> Turn:
            completion = Completion(self.tokens(text) + self._end, finish_reason="stop")
            return Turn(request.prompt, completion, valid_text(text))

        opened = OpenGroup(group.id, self._sampled.tasks[group.id].payload, version=0)
        episode = await self._runner.run(opened, 0, reply)
        if not self._rewards.specs.keys() <= episode.scores.keys():
            # A reward that takes a whole group may compare its members, so it gets a second one.
            others = [replace(t, scores={}) for t in group.payload if t.reward is not None]
            await self._runner.scorer.score_together(opened, [episode, *others[:1]], step=0)
        total = self._rewards.total(episode.scores)
        episode.reward = None if isinstance(total, Cause) else total
        return episode
