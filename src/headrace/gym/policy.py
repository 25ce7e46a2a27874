"""A trained policy. Loading one needs neither Ray nor the environment."""

import os
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from headrace.errors import InputError
from headrace.gym.envs.codec import MASK_KEY
from headrace.gym.envs.spaces import Array
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.models.deployed import PolicyModule
from headrace.gym.saved import SavedPolicy, read_policy


class Policy:
    """A trained Gymnasium policy, as `load_policy` returns it."""

    def __init__(self, saved: SavedPolicy) -> None:
        self.observation_space = saved.spec.codec.observation_space
        self.action_space = saved.spec.codec.action_space
        self._saved, self._agent = saved, _on_the_cpu(saved)
        self._state = np.zeros((1, self._agent.state_size), np.float32)

    @cached_property
    def module(self) -> PolicyModule:
        """The policy as a batched `torch.nn.Module`, with a copy of the weights."""
        return PolicyModule(_on_the_cpu(self._saved))

    def reset(self) -> None:
        """Forget the episode so far. A recurrent policy needs this before each new episode."""
        self._state[:] = 0

    @torch.inference_mode()
    def act(self, obs: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """Choose an action for one observation.

        An `action_mask` in the observation is applied without being passed as `mask`.
        """
        codec = self._agent.codec
        try:
            observations, masks = codec.stack([obs]), self._masks(obs, mask)
        except (ValueError, KeyError, IndexError, TypeError) as error:
            raise InputError(
                f"act takes one observation from {self.observation_space}: {error!r}"
            ) from None
        if not all(np.isfinite(leaf).all() for leaf in observations):
            raise InputError("the observation is not finite")
        if masks is not None and not codec.actions.has_legal_action(masks)[0]:
            raise InputError("the mask leaves no legal action")
        pi = self._agent.distribution(observations, masks, self._state)
        return codec.actions.to_envs((pi.mode() if deterministic else pi.sample(None)).numpy())[0]

    def _masks(self, obs: Any, mask: Any) -> Array | None:
        codec = self._agent.codec
        if mask is not None and not codec.actions.choices:
            raise ValueError(f"{self.action_space} cannot be masked")
        if mask is None and codec.mask_source == "observation":
            mask = obs[MASK_KEY]
        if mask is None and codec.mask_source:
            where = "env.action_masks()" if codec.mask_source == "method" else f'info["{MASK_KEY}"]'
            message = "this policy was trained with masks, and may act illegally without"
            warnings.warn(f"{message} mask={where}", stacklevel=4)
        return None if mask is None else codec.actions.stack_masks([mask])


def load_policy(
    path: str | os.PathLike[str], model: str | Callable[..., Any] | None = None
) -> Policy:
    """Load a checkpoint, or a run's newest checkpoint, onto the CPU.

    `model` replaces the `gym.model` that the checkpoint records.
    """
    return Policy(read_policy(path, model))


def _on_the_cpu(saved: SavedPolicy) -> ActorCritic:
    return saved.agent(torch.device("cpu"))
