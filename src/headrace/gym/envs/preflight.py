"""Checks the user's environment before a run, and learns its spaces. It does not import torch."""

import functools
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from headrace.checks.check import Check, Checklist
from headrace.config import Config
from headrace.config.gym import GymConfig
from headrace.errors import InputError
from headrace.gym.envs.codec import MASK_KEY, Array, MaskSource, SpaceCodec
from headrace.gym.envs.factory import CheckedEnv, EnvFactory, env_factory, mask_method, read_mask
from headrace.log import ignoring
from headrace.sandbox.child import giving_up
from headrace.sandbox.pool import NotPicklable, run_once
from headrace.sandbox.user_code import as_input_error

_FIRST_STEP_TIMEOUT_S = 1.5  # a slower first step passes the check, and is left to the run


def check_env(config: Config, gym: GymConfig, checklist: Checklist) -> CheckedEnv | None:
    """Check `gym.env`, in a subprocess where possible. On failure, note why and return None."""
    with checklist.attempt("env"):
        factory = env_factory(gym)
        env = _checked(factory, config, gym)
        codec = env.codec
        spaces = f"{codec.observation_space!s:.200}\nand takes {codec.action_space!s:.70}"
        checklist.add([Check("env", "ok", f"it observes {spaces}")])
        if not config.eval.env_config:
            return env
        try:
            other = _checked(replace(factory, arguments=config.eval_env_config), config, gym)
        except InputError as error:
            raise InputError(f"with eval.env_config, {error}") from error.__cause__
        _require_same_spaces(codec, other.codec)
        return replace(env, for_evaluation=other)
    return None


def _checked(factory: EnvFactory, config: Config, gym: GymConfig) -> CheckedEnv:
    inspect, result = functools.partial(_inspect_env, factory, gym.native_vector), None
    if "env" not in config.checks.skip and not _is_built_in(factory):
        with ignoring(NotPicklable, because="the environment is then checked in this process"):
            with_step = functools.partial(inspect, step=True)
            result = run_once(with_step, "gym.env", config.deadlines.start_s)
    codec, native_vector = result or inspect(step=False)
    return CheckedEnv(replace(factory, native_vector=native_vector), codec)


def _require_same_spaces(trained: SpaceCodec, evaluated: SpaceCodec) -> None:
    """Refuse an environment that the policy cannot act in. The observations' bounds may differ."""
    one, other = (
        ([(leaf.shape, leaf.width) for leaf in codec.leaves], codec.action_space, codec.mask_source)
        for codec in (trained, evaluated)
    )
    if one != other:
        raise InputError(
            f"with eval.env_config, gym.env observes {evaluated.observation_space!s:.200} and "
            f"takes {evaluated.action_space!s:.70}, which the policy was not built for; keep the "
            "spaces and the action masks the same as in training"
        )


def _is_built_in(factory: EnvFactory) -> bool:
    """Whether it ships with Gymnasium, and so is not worth half a second for a subprocess."""
    source = factory.source
    return isinstance(source, EnvSpec) and str(source.entry_point).startswith("gymnasium.")


def _inspect_env(factory: EnvFactory, try_vector: bool, step: bool) -> tuple[SpaceCodec, bool]:
    """Create and reset one environment. Return its codec, and whether to use its vector form."""
    with as_input_error("gym.env failed to start"):
        made = factory.make(1)
        env = made if isinstance(made, VectorEnv) else made[0]
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise InputError(
                f"gym.env returned a {type(env).__name__}, not a gymnasium.Env; subclass "
                "gymnasium.Env, or wrap an old gym environment with shimmy"
            )
        with closing(env):
            codec, mask = _reset(env)
            result = codec, try_vector and _has_vector_form(factory, codec)
            if step:
                _step_once(env, codec, mask, result_on_timeout=result)
    return result


def _reset(env: Any) -> tuple[SpaceCodec, Array | None]:
    """Reset the environment. Return its codec and, for a single environment, its first mask."""
    is_vector = isinstance(env, VectorEnv)
    observed = env.single_observation_space if is_vector else env.observation_space
    first = env.reset(seed=0)
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
        raise InputError("gym.env: reset() should return (observation, info)")
    source: MaskSource | None = None
    if isinstance(observed, gymnasium.spaces.Dict) and MASK_KEY in observed.spaces:
        source = "observation"
    elif mask_method(env):
        source = "method"
    elif MASK_KEY in first[1]:
        source = "info"
    if is_vector:
        return SpaceCodec(observed, env.single_action_space, source), None
    codec = SpaceCodec(observed, env.action_space, source)
    codec.stack([first[0]])  # raises if the observation does not fit its space
    return codec, codec.stack_masks([read_mask(env, source, *first)]) if source else None


def _has_vector_form(factory: EnvFactory, codec: SpaceCodec) -> bool:
    """Whether a vector entry point accepts the same arguments, with the same spaces and masks."""
    if isinstance(factory.source, EnvSpec) and factory.source.vector_entry_point:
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
    if not codec.mask_source:
        env.action_space.seed(0)
        action = env.action_space.sample()
    elif mask is not None and codec.has_legal_action(mask).all():
        parts = np.split(mask[0], np.cumsum(codec.choices)[:-1])
        action = codec.to_env(np.array([[part.argmax() for part in parts]]))[0]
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
