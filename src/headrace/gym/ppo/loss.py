"""PPO's loss, and its gradient by autograd. `numpy_loss.py` is the same for small MLPs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.config.gym import GymConfig
from headrace.gym.envs.spaces import Array
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.ppo.batch import Batch


class AutogradLoss:
    """The loss for any network on any device. `gradient` is the vector of its parameters' grads."""

    def __init__(self, agent: ActorCritic, gradient: Tensor, gym: GymConfig) -> None:
        self._agent, self._gradient, self._gym = agent, gradient, gym

    def loss(
        self, batch: Batch, mean: Callable[[Tensor], Tensor] = torch.mean
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, and for the metrics its policy and value terms and each log(ratio).

            ratio = pi(a|s) / pi_proximal(a|s)
            loss  = -mean(min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A))
                    + value_coef * mean((V(s) - target)^2) - entropy_coef * mean(H(pi))

        A is `batch.advantages`, which includes the weight pi_proximal(a|s) / pi_behaviour(a|s).
        A replay passes its own `mean`, to weigh the transitions.
        """
        gym = self._gym
        pi, values = self._agent.forward(batch.inputs, batch.masks, batch.sequences)
        log_ratio = pi.log_prob(batch.actions) - batch.proximal_logprobs
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - gym.clip, 1 + gym.clip)
        policy_loss = -mean(torch.minimum(ratio * batch.advantages, clipped * batch.advantages))
        value_loss = mean(F.mse_loss(values, batch.value_targets, reduction="none"))
        loss = policy_loss.add(value_loss, alpha=gym.value_coef)
        if gym.entropy_coef:
            loss = loss.sub(mean(pi.entropy()), alpha=gym.entropy_coef)
        return loss, torch.stack([policy_loss.detach(), value_loss.detach()]), log_ratio.detach()

    def backward(self, batch: Batch, which: Tensor, share: float) -> tuple[Array, Array]:
        """Set the gradient to that of `share` times the loss of a minibatch.

        Returns `share` times the policy and value terms, and each log(ratio).
        """
        loss, terms, log_ratio = self.loss(batch.select(which))
        self._gradient.zero_()
        (loss * share).backward()
        return terms.cpu().numpy() * share, log_ratio.cpu().numpy()
