"""Seeding the random generators that an environment holds, which its `reset` may leave alone."""

import inspect
import itertools
import random
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, gymnasium.Space
_MOST_ITEMS = 256  # a longer collection is data


def seed_generators(env: Any, seed: int) -> None:
    """Give each generator and space of an environment, and of its wrappers, a stream of its own."""
    for layer in layers(env):
        if isinstance(layer, gymnasium.Env) and layer is layer.unwrapped:
            layer.np_random = np.random.default_rng(seed)  # it is created on first use otherwise
    values = (value for layer in layers(env) for value in _reachable(layer))
    found = {id(value): value for value in values if isinstance(value, _GENERATORS)}
    seeds = np.random.SeedSequence([seed, 1]).generate_state(len(found)).tolist()
    for generator, own in zip(found.values(), seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def layers(env: Any) -> Iterator[Any]:
    """Yield an environment and all that it wraps in this process, from the outside in."""
    yield env
    attributes = getattr(env, "__dict__", {})
    inner = [attributes[name] for name in ("env", "aec_env") if name in attributes]
    for each in env.envs if isinstance(env, SyncVectorEnv) else inner:
        if each is not env:
            yield from layers(each)


def _reachable(layer: Any) -> Iterator[Any]:
    """Yield its attributes, their own attributes, and the globals that its methods name."""
    members = [value for cls in type(layer).__mro__ for value in vars(cls).values()]
    for value in (*getattr(layer, "__dict__", {}).values(), *members):
        yield value
        if inspect.isfunction(value):
            yield from map(value.__globals__.get, value.__code__.co_names)
        elif type(value) in (dict, list, tuple):  # such as a game's space for each agent
            items = value.values() if type(value) is dict else value
            yield from itertools.islice(items, _MOST_ITEMS)
        elif not (inspect.ismodule(value) or isinstance(value, (type, *_GENERATORS))):
            yield from getattr(value, "__dict__", {}).values()
