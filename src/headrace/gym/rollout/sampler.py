"""The implementations of `ActionSampler`, which choose the actions for a batch of observations."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from headrace.gym.envs.codec import Observations, SpaceCodec
from headrace.gym.envs.self_play import ActionSampler
from headrace.gym.envs.spaces import Array
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.models.distributions import HALF_LOG_2_PI, ILLEGAL
from headrace.gym.models.normalise import CLIP, EPSILON, RunningMeanStd
from headrace.gym.models.numpy_mlp import ACTIVATIONS, linear_layers, suits_numpy, view

_NOISE_AT_ONCE = 4096
_indices = functools.lru_cache(maxsize=64)(np.arange)


class TorchSampler:
    """Samples by running the agent itself, so it supports every network and device."""

    def __init__(self, agent: ActorCritic) -> None:
        self.codec, self.state_size = agent.codec, agent.state_size
        self._agent = agent
        self._generator = torch.Generator(agent.device)

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    @torch.inference_mode()
    def act(
        self, observations: Observations, masks: Array | None, states: Array, *, deterministic: bool
    ) -> tuple[Array, Array]:
        pi = self._agent.distribution(observations, masks, states)
        actions = pi.mode() if deterministic else pi.sample(self._generator)
        return actions.cpu().numpy(), pi.log_prob(actions).cpu().numpy()


class NumpySampler:
    """Samples from a small built-in MLP, on views of its weights, so new ones apply at once."""

    state_size = 0

    def __init__(self, agent: ActorCritic) -> None:
        self.codec = agent.codec
        layers = linear_layers(agent.network.get_submodule("policy"))
        first, *self._layers = [(view(layer.weight).T, view(layer.bias)[None]) for layer in layers]
        ends = np.cumsum([leaf.width for leaf in self.codec.leaves])
        self._blocks, self._first_bias = np.split(first[0], ends[:-1]), first[1]
        """The first layer's weights for each leaf of the observation."""
        self._activate = ACTIVATIONS[agent.activation].apply
        self._stats = {
            int(index): (view(normaliser.mean), view(normaliser.variance))
            for index, normaliser in agent.normalisers.items()
            if isinstance(normaliser, RunningMeanStd)
        }
        self._padded = self.codec.actions.padded_columns()
        if self.codec.actions.continuous:
            self._log_std = view(agent.head.log_std)
        self.seed(0)

    def seed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._noise: Iterator[Array] = iter(())

    def act(
        self, observations: Observations, masks: Array | None, states: Array, *, deterministic: bool
    ) -> tuple[Array, Array]:
        x, actions = self._first_layer(observations), self.codec.actions
        for weight, bias in self._layers:
            self._activate(x)
            x = x.dot(weight)
            x += bias
        if not actions.continuous:
            return self._categorical(x, masks, deterministic)
        numbers, logprobs = self._gaussian(x[:, actions.options :], deterministic)
        if not actions.choices:
            return numbers, logprobs
        chosen, of_chosen = self._categorical(x[:, : actions.options], masks, deterministic)
        return np.hstack([chosen, numbers], dtype=np.float32), logprobs + of_chosen

    def _categorical(self, x: Array, masks: Array | None, greedy: bool) -> tuple[Array, Array]:
        count, parts = len(x), len(self.codec.actions.choices)
        if masks is not None:
            x = np.where(masks, x, np.float32(ILLEGAL))
        if self._padded is not None:
            x = np.hstack([x, np.full((count, 1), 2 * ILLEGAL, np.float32)])[:, self._padded]
        logits = x.reshape(count * parts, -1)  # a row for each part of each action
        chosen = (logits if greedy else logits + self._gumbel(logits.shape)).argmax(1)
        logprobs = logits[_indices(len(logits)), chosen] - np.logaddexp.reduce(logits, 1)
        logprobs = logprobs.reshape(count, parts).sum(1) if parts > 1 else logprobs
        return chosen.reshape(count, parts), logprobs

    def _gumbel(self, shape: tuple[int, ...]) -> Array:
        """Return Gumbel noise, which is drawn for many steps at once."""
        noise: Array | None = next(self._noise, None)
        if noise is None or noise.shape != shape:
            steps = max(_NOISE_AT_ONCE // math.prod(shape), 1) if noise is None else 1
            uniform = self._rng.random((steps, *shape), np.float32) + np.float32(1e-20)
            self._noise = iter(-np.log(-np.log(uniform)))
            noise = next(self._noise)
        return noise

    def _gaussian(self, means: Array, greedy: bool) -> tuple[Array, Array]:
        normal: Any = self._rng.standard_normal
        z = np.zeros_like(means) if greedy else normal(means.shape, np.float32)
        constant = float(self._log_std.sum()) + means.shape[1] * HALF_LOG_2_PI
        return means + z * np.exp(self._log_std), (z * z).sum(1) / -2 - constant

    def _first_layer(self, observations: Observations) -> Array:
        total = self._first_bias
        for index, leaf in enumerate(self.codec.leaves):
            rows, block = observations[index], self._blocks[index]
            if stats := self._stats.get(index):
                rows = (rows - stats[0]) / np.sqrt(stats[1] + EPSILON)
                rows = np.minimum(np.maximum(rows, -CLIP), CLIP)  # quicker than `clip`
            rows = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
            if leaf.kind == "index":  # multiplying a matrix by a one-hot selects one of its rows
                total = total + block[rows + leaf.one_hot_offsets].sum(1)
            else:
                total = total + rows.dot(block)
        return total


class RandomSampler:
    """Draws uniformly among the legal actions. An unbounded number is drawn from a normal."""

    state_size = 0

    def __init__(self, codec: SpaceCodec) -> None:
        self.codec, self._rng = codec, np.random.default_rng()

    def seed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def act(
        self, observations: Observations, masks: Array | None, states: Array, *, deterministic: bool
    ) -> tuple[Array, Array]:
        actions, count, rng = self.codec.actions, len(observations[0]), self._rng
        draws = rng.random((count, actions.options)) + (0 if masks is None else masks)
        parts = np.split(draws, np.cumsum(actions.choices), axis=1)[:-1]
        columns = [part.argmax(1)[:, None] for part in parts]
        for leaf in actions.leaves:
            if isinstance(box := leaf.space, spaces.Box):
                shape, is_bounded = (count, *box.shape), box.bounded_below & box.bounded_above
                numbers = np.where(is_bounded, rng.uniform(-1, 1, shape), rng.normal(size=shape))
                columns.append(numbers.reshape(count, -1))
        return np.hstack(columns), np.zeros(count)


def make_sampler(agent: ActorCritic) -> ActionSampler:
    """Return the fastest sampler that supports this network."""
    return NumpySampler(agent) if suits_numpy(agent) else TorchSampler(agent)
