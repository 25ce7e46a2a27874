"""Trying one of the user's environments: its spaces, its masks, a first step and a first frame."""

from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from headrace.checks.check import Check
from headrace.errors import InputError
from headrace.gym.envs.codec import MASK_KEY, MaskSource, SpaceCodec
from headrace.gym.envs.factory import EnvFactory, is_game, mask_method, read_mask
from headrace.gym.envs.games import as_game
from headrace.gym.envs.seeding import layers
from headrace.gym.envs.spaces import Array
from headrace.log import ignoring
from headrace.sandbox.child import giving_up
from headrace.sandbox.user_code import as_input_error

_FIRST_STEP_TIMEOUT_S = 1.5  # a slower first step passes the check, and is left to the run
# Gymnasium's wrappers that hold running statistics, by the attribute that holds them.
_UNSAVED = {
    "obs_rms": ("NormalizeObservation", "gym.normalize_observations"),
    "return_rms": ("NormalizeReward", "gym.normalize_rewards"),
}


class Inspection(NamedTuple):
    """What trying an environment has shown."""

    codec: SpaceCodec
    native_vector: bool
    is_game: bool
    warnings: list[Check]


def inspect_env(factory: EnvFactory, try_vector: bool, step: bool) -> Inspection:
    """Create and reset one environment, and with `step` take one step."""
    with as_input_error("gym.env failed to start"), closing(env := _make(factory)):
        if is_game(env):
            return Inspection(_reset_game(env), False, True, [])
        codec, mask = _reset(env)
        native_vector = try_vector and _has_vector_form(factory, codec)
        found = Inspection(codec, native_vector, False, _unsaved_state(env))
        if step:
            _step_once(env, codec, mask, result_on_timeout=found)
    return found


def try_rendering(factory: EnvFactory) -> dict[str, Any]:
    """Draw one frame, and return the further arguments that the environment needs for it."""
    arguments = {"render_mode": "rgb_array"}
    with as_input_error("eval.video: gym.env failed to draw a frame"):
        try:
            env = _make(replace(factory, arguments=factory.arguments | arguments))
        except TypeError as error:
            if "render_mode" not in str(error):
                raise
            env, arguments = _make(factory), {}  # a factory may set the mode itself
        with closing(env):
            env.reset(seed=0)
            try:
                frame_of(env)
            except NotImplementedError:
                raise _cannot_draw("is not implemented") from None
    return arguments


def frame_of(env: Any) -> Array:
    frame = env.render()
    frame = frame[0] if isinstance(env, VectorEnv) and frame is not None else frame
    if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
        raise _cannot_draw(f"returned {getattr(frame, 'shape', type(frame).__name__)}")
    return frame


def _cannot_draw(what: str) -> InputError:
    return InputError(
        f"eval.video: gym.env's render() {what}; have gym.env take render_mode, and for "
        '"rgb_array" return an array of the shape (height, width, 3)'
    )


def _make(factory: EnvFactory) -> Any:
    made = factory.make(1)
    env = made if isinstance(made, VectorEnv) else made[0]
    if not (isinstance(env, gymnasium.Env | VectorEnv) or is_game(env)):
        raise InputError(
            f"gym.env returned a {type(env).__name__}, not a gymnasium.Env; subclass "
            "gymnasium.Env or one of PettingZoo's classes, or wrap an old gym environment with "
            "shimmy"
        )
    return env


def _reset(env: Any) -> tuple[SpaceCodec, Array | None]:
    """Reset the environment. Return its codec and, for a single environment, its first mask."""
    is_vector = isinstance(env, VectorEnv)
    observed = env.single_observation_space if is_vector else env.observation_space
    first = env.reset(seed=0)
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
        raise InputError("gym.env: reset() should return (observation, info)")
    source = _mask_source(observed, first[1], has_method=bool(mask_method(env)))
    if is_vector:
        return SpaceCodec(observed, env.single_action_space, source), None
    codec = SpaceCodec(observed, env.action_space, source)
    return codec, _first_mask(env, codec, *first)


def _reset_game(env: Any) -> SpaceCodec:
    if not getattr(env, "possible_agents", None):
        raise InputError("gym.env: a PettingZoo game must list its agents in possible_agents")
    game = as_game(env)
    game.reset(0)
    if not (first := next(iter(game.acting.values()), None)):
        raise InputError("gym.env: no agent can act after reset()")
    source = _mask_source(env.observation_space(game.agents[0]), first.info, has_method=False)
    codecs = [
        SpaceCodec(env.observation_space(a), env.action_space(a), source) for a in game.agents
    ]
    for agent, codec in zip(game.agents, codecs, strict=True):
        if not codec.is_like(codecs[0]):
            raise InputError(
                f"gym.env: one policy plays every agent, but {game.agents[0]!r} and {agent!r} have "
                "different spaces; add wrappers to gym.wrappers that pad them to the same ones"
            )
    _first_mask(env, codecs[0], first.observation, first.info)
    return codecs[0]


def _mask_source(observed: Any, info: dict[str, Any], *, has_method: bool) -> MaskSource | None:
    if isinstance(observed, gymnasium.spaces.Dict) and MASK_KEY in observed.spaces:
        return "observation"
    return "method" if has_method else "info" if MASK_KEY in info else None


def _first_mask(env: Any, codec: SpaceCodec, observation: Any, info: Any) -> Array | None:
    codec.stack([observation])  # raises if the observation does not fit its space
    if not (source := codec.mask_source):
        return None
    return codec.actions.stack_masks([read_mask(env, source, observation, info)])


def _unsaved_state(env: Any) -> list[Check]:
    def has(name: str) -> bool:
        inner = env.unwrapped
        is_in_process = any(name in getattr(layer, "__dict__", ()) for layer in layers(env))
        is_async = isinstance(inner, AsyncVectorEnv)
        return is_in_process or (is_async and any(inner.call("has_wrapper_attr", name)))

    return [
        Check(
            "env",
            "warn",
            f"{wrapper} keeps statistics that no checkpoint holds, so they start from nothing in "
            "each evaluation and after a resume, and a loaded policy lacks them",
            f"remove that wrapper, and set {setting}=true",
        )
        for name, (wrapper, setting) in _UNSAVED.items()
        if has(name)
    ]


def _has_vector_form(factory: EnvFactory, codec: SpaceCodec) -> bool:
    """Whether a vector entry point accepts the same arguments, with the same spaces and masks."""
    source = factory.source
    if isinstance(source, EnvSpec) and source.vector_entry_point and not factory.wrappers:
        errors = TypeError, ValueError, gymnasium.error.Error
        with ignoring(*errors, because="single environments can stand in for the vector form"):
            env: Any = replace(factory, native_vector=True).make(2)
            with closing(env):
                vector_codec, _ = _reset(env)
            same = "observation_space", "action_space", "mask_source"
            return all(getattr(vector_codec, name) == getattr(codec, name) for name in same)
    return False


def _step_once(env: Any, codec: SpaceCodec, mask: Array | None, result_on_timeout: object) -> None:
    """Take one step, if a legal action is known, and check the form of what it returns."""
    actions = codec.actions
    if not codec.mask_source:
        env.action_space.seed(0)
        action = env.action_space.sample()
    elif mask is not None and actions.has_legal_action(mask).all():
        legal = [part.argmax() for part in np.split(mask[0], np.cumsum(actions.choices)[:-1])]
        action = actions.to_envs(np.array([legal + [0] * actions.continuous]))[0]
    else:
        return
    action = action.item() if isinstance(action, np.integer) else action
    failed = f"gym.env failed at its first step, with the action {action}"
    with giving_up(_FIRST_STEP_TIMEOUT_S, result_on_timeout), as_input_error(failed):
        result = env.step(action)
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise InputError(
            "gym.env: step() should return (observation, reward, terminated, truncated, info)"
        )
