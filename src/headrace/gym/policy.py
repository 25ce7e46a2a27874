"""Saves and loads a trained policy. Loading needs neither Ray nor the environment."""

import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from safetensors.torch import load_file, save_file

from headrace.checkpoint.manifest import find_checkpoint
from headrace.config.objects import OBJECT, recorded
from headrace.core.protocols import WriteFiles
from headrace.errors import InputError
from headrace.gym.envs import spaces
from headrace.gym.envs.codec import MASK_KEY, Array, SpaceCodec
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec

NETWORK_SETTINGS = "hidden", "activation", "normalize_observations"
"""The `gym` settings that a saved network depends on."""
_SPACES = "observation_space", "action_space"


class Policy:
    """A trained Gymnasium policy, as `load_policy` returns it."""

    def __init__(self, agent: ActorCritic) -> None:
        self.observation_space = agent.codec.observation_space
        self.action_space = agent.codec.action_space
        self._agent = agent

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
        if masks is not None and not codec.has_legal_action(masks)[0]:
            raise InputError("the mask leaves no legal action")
        pi = self._agent.distribution(observations, masks)
        action = codec.to_env((pi.mode() if deterministic else pi.sample(None)).numpy())[0]
        return int(action) if isinstance(self.action_space, Discrete) else action

    def _masks(self, obs: Any, mask: Any) -> Array | None:
        codec = self._agent.codec
        if mask is not None and not codec.choices:
            raise ValueError(f"{self.action_space} cannot be masked")
        if mask is None and codec.mask_source == "observation":
            mask = obs[MASK_KEY]
        if mask is None and codec.mask_source:
            where = "env.action_masks()" if codec.mask_source == "method" else f'info["{MASK_KEY}"]'
            message = "this policy was trained with masks, and may act illegally without"
            warnings.warn(f"{message} mask={where}", stacklevel=4)
        return None if mask is None else codec.stack_masks([mask])


def load_policy(
    path: str | os.PathLike[str], model: str | Callable[..., Any] | None = None
) -> Policy:
    """Load a checkpoint, or a run's newest checkpoint, onto the CPU.

    `model` replaces the `gym.model` that the checkpoint records.
    """
    if (saved := find_checkpoint(path)).is_llm:
        raise InputError(f"{saved.folder} holds a language model; see `headrace export`")
    with saved.opened() as folder:
        agent = ActorCritic(read_spec(folder, model), torch.device("cpu"))
        load_weights(agent, folder)
    return Policy(agent)


def read_spec(folder: Path, model: str | Callable[..., Any] | None) -> ModelSpec:
    record = json.loads((folder / "policy.json").read_text())
    model = model or record["model"]
    if isinstance(model, str) and model.startswith(OBJECT):
        raise InputError(
            f"this policy's network is {model.removeprefix(OBJECT)}, which is recorded by name "
            "only; pass it as load_policy(path, model=...)"
        )
    observed, acted = (spaces.from_json(record[key]) for key in _SPACES)
    settings = {key: record[key] for key in NETWORK_SETTINGS}
    return ModelSpec(SpaceCodec(observed, acted, record["masks"]), model=model, **settings)


def load_weights(agent: ActorCritic, folder: Path) -> None:
    try:
        agent.load_state_dict(load_file(folder / "policy.safetensors"))
    except RuntimeError as error:
        reason = " ".join(str(error).split()[6:])  # drops "Error(s) in loading state_dict for ..."
        raise InputError(f"{folder} was trained with other spaces or layers: {reason}") from None


def policy_files(agent: ActorCritic, spec: ModelSpec) -> WriteFiles:
    """Return a function that writes the agent as it is now: `policy.safetensors`, `policy.json`."""
    # safetensors refuses views of one buffer, so these are copies.
    state = {name: tensor.cpu().clone().contiguous() for name, tensor in agent.state_dict().items()}
    record = {
        **{key: spaces.to_json(getattr(agent.codec, key)) for key in _SPACES},
        "masks": agent.codec.mask_source,
        **{key: getattr(spec, key) for key in NETWORK_SETTINGS},
        "model": spec.model and recorded(spec.model),
    }

    def write(folder: Path) -> None:
        save_file(state, folder / "policy.safetensors")
        (folder / "policy.json").write_text(json.dumps(record) + "\n")

    return write
