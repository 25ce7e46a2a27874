"""AdamW on one flat vector. `torch.optim` takes longer to import than CartPole takes to learn."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_BETAS = 0.9, 0.999
_EPSILON = 1e-5  # PPO's usual value


class FlatAdam:
    """AdamW for a module whose parameters are all views of the vector `flat`.

    It makes each parameter's `grad` a view of `gradient`, so a backward pass fills that vector.
    Biases and frozen parameters have no weight decay.
    """

    def __init__(self, module: nn.Module, flat: Tensor, weight_decay: float) -> None:
        self.steps = 0
        self.gradient, self._m, self._v, decay = (torch.zeros_like(flat) for _ in range(4))
        self._flat, self._parameters = flat, dict(module.named_parameters())
        self._has_decay = weight_decay > 0
        vectors = self.gradient, flat, self._m, self._v, decay
        # On a CPU, NumPy takes less time over each operation.
        self._arrays: list[Any] = [x.numpy() if x.is_cpu else x for x in vectors]
        gradients, decays = self._by_name(self.gradient), self._by_name(decay)
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                parameter.grad = gradients[name].view_as(parameter)
                decays[name].fill_(weight_decay if parameter.dim() > 1 else 0)

    def gradient_norm(self) -> float:
        gradient = self._arrays[0]
        return math.sqrt(gradient.dot(gradient))

    def step(self, lr: float, gradient_scale: float = 1) -> None:
        """The operators here are those that NumPy and torch share, and they work in place."""
        self.steps += 1
        gradient, flat, m, v, decay = self._arrays
        if self._has_decay:
            flat -= lr * decay * flat
        m *= _BETAS[0]
        m += gradient * (gradient_scale * (1 - _BETAS[0]))
        change = gradient * (gradient_scale * math.sqrt(1 - _BETAS[1]))
        change *= change
        v *= _BETAS[1]
        v += change
        # The bias corrections are folded into two scalars, which saves two passes over the vector.
        correction1, correction2 = (1 - beta**self.steps for beta in _BETAS)
        denominator = v**0.5
        denominator += _EPSILON * correction2**0.5
        change = m / denominator
        change *= lr * correction2**0.5 / correction1
        flat -= change

    def vectors(self) -> tuple[Tensor, ...]:
        """Return all the tensors that `step` changes."""
        return self._flat, self._m, self._v

    def moments(self) -> dict[str, Tensor]:
        """Return views of the moments by parameter name, so that layers may change their order."""
        return {
            f"{name}.{kind}": view
            for kind, vector in [("exp_avg", self._m), ("exp_avg_sq", self._v)]
            for name, view in self._by_name(vector).items()
        }

    def _by_name(self, vector: Tensor) -> dict[str, Tensor]:
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        return dict(zip(self._parameters, vector.split(sizes), strict=True))
