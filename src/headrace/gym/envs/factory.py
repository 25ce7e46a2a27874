"""Creates environments from `gym.env`, and finds their action masks. It does not import torch."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, parse_env_id
from gymnasium.vector import VectorEnv

from headrace.config.gym import GymConfig
from headrace.errors import InputError, suggest
from headrace.gym.envs.codec import MASK_KEY, MaskSource, SpaceCodec
from headrace.sandbox.user_code import as_input_error, load_callable

Env = gymnasium.Env[Any, Any]
_DICT_ARGUMENT_NAMES = {"config", "env_config", "cfg", "env_ctx", "env_context", "ctx", "_"}


@dataclass(frozen=True)
class EnvFactory:
    """A picklable recipe for the user's environments.

    An environment id is kept as its `EnvSpec`, because it may be registered only in the driver.
    """

    source: EnvSpec | str | Callable[..., Any]
    arguments: dict[str, Any]
    native_vector: bool = False
    """Whether to use the vector entry point that the environment registered with Gymnasium."""

    def make(self, count: int) -> list[Env] | VectorEnv[Any, Any, Any]:
        """Create `count` environments. A vector environment from the user keeps its own count."""
        if self.native_vector:
            assert isinstance(self.source, EnvSpec)
            return gymnasium.make_vec(self.source, count, "vector_entry_point", **self.arguments)
        first = self._make_one()
        if isinstance(first, VectorEnv):
            return first
        return [first, *(self._make_one() for _ in range(count - 1))]

    def _make_one(self) -> Any:
        if isinstance(self.source, EnvSpec):
            return gymnasium.make(self.source, disable_env_checker=True, **self.arguments)
        create = load_callable(self.source, "gym.env")
        if _takes_one_dict(create, self.arguments):
            return create(dict(self.arguments))
        return create(**self.arguments)


@dataclass(frozen=True)
class CheckedEnv:
    """An environment that has passed preflight: how to create it, and how to read its spaces."""

    factory: EnvFactory
    codec: SpaceCodec
    for_evaluation: "CheckedEnv | None" = None
    """The environment with `eval.env_config`, if that is set."""


def env_factory(gym: GymConfig) -> EnvFactory:
    with as_input_error("gym.env failed to start"):
        return EnvFactory(_resolve(gym.env), gym.env_config)


def _resolve(env: str | Callable[..., Any]) -> EnvSpec | str | Callable[..., Any]:
    """Look up a Gymnasium id. A callable, or the path of one, is returned unchanged."""
    if not isinstance(env, str):
        return env
    where, _, name = env.rpartition(":")
    if env.endswith(".py"):
        raise InputError(f"gym.env: name the class too: {env}:CLASS")
    if where.endswith(".py") or (where and hasattr(importlib.import_module(where), name)):
        return env
    namespace, bare, version = parse_env_id(name)
    if version is None and (latest := find_highest_version(namespace, bare)) is not None:
        name = f"{name}-v{latest}"
    if name not in gymnasium.registry:
        raise InputError(
            f"gym.env: no environment {name!r} is registered; {suggest(name, gymnasium.registry)}\n"
            "Write file.py:Class for your own environment, or package:Id for one from a package."
        )
    return gymnasium.spec(name)


def _takes_one_dict(create: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """Whether it follows RLlib's convention of one `config` argument that holds the others."""
    first = next(iter(inspect.signature(create).parameters.values()), None)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        return False
    return first.name in _DICT_ARGUMENT_NAMES and first.name not in arguments


def mask_method(env: Any) -> Any:
    """Return the environment's `action_masks` method, or None if it has none."""
    if not isinstance(env, VectorEnv):
        has_method = env.has_wrapper_attr("action_masks")
        return env.get_wrapper_attr("action_masks") if has_method else None
    inner: Any = env.unwrapped
    if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", "action_masks")):
        return lambda: inner.call("action_masks")
    return getattr(env, "action_masks", None) or getattr(inner, "action_masks", None)


def read_mask(env: Any, source: MaskSource, observation: Any, info: dict[str, Any]) -> Any:
    """Return a single environment's mask for the step that gave this observation and info."""
    if source == "method":
        return env.get_wrapper_attr("action_masks")()
    holder = observation if source == "observation" else info
    if MASK_KEY not in holder:
        raise ValueError(f"the {source} has no {MASK_KEY!r}, though the first one had it")
    return holder[MASK_KEY]
