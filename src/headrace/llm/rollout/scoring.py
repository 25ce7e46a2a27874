"""Applying `llm.reward` to finished episodes."""

import asyncio
from dataclasses import replace

from headrace.config.rollout import RolloutConfig
from headrace.diagnose.failure import Cause
from headrace.llm.data.chat import Chat
from headrace.llm.data.messages import shown
from headrace.llm.preflight import ScoringSpec
from headrace.llm.rewards.format import open_tag
from headrace.llm.rewards.sample import Offer, Postponed, RewardCall, Sample, Scoring
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.llm.rollout.group import OpenGroup, call
from headrace.llm.rollout.remote_rewards import RemoteRewards
from headrace.llm.types import PromptTask, Trajectory
from headrace.sandbox.pool import ProcessPool

_TAG_TOKENS = 32  # enough for a tag, even at one token for each character


class EpisodeScorer:
    """Scores episodes in the reward processes, which it owns."""

    def __init__(
        self,
        rollout: RolloutConfig,
        spec: ScoringSpec,
        chat: Chat,
        loop: SteppedLoop,
        warn_s: float,
    ) -> None:
        self._spec, self._chat, self._loop = spec, chat, loop
        self.pool = ProcessPool(
            spec.rewards.service, rollout.reward_processes, rollout.call_timeout_s, warn_s
        )
        self._remote = RemoteRewards(spec.rewards, rollout, self.pool, loop, warn_s)
        self._judges = spec.rewards.judges
        self._functions = spec.rewards.specs.keys() - self._judges.keys()

    async def score(self, group: OpenGroup, trajectory: Trajectory) -> None:
        """Apply the rewards that score one episode at a time."""
        if self._functions and not trajectory.has_failed:
            await self._score(group, [trajectory], Scoring([self._sample(trajectory, group.task)]))
        for name, judge in self._judges.items():
            # A rank depends on the rest of its group, so evaluations could not be compared.
            if not trajectory.has_failed and (group.task.is_evaluation or not judge.ranks):
                await self._judge(group, [trajectory], name)

    async def score_together(self, group: OpenGroup, episodes: list[Trajectory], step: int) -> None:
        """Apply the rewards that score a group in one call."""
        usable = [t for t in episodes if not t.has_failed]
        if unscored := [t for t in usable if not self._functions <= t.scores.keys()]:
            samples = [self._sample(trajectory, group.task) for trajectory in unscored]
            await self._score(group, unscored, Scoring(samples, together=True, step=step))
        for name, judge in self._judges.items():
            unranked = [t for t in episodes if not (t.has_failed or name in t.scores)]
            if judge.ranks and unranked:
                await self._judge(group, unranked, name)

    def close(self) -> None:
        self._remote.close()
        self.pool.close()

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
        turns, prompt = trajectory.turns, trajectory.messages[: trajectory.prompt_messages]
        if turns and (tag := open_tag(self._chat.decode(turns[-1].context[-_TAG_TOKENS:]))):
            return tag
        is_continued = len(turns) == 1 and prompt and prompt[-1]["role"] == "assistant"
        return shown(prompt[-1]) if is_continued else ""

    async def _score(self, group: OpenGroup, episodes: list[Trajectory], request: Scoring) -> None:
        answer = await call(self._loop, group, self.pool, Offer(request))
        scores, postponed = (
            ([{"": answer}] * len(episodes), []) if isinstance(answer, Cause) else answer
        )
        for trajectory, given in zip(episodes, scores, strict=True):
            trajectory.scores |= given

        async def finish(one: Postponed) -> None:
            part = replace(request, samples=[request.samples[place] for place in one.samples])
            results = await self._remote.call(
                group, RewardCall(one.name, part), one.is_async, one.failed
            )
            for place, result in zip(one.samples, results, strict=True):
                episodes[place].scores[one.name] = result

        await asyncio.gather(*map(finish, postponed))

    async def _judge(self, group: OpenGroup, episodes: list[Trajectory], name: str) -> None:
        samples = [self._sample(trajectory, group.task) for trajectory in episodes]
        results = await self._remote.judge(group, name, samples)
        for trajectory, result in zip(episodes, results, strict=True):
            trajectory.scores[name] = result
