"""The loss of `loss.py` for the built-in MLPs, with its gradient written out in NumPy.

The policy's and the value's hidden layers have the same shapes, so they are stacked, and each
operation serves both. Arrays have a column for each transition, so that an operation over a few
logits still runs along long rows. The large arrays are allocated once.
"""

import itertools
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor, nn

from headrace.config.gym import GymConfig
from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.envs.spaces import Array, choices_in
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.models.distributions import HALF_LOG_2_PI, ILLEGAL
from headrace.gym.models.numpy_mlp import ACTIVATIONS, linear_layers, view
from headrace.gym.ppo.batch import Batch, Evaluation

_BLOCK = 512  # transitions in one forward pass without a gradient, which then stays in the cache
_WIDE_ONE_HOT = 48  # about the width at which a lookup becomes quicker than a product


class _Layer(NamedTuple):
    weight: Array
    bias: Array
    weight_grad: Array
    bias_grad: Array


class _Policy(NamedTuple):
    logprobs: Array
    entropy: float
    """The mean over the transitions."""
    d_entropy: Array | None
    """d entropy / d logits."""
    d_log_std: Array | None
    """d logprob / d log_std."""


class _Lookup:
    """The first layer for wide one-hots, whose product with a matrix is some of its columns."""

    @classmethod
    def of(cls, codec: SpaceCodec, layer: _Layer) -> Self | None:
        widths = [count for leaf in codec.leaves for count in choices_in(leaf.space)]
        is_one_hot = all(leaf.kind == "index" for leaf in codec.leaves)
        is_wide = is_one_hot and sum(widths) >= _WIDE_ONE_HOT * len(widths)
        return cls(widths, layer) if is_wide else None

    def __init__(self, widths: list[int], layer: _Layer) -> None:
        self._parts = list(itertools.pairwise(np.cumsum([0, *widths]).tolist()))
        self._weight, self._grad = map(torch.from_numpy, (layer.weight, layer.weight_grad))

    def indices(self, one_hots: Array) -> Array:
        return np.array([one_hots[:, a:b].argmax(1) + a for a, b in self._parts]).T

    def forward(self, indices: Array, out: Array) -> None:
        first, *rest = (torch.from_numpy(part).expand(out.shape) for part in indices)
        total = torch.gather(self._weight, 2, first, out=torch.from_numpy(out))
        for part in rest:
            total += self._weight.gather(2, part)

    def backward(self, indices: Array, delta: Array) -> None:
        self._grad.zero_()
        for part in indices:
            self._grad.index_add_(2, torch.from_numpy(part), torch.from_numpy(delta))


class NumpyLoss:
    """It has the `backward` of `AutogradLoss`. Create it once the parameters have their grads."""

    def __init__(self, agent: ActorCritic, gym: GymConfig) -> None:
        policy, value = (
            list(map(_layer, linear_layers(agent.network.get_submodule(name))))
            for name in ("policy", "value")
        )
        self._last = policy.pop(), value.pop()
        self._hidden = [_Layer(*map(_stacked, *pair)) for pair in zip(policy, value, strict=True)]
        self._activation = ACTIVATIONS[agent.activation]
        self._gym, self._actions = gym, agent.codec.actions
        self._padded = self._actions.padded_columns()
        if self._actions.continuous:
            log_std = agent.head.log_std
            self._log_std, self._log_std_grad = view(log_std)[:, None], view(log_std.grad)
        self._buffers: dict[tuple[str, int], Array] = {}
        self._lookup = _Lookup.of(agent.codec, self._hidden[0]) if self._hidden else None

    def evaluate(self, inputs: Array, masks: Array | None, actions: Array) -> Evaluation:
        """`inputs` may have further rows, of which only the values are wanted."""
        inputs = self._lookup.indices(inputs) if self._lookup else inputs
        blocks = [inputs[start : start + _BLOCK].T for start in range(0, len(inputs), _BLOCK)]
        outputs, values = zip(*(self._forward(block)[:2] for block in blocks), strict=True)
        policy = self._policy(np.concatenate(outputs, 1)[:, : len(actions)], masks, actions, True)
        return Evaluation(policy.logprobs, policy.entropy, np.concatenate(values, 1)[0])

    def backward(self, batch: Batch, which: Tensor, share: float) -> tuple[Array, Array]:
        gym, rows, actions = self._gym, which.numpy(), self._actions
        count, weight = len(rows), share / len(rows)
        taken, proximal, advantages, targets = (x.numpy().take(rows, 0) for x in batch[2:6])
        inputs = batch.inputs[0].numpy().take(rows, 0)
        inputs = self._lookup.indices(inputs) if self._lookup else inputs
        masks = None if batch.masks is None else batch.masks.numpy().take(rows, 0)
        outputs, values, layer_inputs, saved = self._forward(inputs.T)
        policy = self._policy(outputs, masks, taken, gym.entropy_coef > 0)
        log_ratio = policy.logprobs - proximal
        ratio = np.exp(log_ratio)
        unclipped = ratio * advantages
        clipped = np.minimum(np.maximum(ratio, 1 - gym.clip), 1 + gym.clip) * advantages
        d_logprob = unclipped * (unclipped <= clipped) * -weight
        outputs *= d_logprob
        if policy.d_entropy is not None:
            outputs[: actions.options] -= gym.entropy_coef * weight * policy.d_entropy
        if policy.d_log_std is not None:
            self._log_std_grad[:] = policy.d_log_std.dot(d_logprob) - gym.entropy_coef * share

        values -= targets
        terms = np.array([-np.minimum(unclipped, clipped).sum(), values[0].dot(values[0])]) * weight
        values *= 2 * gym.value_coef * weight
        self._backpropagate((outputs, values), layer_inputs, saved, count)
        return terms, log_ratio

    def _forward(self, inputs: Array) -> tuple[Array, Array, list[Array], list[Array]]:
        """Return the outputs, the values, each layer's input, and what each activation saved."""
        layer_inputs, saved = [inputs[None]], []
        for index, layer in enumerate(self._hidden):
            x = self._buffer("output", index, inputs.shape[1])
            if self._lookup and index == 0:
                self._lookup.forward(inputs, x)
            else:
                np.matmul(layer.weight, layer_inputs[-1], out=x)
            x += layer.bias
            saved.append(self._activation.apply(x))
            layer_inputs.append(x)
        x, (policy, value) = layer_inputs[-1], self._last
        outputs, values = (
            policy.weight.dot(x[0]) + policy.bias,
            value.weight.dot(x[-1]) + value.bias,
        )
        return outputs, values, layer_inputs, saved

    def _backpropagate(
        self, d_last: tuple[Array, Array], layer_inputs: list[Array], saved: list[Array], count: int
    ) -> None:
        ones, top = np.ones((count, 1), np.float32), layer_inputs[-1]
        for layer, d_output, x in zip(self._last, d_last, (top[0], top[-1]), strict=True):
            np.dot(d_output, x.T, out=layer.weight_grad)
            np.dot(d_output, ones, out=layer.bias_grad)
        for index in reversed(range(depth := len(self._hidden))):
            layer, delta = self._hidden[index], self._buffer("delta", index, count)
            if index == depth - 1:
                for last, d_output, own in zip(self._last, d_last, delta, strict=True):
                    np.dot(last.weight.T, d_output, out=own)
            else:
                above = self._buffer("delta", index + 1, count)
                np.matmul(self._hidden[index + 1].weight.swapaxes(1, 2), above, out=delta)
            delta *= self._activation.slope(saved[index])
            if self._lookup and index == 0:
                self._lookup.backward(layer_inputs[0][0], delta)
            else:
                np.matmul(delta, layer_inputs[index].swapaxes(1, 2), out=layer.weight_grad)
            np.matmul(delta, ones, out=layer.bias_grad)

    def _policy(
        self, outputs: Array, masks: Array | None, taken: Array, with_entropy: bool
    ) -> _Policy:
        """Evaluate the actions, and replace `outputs` with d logprob / d outputs."""
        actions, taken = self._actions, taken.T
        result = _Policy(np.zeros(taken.shape[1], np.float32), 0.0, None, None)
        if parts := len(actions.choices):
            logits = outputs[: actions.options]
            if masks is not None:
                np.copyto(logits, ILLEGAL, where=~masks.T)
            result = self._categorical(logits, taken[:parts], with_entropy)
        if not actions.continuous:
            return result
        means, inverse_std = outputs[actions.options :], np.exp(-self._log_std)
        z = (taken[parts:] - means) * inverse_std
        np.multiply(z, inverse_std, out=means)
        z *= z
        constant = float((self._log_std + HALF_LOG_2_PI).sum())
        logprobs = result.logprobs - z.sum(0) / 2 - constant
        return _Policy(logprobs, result.entropy + constant + len(z) / 2, result.d_entropy, z - 1)

    def _categorical(self, logits: Array, taken: Array, with_entropy: bool) -> _Policy:
        count, parts, padded = logits.shape[1], len(taken), self._padded
        if padded is None:
            log_p = logits.reshape(parts, -1, count)
        else:
            log_p = np.vstack([logits, np.full(count, 2 * ILLEGAL, np.float32)])[padded]
        log_p = log_p - log_p.max(1, keepdims=True)
        p = np.exp(log_p)
        total = p.sum(1, keepdims=True)
        p /= total
        log_p -= np.log(total)
        is_taken = taken[:, None] == np.arange(p.shape[1])[:, None]
        real = slice(None) if padded is None else padded.ravel() < len(logits)
        logits[:] = (is_taken - p).reshape(-1, count)[real]
        logprobs = (log_p * is_taken).sum((0, 1))
        if not with_entropy:
            return _Policy(logprobs, 0.0, None, None)
        negative_entropy = (p * log_p).sum(1, keepdims=True)
        d_entropy = (p * (negative_entropy - log_p)).reshape(-1, count)[real]
        return _Policy(logprobs, -float(negative_entropy.sum()) / count, d_entropy, None)

    def _buffer(self, purpose: str, layer: int, count: int) -> Array:
        size = 2 * self._hidden[layer].weight.shape[1] * count
        if len(self._buffers.get((purpose, layer), ())) < size:
            self._buffers[purpose, layer] = np.empty(size, np.float32)
        return self._buffers[purpose, layer][:size].reshape(2, -1, count)


def _layer(linear: nn.Linear) -> _Layer:
    weight, bias = linear.weight, linear.bias
    return _Layer(view(weight), view(bias)[:, None], view(weight.grad), view(bias.grad)[:, None])


def _stacked(first: Array, second: Array) -> Array:
    """Stack two views of one vector without copying them."""
    distance = second.ctypes.data - first.ctypes.data
    return as_strided(first, (2, *first.shape), (distance, *first.strides))
