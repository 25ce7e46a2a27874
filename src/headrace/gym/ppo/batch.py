"""Turns fragments into the tensors that PPO trains on, and estimates their advantages."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.config.gym import GymConfig
from headrace.core.types import Metrics
from headrace.gym.envs.codec import Array, concatenate
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.models.normalise import CLIP, RunningMeanStd
from headrace.gym.types import Fragment
from headrace.runtime.distributed import SINGLE, ProcessGroup
from headrace.watchdog import heartbeat

_MAX_IMPORTANCE_WEIGHT = 2.0  # so that one stale action cannot outweigh a minibatch
_MAX_CHUNK_ELEMENTS = 1 << 22  # so that a forward pass over images fits in memory


class Batch(NamedTuple):
    """PPO's training data. Every tensor has one row for each transition."""

    inputs: list[Tensor]
    masks: Tensor | None
    actions: Tensor
    proximal_logprobs: Tensor
    """The logprobs under the weights at the start of the step, on which the clip is centred."""
    advantages: Tensor
    """Multiplied by the importance weight, which is the proximal over the behaviour probability."""
    value_targets: Tensor
    rows: Tensor | None = None
    """For a minibatch, the index of each transition in the whole batch."""

    def minibatches(
        self, count: int, generator: torch.Generator, process_group: ProcessGroup
    ) -> Iterator[tuple["Batch", float]]:
        """Shuffle, then yield this rank's rows of each minibatch and their share of its rows."""
        rank, world_size = process_group.rank, process_group.world_size
        shuffled = torch.randperm(len(self.actions), generator=generator).to(self.actions.device)
        for all_rows in shuffled.tensor_split(count):
            rows = all_rows.tensor_split(world_size)[rank] if world_size > 1 else all_rows
            yield self.select(rows), len(rows) / len(all_rows)

    def select(self, rows: Tensor) -> "Batch":
        inputs = [tensor.index_select(0, rows) for tensor in self.inputs]
        masks = None if self.masks is None else self.masks.index_select(0, rows)
        rest = (tensor.index_select(0, rows) for tensor in self[2:-1])
        return Batch(inputs, masks, *rest)._replace(rows=rows)


@torch.no_grad()
def make_batch(
    fragments: Sequence[Fragment],
    agent: ActorCritic,
    return_stats: RunningMeanStd,
    gym: GymConfig,
    process_group: ProcessGroup = SINGLE,
) -> tuple[Batch, Metrics]:
    """Evaluate the fragments under the current weights, and estimate their advantages.

    With `gym.normalize_rewards`, this also updates `return_stats`.
    """

    def column(name: str) -> Tensor:
        return agent.tensor(np.concatenate([getattr(fragment, name) for fragment in fragments]))

    inputs = agent.encode(concatenate([fragment.observations for fragment in fragments]))
    masks = column("masks") if agent.codec.mask_source else None
    actions, rewards = column("actions"), column("rewards")
    logprobs, entropy, values = _evaluate_actions(agent, inputs, masks, actions, process_group)
    log_ratios = logprobs - column("logprobs")
    ratios = log_ratios.exp().clamp_(max=_MAX_IMPORTANCE_WEIGHT)
    if gym.normalize_rewards:
        return_stats.update(column("discounted_returns"))
        rewards = (rewards / return_stats.std).clamp_(-CLIP, CLIP)

    estimates = []
    sizes = [len(fragment.rewards) for fragment in fragments]
    by_fragment = torch.stack([rewards, values, ratios]).cpu().split(sizes, 1)
    for fragment, rows in zip(fragments, by_fragment, strict=True):
        v_final = np.zeros(0, np.float32)
        if fragment.bootstrap.any():
            v_final = agent(agent.encode(fragment.final_obs), None)[1].cpu().numpy()
        r, v, rho = rows.numpy()
        estimates.append(gae(fragment, r, v, v_final, rho, gym.gamma, gym.gae_lambda))
    advantages, targets = map(agent.tensor, concatenate(estimates))
    if gym.normalize_advantages and len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    unexplained = (targets - values).var(correction=0) / targets.var(correction=0)
    metrics = {
        "policy/entropy": entropy.mean().item(),
        "policy/logprob_gap": log_ratios.abs().mean().item(),
        "policy/explained_variance": 1 - unexplained.item(),
    }
    return Batch(inputs, masks, actions, logprobs, advantages * ratios, targets), metrics


def gae(
    fragment: Fragment,
    rewards: Array,
    values: Array,
    final_values: Array,
    ratios: Array,
    gamma: float,
    lam: float,
) -> tuple[Array, Array]:
    """Return each valid transition's advantage and value target, by GAE (Schulman et al., 2016).

        delta[t]  = r[t] + gamma * V(s[t+1]) - V(s[t])
        A[t]      = delta[t] + gamma * lam * rho[t+1] * A[t+1]
        target[t] = V(s[t]) + rho[t] * A[t]

    The recursion stops wherever an episode or the fragment ends. There, V(s[t+1]) is 0 after a
    termination, and otherwise comes from `final_values`, the values of `fragment.final_obs`.

    `ratios` holds rho, the probability of each action under the current policy divided by its
    probability under the behaviour policy. Where rho is 1 this is plain GAE. Elsewhere it weights
    the trace as V-trace does (Espeholt et al., 2018), but without V-trace's cap of 1. That cap
    shortens every trace, which makes learning unreliable even on CartPole.
    """
    # The grids are (time + 1, environments). Their last row is zero, so that t + 1 always exists.
    steps, envs = fragment.valid.shape
    r, v, rho, advantage = np.zeros((4, steps + 1, envs), np.float32)
    for grid, rows in ((r, rewards), (v, values), (rho, ratios)):
        grid[:-1][fragment.valid] = rows

    continues = ~(fragment.terminated | fragment.bootstrap)
    v_next = v[1:] * continues
    v_next[fragment.bootstrap] = final_values
    delta = r[:-1] - v[:-1] + gamma * v_next
    decay = gamma * lam * continues * rho[1:]
    for t in reversed(range(steps)):
        advantage[t] = delta[t] + decay[t] * advantage[t + 1]
    advantages = advantage[:-1][fragment.valid]
    return advantages, values + ratios * advantages


def _evaluate_actions(
    agent: ActorCritic,
    inputs: list[Tensor],
    masks: Tensor | None,
    actions: Tensor,
    process_group: ProcessGroup,
) -> Tensor:
    """Return the logprobs, entropies and values, stacked. The ranks share the work in chunks."""
    size = max(_MAX_CHUNK_ELEMENTS // sum(tensor[0].numel() for tensor in inputs), 1)
    size = min(size, math.ceil(len(actions) / process_group.world_size))
    results = torch.zeros(3, len(actions), device=actions.device)
    for start in range(0, len(actions), size)[process_group.rank :: process_group.world_size]:
        rows = slice(start, start + size)
        pi, values = agent([x[rows] for x in inputs], None if masks is None else masks[rows])
        results[:, rows] = torch.stack([pi.log_prob(actions[rows]), pi.entropy(), values])
        heartbeat.beat()
    return process_group.sum(results)
