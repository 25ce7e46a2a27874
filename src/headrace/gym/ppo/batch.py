"""Turns fragments into the tensors that PPO trains on."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.config.gym import GymConfig
from headrace.core.types import Metrics
from headrace.gym.envs.codec import concatenate
from headrace.gym.envs.spaces import Array
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.models.normalise import CLIP, RunningMeanStd
from headrace.gym.models.recurrent import RecurrentNetwork, Sequences
from headrace.gym.ppo.advantages import gae
from headrace.gym.ppo.sequences import unroll_fragments
from headrace.gym.types import Fragment
from headrace.runtime.distributed import SINGLE, ProcessGroup
from headrace.watchdog import heartbeat

_MAX_IMPORTANCE_WEIGHT = 2.0  # so that one stale action cannot outweigh a minibatch
_MAX_CHUNK_ELEMENTS = 1 << 22  # so that a forward pass over images fits in memory


class Evaluation(NamedTuple):
    """What the current weights make of a batch's actions, and of its observations."""

    logprobs: Array
    entropy: float
    values: Array
    """Those of the transitions, and then those of the final observations."""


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
    sequences: Sequences | None = None
    """For a recurrent network. A minibatch's rows are then in the order of their `steps`."""

    def minibatches(
        self, count: int, generator: torch.Generator, process_group: ProcessGroup
    ) -> Iterator[tuple[Tensor, float]]:
        """Shuffle, then yield this rank's part of each minibatch and its share of the transitions.

        A part lists transitions, or sequences if the batch has them.
        """
        rank, world_size = process_group.rank, process_group.world_size
        units = len(self.sequences.rows if self.sequences else self.actions)
        shuffled = torch.randperm(units, generator=generator).to(self.actions.device)
        minibatches = shuffled.tensor_split(count)
        if self.sequences:
            ends = (self.sequences.rows[shuffled] >= 0).sum(1).cumsum(0).cpu()
            cuts = torch.searchsorted(ends, torch.arange(1, count) * ends[-1] // count) + 1
            minibatches = shuffled.tensor_split(cuts)
        for whole in filter(len, minibatches):
            if world_size == 1:
                yield whole, 1.0
            else:
                own = whole.tensor_split(world_size)[rank]
                yield own, len(self.rows_of(own)) / len(self.rows_of(whole))

    def rows_of(self, which: Tensor) -> Tensor:
        return self.sequences.select(which).steps if self.sequences else which

    def select(self, which: Tensor) -> "Batch":
        sequences = self.sequences.select(which) if self.sequences else None
        rows = sequences.steps if sequences else which
        inputs = [tensor.index_select(0, rows) for tensor in self.inputs]
        masks = None if self.masks is None else self.masks.index_select(0, rows)
        rest = (tensor.index_select(0, rows) for tensor in self[2:-1])
        return Batch._make([inputs, masks, *rest, sequences])


@torch.no_grad()
def make_batch(
    fragments: Sequence[Fragment],
    agent: ActorCritic,
    return_stats: RunningMeanStd,
    gym: GymConfig,
    process_group: ProcessGroup = SINGLE,
    *,
    caps_traces: bool = True,
    numpy_evaluate: Callable[[Array, Array | None, Array], Evaluation] | None = None,
) -> tuple[Batch, Metrics]:
    """Evaluate the fragments under the current weights, and estimate their advantages.

    With `gym.normalize_rewards`, this also updates `return_stats`.
    """

    def column(name: str) -> Array:
        return np.concatenate([getattr(fragment, name) for fragment in fragments])

    rewards, actions = column("rewards"), column("actions")
    masks = column("masks") if agent.codec.mask_source else None
    count, sequences = len(rewards), None
    observations = [f.observations for f in fragments] + [f.final_obs for f in fragments]
    inputs = agent.encode(concatenate(observations))
    legal, taken = None if masks is None else agent.tensor(masks), agent.tensor(actions)
    if numpy_evaluate:
        logprobs, entropy, values = numpy_evaluate(inputs[0].numpy(), masks, actions)
    else:
        results, sequences = _forward(agent, inputs, fragments, gym, process_group)
        pi = agent.head.forward(results[:count, :-1], legal)
        logprobs, entropy = pi.log_prob(taken).cpu().numpy(), pi.entropy().mean().item()
        values = results[:, -1].cpu().numpy()
    log_ratios = logprobs - column("logprobs")
    ratios = np.minimum(np.exp(log_ratios), _MAX_IMPORTANCE_WEIGHT)
    if gym.normalize_rewards:
        return_stats.update(agent.tensor(column("discounted_returns")))
        rewards = (rewards / float(return_stats.std)).clip(-CLIP, CLIP)

    estimates = []
    starts = np.cumsum([0, *(len(fragment.rewards) for fragment in fragments)])
    finals = np.cumsum([count, *(len(fragment.final_obs[0]) for fragment in fragments)])
    for index, fragment in enumerate(fragments):
        own, final = slice(*starts[index : index + 2]), slice(*finals[index : index + 2])
        columns = rewards[own], values[own], values[final], ratios[own]
        estimates.append(
            gae(fragment, *columns, gym.gamma, gym.gae_lambda, caps_traces=caps_traces)
        )
    advantages, targets = concatenate(estimates)
    if gym.normalize_advantages and count > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
    metrics = {
        "policy/entropy": entropy,
        "policy/logprob_gap": float(np.abs(log_ratios).mean()),
        "policy/explained_variance": _explained_variance(targets, values[:count]),
    }
    inputs = [tensor[:count] for tensor in inputs]
    if not gym.normalize_observations and any(x.kind == "vector" for x in agent.codec.leaves):
        metrics["policy/observation_rms"] = _largest_rms(fragments[0], agent)
    rest = map(agent.tensor, (logprobs, advantages * ratios, targets))
    return Batch._make([inputs, legal, taken, *rest, sequences]), metrics


def _forward(
    agent: ActorCritic,
    inputs: list[Tensor],
    fragments: Sequence[Fragment],
    gym: GymConfig,
    process_group: ProcessGroup,
) -> tuple[Tensor, Sequences | None]:
    """Return each row's outputs, with its value as a last column, and any sequences."""
    network = agent.network
    if isinstance(network, RecurrentNetwork):
        features = _in_chunks(network.features, inputs, network.feature_count, process_group)
        return unroll_fragments(network, features, fragments, gym.sequence_length)

    def joined(chunk: list[Tensor]) -> Tensor:
        return torch.column_stack(network.forward(chunk))

    return _in_chunks(joined, inputs, agent.codec.actions.outputs + 1, process_group), None


def _in_chunks(
    function: Callable[[list[Tensor]], Tensor],
    inputs: list[Tensor],
    width: int,
    process_group: ProcessGroup,
) -> Tensor:
    """Apply a function to all the rows. The ranks share the work."""
    count, size = len(inputs[0]), _MAX_CHUNK_ELEMENTS // sum(x[0].numel() for x in inputs)
    size = min(max(size, 1), math.ceil(count / process_group.world_size))
    results = torch.zeros(count, width, device=inputs[0].device)
    for start in range(0, count, size)[process_group.rank :: process_group.world_size]:
        results[start : start + size] = function([x[start : start + size] for x in inputs])
        heartbeat.beat()
    return process_group.sum(results)


def _explained_variance(targets: Array, values: Array) -> float:
    variance = float(targets.var())
    return 1 - float((targets - values).var()) / variance if variance else math.nan


def _largest_rms(fragment: Fragment, agent: ActorCritic) -> float:
    """Return the root mean square of the largest feature, apart from pixels and indices."""
    pairs = zip(agent.codec.leaves, fragment.observations, strict=True)
    tables = [rows.reshape(len(rows), -1) for leaf, rows in pairs if leaf.kind == "vector"]
    return math.sqrt(max(np.einsum("ij,ij->j", x, x).max() / len(x) for x in tables))
