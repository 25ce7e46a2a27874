"""Creates environments from `gym.env`, and finds their action masks. It does not import torch."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import DeprecatedEnv, UnregisteredEnv
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from headrace.config.gym import GymConfig
from headrace.config.objects import listed, recorded
from headrace.errors import InputError
from headrace.gym.envs.codec import MASK_KEY, MaskSource, SpaceCodec
from headrace.gym.envs.registry import Registry, pickled_registry, register_missing, resolve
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
    wrappers: list[str | Callable[..., Any]] = field(default_factory=list)
    registry: Registry = field(default_factory=dict, repr=False)
    """The driver's ids, since the user's factory may pass any of them to `gymnasium.make`."""
    native_vector: bool = False
    """Whether to use the vector entry point that the environment registered with Gymnasium."""

    def make(self, count: int) -> list[Any] | VectorEnv[Any, Any, Any]:
        """Create `count` environments. A vector environment from the user keeps its own count."""
        if self.native_vector:
            assert isinstance(self.source, EnvSpec)
            return gymnasium.make_vec(self.source, count, "vector_entry_point", **self.arguments)
        try:
            first = self._make_one()
        except (UnregisteredEnv, DeprecatedEnv):
            if not register_missing(self.registry):
                raise
            first = self._make_one()
        if isinstance(first, VectorEnv):
            return first.env if isinstance(first, DictInfoToList) else first
        return [first, *(self._make_one() for _ in range(count - 1))]

    def _make_one(self) -> Any:
        if isinstance(self.source, EnvSpec):
            env = gymnasium.make(self.source, disable_env_checker=True, **self.arguments)
        elif _takes_one_dict(create := load_callable(self.source, "gym.env"), self.arguments):
            env = create(dict(self.arguments))
        else:
            env = create(**self.arguments)
        for wrapper in self.wrappers:
            with as_input_error(f"gym.wrappers: {recorded(wrapper)} failed"):
                env = load_callable(wrapper, "gym.wrappers")(env)
            if not (isinstance(env, gymnasium.Env | VectorEnv) or is_game(env)):
                raise InputError(
                    f"gym.wrappers: {recorded(wrapper)} returned a {type(env).__name__}; it should "
                    "take an environment and return one"
                )
        return env


@dataclass(frozen=True)
class CheckedEnv:
    """An environment that has passed preflight: how to create it, and how to read its spaces."""

    factory: EnvFactory
    codec: SpaceCodec
    is_game: bool = False
    """Whether it is a PettingZoo environment."""
    for_evaluation: EnvFactory | None = None
    """The environment with `eval.env_config`, if that is set."""
    for_video: EnvFactory | None = None
    """The evaluation's environment in the render mode `rgb_array`, if `eval.video` is set."""

    def made_by(self, factory: EnvFactory | None) -> "CheckedEnv":
        return replace(self, factory=factory or self.factory)


def env_factory(gym: GymConfig) -> EnvFactory:
    with as_input_error("gym.env failed to start"):
        source = resolve(gym.env)
    return EnvFactory(source, gym.env_config, listed(gym.wrappers), pickled_registry())


def is_game(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # which is optional, and any game has imported
    return bool(pettingzoo and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv))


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
