"""Supervised fine-tuning, which maximises the likelihood of demonstrated replies."""

from headrace.config.llm import LLMConfig
from headrace.llm.algorithms.losses import LossInputs, LossOutputs, MetricAverage
from headrace.llm.types import Trajectory


class SFT:
    """The cross-entropy of the assistant's tokens. A group is one demonstration."""

    min_rewards = 1
    needs_reference = False

    def __init__(self, llm: LLMConfig) -> None:
        self.loss_average: str = llm.loss_average or "token"
        self.metrics: dict[str, MetricAverage] = {}

    async def score_group(self, group: list[Trajectory]) -> None:
        """Only evaluations are sampled, and they need no advantage."""

    def has_signal(self, group: list[Trajectory]) -> bool:
        return True

    def needs_gradient(self, trajectory: Trajectory) -> bool:
        return True

    def loss(self, inputs: LossInputs) -> LossOutputs:
        return LossOutputs(-inputs.logprobs, {})
