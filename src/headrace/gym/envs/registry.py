"""Looking up Gymnasium ids, and carrying those that the user registered to other processes."""

import functools
import importlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    load_env_creator,
    parse_env_id,
)

from headrace.errors import InputError, suggest
from headrace.log import ignoring
from headrace.sandbox.user_code import import_file

Registry = dict[str, bytes]
"""The pickled `EnvSpec` of each id. Unpickling may import packages, so it is put off."""


def resolve(env: str | Callable[..., Any]) -> EnvSpec | str | Callable[..., Any]:
    """Look up a Gymnasium id. A callable, or the path of one, is returned unchanged."""
    if not isinstance(env, str):
        return env
    where, _, name = env.rpartition(":")
    if env.endswith(".py"):
        raise InputError(f"gym.env: name the class too: {env}:CLASS")
    if game := _pettingzoo_game(where, name):
        return game
    if where.endswith(".py"):
        if name.isidentifier():
            return env
        import_file(Path(where), "gym.env")
    elif where and hasattr(importlib.import_module(where), name):
        return env
    namespace, bare, version = parse_env_id(name)
    if version is None and (latest := find_highest_version(namespace, bare)) is not None:
        name = f"{name}-v{latest}"
    if name not in gymnasium.registry:
        raise InputError(
            f"gym.env: no environment {name!r} is registered; {suggest(name, gymnasium.registry)}\n"
            "Write file.py:Class for your own environment, and file.py:Id-v0 or package:Id for an "
            "id that importing a file or a package registers, as in pettingzoo:classic/chess-v6."
        )
    return _portable(gymnasium.spec(name))


def pickled_registry() -> Registry:
    registry = {}
    for name, spec in gymnasium.registry.items():
        with ignoring(Exception, because="the run may not use this id"):
            registry[name] = cloudpickle.dumps(_portable(spec))
    return registry


def register_missing(registry: Registry) -> bool:
    """Register the ids that this process lacks, and return whether there were any."""
    missing = [name for name in registry if name not in gymnasium.registry]
    with warnings.catch_warnings():
        # Unpickling imports packages, which then register ids that were added just before.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for name in missing:
            with ignoring(Exception, because="the run may not use this id"):
                gymnasium.registry.setdefault(name, cloudpickle.loads(registry[name]))
    return bool(missing)


def _pettingzoo_game(where: str, name: str) -> str | Callable[..., Any] | None:
    """Look up one of PettingZoo's modules, or an id in the registry of its newer releases."""
    if not where and name.startswith("pettingzoo."):
        return f"{name}:env"
    if where == "pettingzoo" and not name.isidentifier():
        return functools.partial(importlib.import_module(where).make, "aec", name)
    return None


def _portable(spec: EnvSpec) -> EnvSpec:
    """Replace `__main__:Class` with the class, since other processes have another `__main__`."""
    for field in ("entry_point", "vector_entry_point"):
        if isinstance(name := getattr(spec, field), str) and name.startswith("__main__:"):
            loaded: dict[str, Any] = {field: load_env_creator(name)}
            spec = replace(spec, **loaded)
    return spec
