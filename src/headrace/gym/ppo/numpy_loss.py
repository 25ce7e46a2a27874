"""The loss of `loss.py` for the built-in MLPs, with its gradient written out in NumPy.

The policy's and the value's hidden layers have the same shapes, so they are stacked, and each
operation serves both. Arrays have a column for each transition, so that an operation over a few
logits still runs along long rows. The large arrays are allocated once.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor, nn

from headrace.config.gym import GymConfig
from headrace.gym.envs.spaces import Array
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.models.distributions import HALF_LOG_2_PI, ILLEGAL
from headrace.gym.models.numpy_mlp import ACTIVATIONS, linear_layers, view
from headrace.gym.ppo.batch import Batch

_BLOCK = 512  # transitions in one forward pass without a gradient, which then stays in the cache


class _Layer(NamedTuple):
    weight: Array
    bias: Array
    weight_grad: Array
    bias_grad: Array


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

    def forward(self, inputs: Array) -> tuple[Array, Array]:
        """Return the logits and means, with a row for each input, and the values."""
        blocks = [inputs[start : start + _BLOCK].T for start in range(0, len(inputs), _BLOCK)]
        outputs, values = zip(*(self._forward(block)[:2] for block in blocks), strict=True)
        return np.concatenate(outputs, 1).T, np.concatenate(values, 1)[0]

    def backward(self, batch: Batch, which: Tensor, share: float) -> tuple[Array, Array]:
        gym, rows, actions = self._gym, which.numpy(), self._actions
        count, weight = len(rows), share / len(rows)
        inputs, taken, proximal, advantages, targets = (
            tensor.numpy().take(rows, 0).T for tensor in (batch.inputs[0], *batch[2:6])
        )
        outputs, values, layer_inputs, saved = self._forward(inputs)

        # `outputs` becomes d logprob / d outputs, and then the loss's gradient by the outputs.
        log_ratio, d_entropy = -proximal, None
        if actions.choices:
            logits = outputs[: actions.options]
            if batch.masks is not None:
                logits[~batch.masks.numpy().take(rows, 0).T] = ILLEGAL
            logprob, d_entropy = self._categorical(logits, taken[: len(actions.choices)])
            log_ratio += logprob
        if actions.continuous:
            means, inverse_std = outputs[actions.options :], np.exp(-self._log_std)
            z = (taken[len(actions.choices) :] - means) * inverse_std
            np.multiply(z, inverse_std, out=means)
            z *= z
            log_ratio -= z.sum(0) / 2 + (self._log_std + HALF_LOG_2_PI).sum()
        ratio = np.exp(log_ratio)
        unclipped = ratio * advantages
        clipped = np.minimum(np.maximum(ratio, 1 - gym.clip), 1 + gym.clip) * advantages
        d_logprob = unclipped * (unclipped <= clipped) * -weight
        outputs *= d_logprob
        if d_entropy is not None:
            outputs[: actions.options] -= gym.entropy_coef * weight * d_entropy
        if actions.continuous:
            self._log_std_grad[:] = (z - 1).dot(d_logprob) - gym.entropy_coef * share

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
            np.matmul(delta, layer_inputs[index].swapaxes(1, 2), out=layer.weight_grad)
            np.matmul(delta, ones, out=layer.bias_grad)

    def _categorical(self, logits: Array, taken: Array) -> tuple[Array, Array | None]:
        """Return the logprobs and d entropy / d logits. `logits` becomes d logprob / d logits."""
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
        logprob = (log_p * is_taken).sum((0, 1))
        if not self._gym.entropy_coef:
            return logprob, None
        d_entropy = p * ((p * log_p).sum(1, keepdims=True) - log_p)
        return logprob, d_entropy.reshape(-1, count)[real]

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
