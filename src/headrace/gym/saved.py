"""A policy's files in a checkpoint: `policy.json` and `policy.safetensors`."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from headrace.checkpoint.manifest import Checkpoint, find_checkpoint
from headrace.config.objects import OBJECT, recorded
from headrace.core.protocols import WriteFiles
from headrace.errors import InputError
from headrace.gym.envs import space_json
from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec

NETWORK_SETTINGS = "hidden", "activation", "normalize_observations", "recurrent"
"""The `gym` settings that a saved network depends on."""
_SPACES = "observation_space", "action_space"
_RECORD, _WEIGHTS, _REVISION = "policy.json", "policy.safetensors", "revision"
Model = str | Callable[..., Any] | None


@dataclass(frozen=True)
class SavedPolicy:
    """A checkpoint's policy, in memory."""

    where: str
    spec: ModelSpec
    weights: dict[str, Tensor]

    def agent(self, device: torch.device) -> ActorCritic:
        agent = ActorCritic(self.spec, device)
        _load(agent, self.weights, self.where)
        return agent


def read_policy(path: str | os.PathLike[str], model: Model = None) -> SavedPolicy:
    """Read a checkpoint, or a run's newest. `model` replaces the `gym.model` that it records."""
    if (saved := find_checkpoint(path)).is_llm:
        raise InputError(f"{saved.folder} holds a language model; see `headrace export`")
    with saved.opened() as folder:
        # The tensors are copied, as a run may delete this checkpoint.
        weights = {name: tensor.clone() for name, tensor in load_file(folder / _WEIGHTS).items()}
        return SavedPolicy(str(saved.folder), read_spec(folder, model), weights)


def read_opponent(path: str, own_model: Model) -> SavedPolicy:
    """Read `eval.opponent`. A network that is recorded by name only is taken to be `own_model`."""
    try:
        saved = find_checkpoint(path)
        record = {} if saved.is_llm else json.loads(saved.folder.read(_RECORD))
        return read_policy(path, own_model if str(record.get("model")).startswith(OBJECT) else None)
    except InputError as error:
        problem = f'eval.opponent is not "random", "self" or a policy: {error}'
        raise InputError(f"{problem}; set it to one of those") from None


def read_spec(folder: Path, model: Model) -> ModelSpec:
    record = {"recurrent": None, _REVISION: 1} | json.loads((folder / _RECORD).read_text())
    model = model or record["model"]
    if isinstance(model, str) and model.startswith(OBJECT):
        raise InputError(
            f"this policy's network is {model.removeprefix(OBJECT)}, which is recorded by name "
            "only; pass it as load_policy(path, model=...)"
        )
    observed, acted = (space_json.from_json(record[key]) for key in _SPACES)
    codec = SpaceCodec(observed, acted, record["masks"], record[_REVISION])
    return ModelSpec(codec, model=model, **{key: record[key] for key in NETWORK_SETTINGS})


def revision_of(checkpoint: Checkpoint) -> int:
    return int(json.loads(checkpoint.folder.read(_RECORD)).get(_REVISION, 1))


def load_weights(agent: ActorCritic, folder: Path) -> None:
    _load(agent, load_file(folder / _WEIGHTS), folder)


def policy_files(agent: ActorCritic, spec: ModelSpec) -> WriteFiles:
    """Return a function that writes the agent as it is now."""
    # safetensors refuses views of one buffer, so these are copies.
    state = {name: tensor.cpu().clone().contiguous() for name, tensor in agent.state_dict().items()}
    codec = agent.codec
    if codec.differs_from_revision_1:  # an older release refuses the key, and so cannot misread
        state[_REVISION] = torch.tensor(codec.revision)
    record = {
        **{key: space_json.to_json(getattr(codec, key)) for key in _SPACES},
        "masks": codec.mask_source,
        _REVISION: codec.revision,
        **{key: getattr(spec, key) for key in NETWORK_SETTINGS},
        "model": spec.model and recorded(spec.model),
    }

    def write(folder: Path) -> None:
        save_file(state, folder / _WEIGHTS)
        (folder / _RECORD).write_text(json.dumps(record) + "\n")

    return write


def _load(agent: ActorCritic, state: dict[str, Tensor], where: object) -> None:
    try:
        agent.load_state_dict({name: tensor for name, tensor in state.items() if name != _REVISION})
    except RuntimeError as error:
        reason = " ".join(str(error).split()[6:])  # drops "Error(s) in loading state_dict for ..."
        raise InputError(f"{where} was trained with other spaces or layers: {reason}") from None
