"""Finding the random generators that environments hold and that nobody has seeded."""

import inspect
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from headrace.gym.envs.spaces import walk

Rng = np.random.BitGenerator | np.random.RandomState | random.Random
_HOLDERS = np.random.Generator, np.random.RandomState, random.Random, gymnasium.Space
_MOST_ITEMS = 256  # a longer collection is data
_LARGEST_SEED = 2**96  # NumPy draws 128 bits from the system where it is given no seed


def unseeded_generators(envs: Sequence[Any]) -> list[Rng]:
    """List the generators of new environments and of their wrappers, but for seeded ones."""
    every = [layer for env in envs for layer in layers(env)]
    values = [layer.np_random for layer in every if isinstance(layer, gymnasium.Env)]
    values += [value for layer in every for value in _reachable(layer)]
    found = {id(rng): rng for value in values for rng in _unseeded_in(value)}.values()
    # Python's generators do not record their seed, but two in the same state must have had one.
    states = Counter(rng.getstate() for rng in found if isinstance(rng, random.Random))
    return [x for x in found if not isinstance(x, random.Random) or states[x.getstate()] == 1]


def seed_generators(generators: Sequence[Rng], seed: int) -> None:
    seeds = np.random.SeedSequence([seed, 1]).generate_state(len(generators)).tolist()
    for rng, own in zip(generators, seeds, strict=True):
        if isinstance(rng, np.random.BitGenerator):
            rng.state = type(rng)(own).state
        else:
            rng.seed(own)


def state_of(rng: Rng) -> Any:
    if isinstance(rng, random.Random):
        return rng.getstate()
    return rng.get_state(legacy=False) if isinstance(rng, np.random.RandomState) else rng.state


def set_state(rng: Rng, state: Any) -> None:
    if isinstance(rng, random.Random):
        rng.setstate(state)
    elif isinstance(rng, np.random.RandomState):
        rng.set_state(state)
    else:
        rng.state = state


def layers(env: Any) -> Iterator[Any]:
    """Yield an environment and all that it wraps in this process, from the outside in."""
    yield env
    attributes = getattr(env, "__dict__", {})
    inner = [attributes[name] for name in ("env", "aec_env") if name in attributes]
    for each in env.envs if isinstance(env, SyncVectorEnv) else inner:
        if each is not env:
            yield from layers(each)


def _unseeded_in(value: Any) -> Iterator[Rng]:
    if isinstance(value, gymnasium.Space):
        for _, part in walk(value):
            yield from _unseeded_in(part.np_random)
    elif isinstance(value, np.random.Generator):
        yield from [value.bit_generator] * _has_no_seed(value.bit_generator)
    elif isinstance(value, np.random.RandomState):
        yield from [value] * _has_no_seed(value._bit_generator)  # it has no public accessor
    elif type(value) is random.Random:
        yield value


def _has_no_seed(bits: np.random.BitGenerator) -> bool:
    entropy = getattr(bits.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy > _LARGEST_SEED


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
        elif not (inspect.ismodule(value) or isinstance(value, (type, *_HOLDERS))):
            yield from getattr(value, "__dict__", {}).values()
