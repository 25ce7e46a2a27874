"""AdamW on one flat vector. `torch.optim` takes longer to import than CartPole takes to learn."""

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
        self._decay = decay if weight_decay else None
        gradients, decays = self._by_name(self.gradient), self._by_name(decay)
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                parameter.grad = gradients[name].view_as(parameter)
                decays[name].fill_(weight_decay if parameter.dim() > 1 else 0)

    def step(self, lr: float) -> None:
        self.steps += 1
        if self._decay is not None:
            self._flat.addcmul_(self._flat, self._decay, value=-lr)
        self._m.lerp_(self.gradient, 1 - _BETAS[0])
        self._v.lerp_(self.gradient * self.gradient, 1 - _BETAS[1])
        # The bias corrections are folded into two scalars, which saves two passes over the vector.
        correction1, correction2 = (1 - beta**self.steps for beta in _BETAS)
        denominator = self._v.sqrt().add_(_EPSILON * correction2**0.5)
        self._flat.addcdiv_(self._m, denominator, value=-lr * correction2**0.5 / correction1)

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
