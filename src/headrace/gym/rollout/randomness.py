"""Gives environments a copy of the global random generators of Python, NumPy and torch.

Many environments draw from those, and not from their own. With a copy, one seed gives one run,
whatever an evaluation or the calling program draws meanwhile, and the program keeps its streams.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Call this only inside `GlobalGenerators.in_use`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class GlobalGenerators:
    """One copy of the global generators' states."""

    def __init__(self) -> None:
        self._states = _states()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _exchange(self._states)
        try:
            yield
        finally:
            self._states = _exchange(outer)


def _states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def _exchange(states: tuple[Any, ...]) -> tuple[Any, ...]:
    before = _states()
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    return before
