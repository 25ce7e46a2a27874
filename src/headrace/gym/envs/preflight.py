"""Checks the user's environment before a run, and learns its spaces. It does not import torch."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from gymnasium.envs.registration import EnvSpec

from headrace.checks.check import Check, Checklist
from headrace.config import Config
from headrace.config.gym import GymConfig
from headrace.errors import InputError
from headrace.gym.envs.factory import CheckedEnv, EnvFactory, env_factory
from headrace.gym.envs.inspection import Inspection, inspect_env, try_rendering
from headrace.log import ignoring
from headrace.sandbox.pool import NotPicklable, run_once

T = TypeVar("T")


def check_env(config: Config, gym: GymConfig, checklist: Checklist) -> CheckedEnv | None:
    """Check `gym.env`, in a subprocess where possible. On failure, note why and return None."""
    with checklist.attempt("env"):
        factory = env_factory(gym)
        found = _inspected(factory, config, gym)
        codec = found.codec
        spaces = f"{codec.observation_space!s:.200}\nand takes {codec.action_space!s:.70}"
        checklist.add([Check("env", "ok", f"it observes {spaces}"), *found.warnings])
        if config.eval.opponent != "random" and not found.is_game:
            raise InputError("eval.opponent is for PettingZoo games, and gym.env is not one")
        evaluated = replace(factory, arguments=config.eval_env_config)
        return CheckedEnv(
            replace(factory, native_vector=found.native_vector),
            codec,
            found.is_game,
            _for_evaluation(evaluated, found, config, gym) if config.eval.env_config else None,
            _for_video(evaluated, config) if config.eval.video else None,
        )
    return None


def _inspected(factory: EnvFactory, config: Config, gym: GymConfig) -> Inspection:
    inspect = functools.partial(inspect_env, factory, gym.native_vector)
    if _is_built_in(factory):
        return inspect(step=False)
    return _isolated(functools.partial(inspect, step=True), config) or inspect(step=False)


def _isolated(check: Callable[[], T], config: Config) -> T | None:
    """Run a check in a subprocess. Returns None if it must run in this process instead."""
    if "env" not in config.checks.skip:
        with ignoring(NotPicklable, because="the environment is then checked in this process"):
            return run_once(check, "gym.env", config.deadlines.start_s)
    return None


def _for_evaluation(
    factory: EnvFactory, trained: Inspection, config: Config, gym: GymConfig
) -> EnvFactory:
    try:
        found = _inspected(factory, config, gym)
    except InputError as error:
        raise InputError(f"with eval.env_config, {error}") from error.__cause__
    if not found.codec.is_like(trained.codec) or found.is_game != trained.is_game:
        raise InputError(
            f"with eval.env_config, gym.env observes {found.codec.observation_space!s:.200} and "
            f"takes {found.codec.action_space!s:.70}, which the policy was not built for; keep the "
            "spaces and the action masks the same as in training"
        )
    return replace(factory, native_vector=found.native_vector)


def _for_video(factory: EnvFactory, config: Config) -> EnvFactory:
    if not importlib.util.find_spec("PIL"):
        raise InputError("eval.video needs Pillow; run pip install 'headrace[video]'")
    check = functools.partial(try_rendering, factory)
    added = _isolated(check, config)
    return replace(factory, arguments=factory.arguments | (check() if added is None else added))


def _is_built_in(factory: EnvFactory) -> bool:
    """Whether it ships with Gymnasium, and so is not worth half a second for a subprocess."""
    source = factory.source
    is_theirs = isinstance(source, EnvSpec) and str(source.entry_point).startswith("gymnasium.")
    return is_theirs and not factory.wrappers
