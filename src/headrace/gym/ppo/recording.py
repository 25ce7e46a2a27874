"""What a kept step holds of PPO's update besides the learner's state: fragments and settings."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from headrace.config.gym import GymConfig
from headrace.config.learner import LearnerConfig
from headrace.gym.envs.spaces import Array
from headrace.gym.types import Fragment

SETTINGS, _FRAGMENTS = "ppo.json", "fragments.safetensors"
_LISTS = "observations", "final_obs"


def fragment_arrays(fragments: Sequence[Fragment]) -> dict[str, Array]:
    """Name every array `fragment/field/leaf`."""
    return {
        f"{index}/{name}/{leaf}": np.ascontiguousarray(array)
        for index, fragment in enumerate(fragments)
        for name, value in vars(fragment).items()
        for leaf, array in enumerate(value if name in _LISTS else [value])
        if array is not None
    }


def write_batch(
    arrays: dict[str, Array],
    gym: GymConfig,
    learner: LearnerConfig,
    lr: float,
    caps_traces: bool,
    folder: Path,
) -> None:
    settings = {
        "gym": gym.model_dump(exclude={"env", "env_config", "wrappers", "model"}),
        "caps_traces": caps_traces,
        "learner": learner.model_dump(include={"weight_decay", "max_grad_norm"}) | {"lr": lr},
    }
    (folder / SETTINGS).write_text(json.dumps(settings))
    save_file(arrays, folder / _FRAGMENTS)


def read_batch(folder: Path, count: int) -> tuple[GymConfig, LearnerConfig, bool, list[Fragment]]:
    """Return the step's settings, whether it capped traces, and its `count` fragments."""
    settings, arrays = json.loads((folder / SETTINGS).read_bytes()), load_file(folder / _FRAGMENTS)

    def value(index: int, name: str) -> Any:
        leaves = sum(key.startswith(f"{index}/{name}/") for key in arrays)
        found = [arrays[f"{index}/{name}/{leaf}"] for leaf in range(leaves)]
        return found if name in _LISTS else next(iter(found), None)

    fragments = [Fragment(*(value(i, f.name) for f in fields(Fragment))) for i in range(count)]
    gym = GymConfig.model_construct(env="", **settings["gym"])
    return gym, LearnerConfig(**settings["learner"]), settings.get("caps_traces", False), fragments
