"""Action distributions that support masks. torch's own spend longer on checks than on a step."""

import math

import torch
from torch import Tensor, nn

from headrace.gym.envs.actions import ActionCodec

ILLEGAL = -1e30
"""The logit of a masked option. It is finite, so no gradient is NaN even if nothing is legal."""
HALF_LOG_2_PI = math.log(2 * math.pi) / 2


class Categorical:
    """An independent categorical distribution for each part of a discrete action."""

    def __init__(self, logits: Tensor) -> None:
        self._log_p = logits.log_softmax(-1)  # (rows, parts, options)

    def sample(self, generator: torch.Generator | None) -> Tensor:
        # The Gumbel-max trick. The noise is bounded, so it cannot lift an illegal option.
        uniform = torch.rand(self._log_p.shape, generator=generator, device=self._log_p.device)
        return (self._log_p - uniform.clamp_(min=1e-20).log_().neg_().log_()).argmax(-1)

    def mode(self) -> Tensor:
        return self._log_p.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._log_p.gather(-1, actions.unsqueeze(-1)).sum((1, 2))

    def entropy(self) -> Tensor:
        return -(self._log_p.exp() * self._log_p).sum((1, 2))


class Gaussian:
    """A diagonal Gaussian distribution over continuous actions."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self._mean, self._log_std = mean, log_std

    def sample(self, generator: torch.Generator | None) -> Tensor:
        noise = torch.randn(self._mean.shape, generator=generator, device=self._mean.device)
        return torch.addcmul(self._mean, noise, self._log_std.exp())

    def mode(self) -> Tensor:
        return self._mean

    def log_prob(self, actions: Tensor) -> Tensor:
        z = (actions - self._mean) / self._log_std.exp()
        return z.square().sum(1) / -2 - (self._log_std + HALF_LOG_2_PI).sum()

    def entropy(self) -> Tensor:
        return (self._log_std + (HALF_LOG_2_PI + 0.5)).sum().expand(len(self._mean))


class Mixed:
    """The discrete parts of an action and its real numbers, which are drawn independently."""

    def __init__(self, discrete: Categorical, continuous: Gaussian, parts: int) -> None:
        self._discrete, self._continuous, self._parts = discrete, continuous, parts

    def sample(self, generator: torch.Generator | None) -> Tensor:
        chosen = self._discrete.sample(generator).float()
        return torch.cat([chosen, self._continuous.sample(generator)], 1)

    def mode(self) -> Tensor:
        return torch.cat([self._discrete.mode().float(), self._continuous.mode()], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        chosen, numbers = actions[:, : self._parts].long(), actions[:, self._parts :]
        return self._discrete.log_prob(chosen) + self._continuous.log_prob(numbers)

    def entropy(self) -> Tensor:
        return self._discrete.entropy() + self._continuous.entropy()


Distribution = Categorical | Gaussian | Mixed
"""A batch of action distributions. `log_prob` and `entropy` return one number for each row."""


class ActionHead(nn.Module):
    """Turns a network's logits and means, and the action masks, into a `Distribution`.

    Real numbers have one learned spread for all states.
    """

    def __init__(self, actions: ActionCodec) -> None:
        super().__init__()
        self._actions = actions
        padded = actions.padded_columns()
        self._columns = None if padded is None else padded.ravel().tolist()
        if actions.continuous:
            self.log_std = nn.Parameter(torch.zeros(actions.continuous))

    def forward(self, outputs: Tensor, masks: Tensor | None) -> Distribution:
        actions = self._actions
        if not actions.choices:
            return Gaussian(outputs, self.log_std)
        logits = outputs[:, : actions.options] if actions.continuous else outputs
        if masks is not None:
            logits = logits.where(masks, ILLEGAL)
        if self._columns is not None:
            logits = nn.functional.pad(logits, (0, 1), value=2 * ILLEGAL)[:, self._columns]
        discrete = Categorical(logits.reshape(-1, len(actions.choices), max(actions.choices)))
        if not actions.continuous:
            return discrete
        continuous = Gaussian(outputs[:, actions.options :], self.log_std)
        return Mixed(discrete, continuous, len(actions.choices))
