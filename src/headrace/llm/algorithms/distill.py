"""On-policy distillation, in which a teacher scores each token that the student has sampled."""

from dataclasses import replace

from headrace.config.llm import LLMConfig
from headrace.llm.algorithms.grpo import GRPO
from headrace.llm.algorithms.losses import LossInputs, LossOutputs
from headrace.llm.types import SCORED_LOGPROBS, Trajectory


class Distillation(GRPO):
    """Subtracts each token's reverse KL from its advantage, which is 0 where there is no reward.

    The policy gradient of that advantage is the gradient of the KL at each sampled position.
    """

    def __init__(self, llm: LLMConfig) -> None:
        super().__init__(llm)
        self.min_rewards = 1
        self.metrics["policy/teacher_kl"] = "first_epoch"

    async def score_group(self, group: list[Trajectory]) -> None:
        """The teacher can score an episode that the reward could not."""
        if any(trajectory.reward is not None for trajectory in group):
            await super().score_group(group)
        for trajectory in group:
            if (
                trajectory.turns
                and trajectory.advantage is None
                and not self._is_masked(trajectory)
            ):
                trajectory.advantage = 0.0

    def has_signal(self, group: list[Trajectory]) -> bool:
        return any(trajectory.advantage is not None for trajectory in group)

    def needs_gradient(self, trajectory: Trajectory) -> bool:
        return True

    def loss(self, inputs: LossInputs) -> LossOutputs:
        kl = inputs.old_logprobs - inputs.arrays[SCORED_LOGPROBS]
        advantages = inputs.advantages - self._llm.distill_coef * kl
        losses, metrics = super().loss(replace(inputs, advantages=advantages))
        return LossOutputs(losses, metrics | {"policy/teacher_kl": kl})
