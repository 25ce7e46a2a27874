"""Applying `llm.reward` to finished episodes."""

from headrace.config.rollout import RolloutConfig
from headrace.diagnose.failure import Cause
from headrace.llm.data.messages import shown
from headrace.llm.data.prompts import Chat
from headrace.llm.preflight import ScoringSpec
from headrace.llm.rewards.format import open_tag
from headrace.llm.rewards.loading import Sample, Scores, Scoring
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.llm.rollout.group import OpenGroup, call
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

    async def score(self, group: OpenGroup, trajectory: Trajectory) -> None:
        """Apply the rewards that score one episode at a time."""
        if self._spec.rewards.specs and not trajectory.has_failed:
            await self._score(group, [trajectory], Scoring([self._sample(trajectory, group.task)]))

    async def score_together(self, group: OpenGroup, episodes: list[Trajectory], step: int) -> None:
        """Apply the rewards that score a group in one call."""
        names = self._spec.rewards.specs.keys()
        if unscored := [t for t in episodes if not (t.has_failed or names <= t.scores.keys())]:
            samples = [self._sample(trajectory, group.task) for trajectory in unscored]
            await self._score(group, unscored, Scoring(samples, together=True, step=step))

    def close(self) -> None:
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
        turns, last_prompt = trajectory.turns, trajectory.messages[trajectory.prompt_messages - 1]
        if turns and (tag := open_tag(self._chat.decode(turns[-1].context[-_TAG_TOKENS:]))):
            return tag
        return shown(last_prompt) if len(turns) == 1 and last_prompt["role"] == "assistant" else ""

    async def _score(self, group: OpenGroup, episodes: list[Trajectory], request: Scoring) -> None:
        scores: list[Scores] | Cause = await call(self._loop, group, self.pool, request)
        for index, trajectory in enumerate(episodes):
            trajectory.scores |= {"": scores} if isinstance(scores, Cause) else scores[index]
