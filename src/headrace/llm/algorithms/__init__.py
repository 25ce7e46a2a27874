"""The `Algorithm` protocol, through which the rollout worker and the learner use an algorithm.

Importing this package does not import torch, so that preflight can check `llm.advantage` quickly.
"""

from typing import Protocol

from headrace.config.llm import LLMConfig
from headrace.llm.algorithms.distill import Distillation
from headrace.llm.algorithms.grpo import GRPO
from headrace.llm.algorithms.losses import LossInputs, LossOutputs, MetricAverage
from headrace.llm.algorithms.sft import SFT
from headrace.llm.types import Trajectory


class Algorithm(Protocol):
    """A way to learn from groups of trajectories.

    The rollout worker calls `score_group` and `has_signal`, and the learner calls the other two
    methods. They may be in different processes, so only the trajectories carry state between them.
    """

    min_rewards: int
    """The fewest trajectories whose scoring did not fail that `score_group` needs."""
    loss_average: str
    """How the tokens' losses are averaged: one of the values of `llm.loss_average`."""
    needs_reference: bool
    """Whether the learner should compute `LossInputs.reference_logprobs`."""
    metrics: dict[str, MetricAverage]
    """The metrics that `loss` returns, and how each is averaged over a step."""

    async def score_group(self, group: list[Trajectory]) -> None:
        """Set the advantage of each trajectory, and add any arrays that the loss needs.

        An `InputError` fails this group, and not the run.
        """

    def has_signal(self, group: list[Trajectory]) -> bool:
        """Whether there is anything to learn from the group. If not, it is zero-variance."""

    def needs_gradient(self, trajectory: Trajectory) -> bool:
        """Whether a trajectory that has an advantage is worth a forward and a backward pass."""

    def loss(self, inputs: LossInputs) -> LossOutputs: ...


def load_algorithm(llm: LLMConfig) -> Algorithm:
    """Create the run's algorithm. Each rollout worker and each learner has its own instance."""
    if llm.algorithm == "sft":
        return SFT(llm)
    return Distillation(llm) if llm.algorithm == "distill" else GRPO(llm)
