"""A whole policy as one torch module, from raw observations to the environment's actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from headrace.errors import InputError
from headrace.gym.envs.actions import ActionLeaf
from headrace.gym.envs.codec import MASK_KEY
from headrace.gym.envs.spaces import choices_in, nest, walk
from headrace.gym.models.actor_critic import ActorCritic
from headrace.gym.models.recurrent import RecurrentNetwork


class PolicyModule(nn.Module):
    """Takes a batch of observations, nested as in their space, and gives the likeliest actions.

    It normalises, applies the mask and rescales. A recurrent policy also takes a `state`, which is
    zeros or None at an episode's start, and returns `(actions, next_state)`.
    """

    def __init__(self, agent: ActorCritic) -> None:
        super().__init__()
        self.agent, self.codec = agent, agent.codec
        self.state_size = agent.state_size // 2  # the value's memory is not needed to act
        self.to_env = nn.ModuleList(map(_ToEnv, agent.codec.actions.leaves))
        self.eval()

    def forward(self, obs: Any, mask: Any = None, state: Tensor | None = None) -> Any:
        codec = self.codec
        if mask is None and codec.mask_source == "observation":
            mask = obs[MASK_KEY]
        elif mask is None and codec.mask_source:
            raise InputError("this policy was trained with masks; pass them as `mask`")
        leaves = [torch.as_tensor(leaf.pick(obs)) for leaf in codec.leaves]
        legal = None if mask is None else _joined(mask, codec.action_space, leaves[0])
        actions, state = self.from_leaves(leaves, legal, state)
        nested = nest(codec.action_space, iter(actions))
        return (nested, state) if self.state_size else nested

    def from_leaves(
        self, leaves: list[Tensor], mask: Tensor | None, state: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Like `forward`, with a tensor for each leaf of the observation and of the action."""
        agent, network = self.agent, self.agent.network
        typed = []
        for leaf, rows in zip(self.codec.leaves, leaves, strict=True):
            if rows.dim() == 0 or tuple(rows.shape[1:]) != leaf.shape:
                wanted = f"a batch of the shape {leaf.shape}, not {tuple(rows.shape)}"
                raise InputError(f"for {leaf.name}, the module takes {wanted}")
            typed.append(rows.long() if leaf.kind == "index" else rows.float())
        inputs = agent.encode_tensors(typed)
        if isinstance(network, RecurrentNetwork):
            features = network.features(inputs)
            if state is None:
                state = features.new_zeros(features.shape[0], self.state_size)
            outputs, state = network.policy_step(features, state)
        else:
            outputs = network.policy_outputs(inputs)
        actions = agent.head.forward(outputs, mask).mode()
        return [convert(actions) for convert in self.to_env], state


class _ToEnv(nn.Module):
    """`ActionLeaf.to_env` in torch."""

    offset: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, leaf: ActionLeaf) -> None:
        super().__init__()
        self._leaf, space = leaf, leaf.space
        self._dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        arrays = {"offset": leaf.offset}
        if isinstance(space, spaces.Box):
            arrays |= {"scale": leaf.scale, "low": space.low, "high": space.high}
            wide = np.float32 if space.dtype == np.float32 else np.float64
            arrays = {name: array.astype(wide) for name, array in arrays.items()}
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, actions: Tensor) -> Tensor:
        space = self._leaf.space
        values = actions[:, self._leaf.columns].reshape(-1, *(space.shape or ()))
        if not isinstance(space, spaces.Box):
            return (values.long() + self.offset).to(self._dtype)
        values = self.offset + self.scale * values.to(self.scale.dtype)
        values = values if self._dtype.is_floating_point else values.round()
        return torch.minimum(torch.maximum(values, self.low), self.high).to(self._dtype)


def _joined(mask: Any, space: spaces.Space[Any], rows: Tensor) -> Tensor:
    """Flatten a batch of masks, as `ActionCodec.stack_masks` does. `rows` is any input."""
    options = sum(count for _, part in walk(space) for count in choices_in(part))
    if mask is None or not options:
        return torch.ones(len(rows), options, dtype=torch.bool, device=rows.device)
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        return torch.cat([_joined(mask.get(key), space[key], rows) for key in space], 1)
    if isinstance(mask, tuple) and isinstance(space, spaces.Tuple) and len(mask) == len(space):
        return torch.cat([_joined(*pair, rows) for pair in zip(mask, space, strict=True)], 1)
    if isinstance(mask, tuple):
        return torch.cat([torch.as_tensor(part).flatten(1).bool() for part in mask], 1)
    flat = torch.as_tensor(mask).bool()
    return flat[:, -1] if flat.dim() == 3 and flat.shape[2] == options else flat.flatten(1)
