"""GRPO and its variants, which compare each trajectory's reward with the rest of its group."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.algorithms import losses
from headrace.llm.algorithms.losses import LossInputs, LossOutputs, MetricAverage, load_loss
from headrace.llm.limits import LARGEST_REWARD, REWARD_RANGE, excerpt
from headrace.llm.types import Trajectory
from headrace.sandbox.dispatcher import PROCESS_LOST
from headrace.sandbox.user_code import as_input_error, built_in_or_own

_EPSILON = 1e-6
_ROUNDING = 1e-12


class GRPO:
    """Group Relative Policy Optimization, with `llm.advantage`, `llm.loss` and a KL penalty."""

    def __init__(self, llm: LLMConfig) -> None:
        self._llm = llm
        # With no reward at all a group always fails, so that a broken grader still ends the run.
        self.min_rewards = 2 if llm.on_reward_error == "skip" else 1
        self._advantage, self._policy_loss = load_advantage(llm.advantage), load_loss(llm.loss)
        # By tokens, an agent's episode would weigh more for every call that it made.
        default = "sequence" if llm.has_agent else "token"
        default = "constant" if llm.advantage == "dr_grpo" else default
        self.loss_average = llm.loss_average or ("sequence" if llm.loss == "gspo" else default)
        self.needs_reference = llm.kl_coef > 0
        self.metrics: dict[str, MetricAverage] = {"policy/clipfrac": "updates"}
        if self.needs_reference:
            self.metrics["policy/kl"] = "first_epoch"

    async def score_group(self, group: list[Trajectory]) -> None:
        """A masked trajectory still counts in the baseline."""
        members = [trajectory for trajectory in group if trajectory.reward is not None]
        rewards = [self._shaped_reward(trajectory) for trajectory in members]
        if (on_error := self._llm.on_reward_error) != "skip":
            substitute = min(rewards) if on_error == "lowest" else on_error
            members = [t for t in group if t.reward is not None or _may_have_caused_failure(t)]
            rewards = [substitute if t.reward is None else self._shaped_reward(t) for t in members]
        if len(members) < 2:
            return
        for trajectory, advantage in zip(members, self._advantage(rewards), strict=True):
            if not self._is_masked(trajectory):
                trajectory.advantage = advantage

    def has_signal(self, group: list[Trajectory]) -> bool:
        return any(trajectory.advantage for trajectory in group)

    def needs_gradient(self, trajectory: Trajectory) -> bool:
        return bool(trajectory.advantage or self._llm.kl_coef)

    def loss(self, inputs: LossInputs) -> LossOutputs:
        token_losses, clipped = self._policy_loss(inputs)
        metrics = {"policy/clipfrac": clipped}
        logprobs, reference = inputs.uncut_logprobs, inputs.reference_logprobs
        if logprobs is None or reference is None:
            return LossOutputs(token_losses, metrics)
        if self._llm.old_logprobs == "sampler":
            kl = losses.kl_penalty(logprobs, reference)
        else:
            kl = losses.corrected_kl_penalty(inputs, logprobs, reference)
        return LossOutputs(token_losses + self._llm.kl_coef * kl, metrics | {"policy/kl": kl})

    def _is_masked(self, trajectory: Trajectory) -> bool:
        return self._llm.mask_truncated and trajectory.finish_reason == "length"

    def _shaped_reward(self, trajectory: Trajectory) -> float:
        llm, reward = self._llm, trajectory.reward or 0.0
        if trajectory.finish_reason == "length":
            reward -= llm.truncation_penalty
        longest = max((len(turn.completion.tokens) for turn in trajectory.turns), default=0)
        excess = overlong(longest, llm.max_new_tokens, llm.overlong_buffer)
        return reward - llm.overlong_penalty * excess


def _may_have_caused_failure(trajectory: Trajectory) -> bool:
    """False if the episode failed before the model wrote anything, or along with another one."""
    return bool(trajectory.turns) and PROCESS_LOST not in trajectory.scores.values()


def dr_grpo(rewards: Sequence[float]) -> list[float]:
    """Each reward's distance from the group's mean (Liu et al., 2025)."""
    mean = statistics.fmean(rewards)
    if max(rewards) - min(rewards) <= _ROUNDING * abs(mean):  # 0.1 + 0.2 must tie with 0.3
        return [0.0] * len(rewards)
    return [reward - mean for reward in rewards]


def grpo(rewards: Sequence[float]) -> list[float]:
    """Each reward's distance from the mean, in standard deviations (Shao et al., 2024)."""
    deviation = statistics.stdev(rewards) + _EPSILON
    return [distance / deviation for distance in dr_grpo(rewards)]


def rloo(rewards: Sequence[float]) -> list[float]:
    """Each reward's distance from the mean of the other rewards (Ahmadian et al., 2024)."""
    return [distance * len(rewards) / (len(rewards) - 1) for distance in dr_grpo(rewards)]


ADVANTAGES = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}


def overlong(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft length penalty: 0 until `buffer` tokens before the limit, and 1 at the limit."""
    return max(length - (limit - buffer), 0) / buffer if buffer else 0.0


def load_advantage(source: str | Callable[..., Any]) -> Callable[[list[float]], list[float]]:
    """Load `llm.advantage` and call it once, so that a mistake shows before any model loads."""
    function = built_in_or_own(source, ADVANTAGES, "llm.advantage")

    def advantage(rewards: list[float]) -> list[float]:
        with as_input_error(f"llm.advantage failed on the rewards {excerpt(rewards)}"):
            values = [float(value) for value in function(list(rewards))]
        if len(values) != len(rewards) or not all(abs(v) <= LARGEST_REWARD for v in values):
            raise InputError(
                f"llm.advantage gave {excerpt(values)} for {excerpt(rewards)}, "
                f"not a finite number for each, {REWARD_RANGE}"
            )
        return values

    advantage([0.0, 1.0])
    return advantage
