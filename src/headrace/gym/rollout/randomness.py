"""Gives environments a copy of the global random generators of Python, NumPy and torch.

Many environments draw from those, and not from their own. With a copy, one seed gives one run,
whatever an evaluation or the calling program draws meanwhile, and the program keeps its streams.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from headrace.gym.envs.seeding import Rng, set_state, state_of

_PROGRAM, _GLOBAL = "program", object()


def seed_globals(seed: int) -> None:
    """Call this only inside `GlobalGenerators.for_purpose`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class GlobalGenerators:
    """A copy of the global generators' states for each purpose. Changing over takes 0.2 ms."""

    def __init__(self, *, shares_process: bool) -> None:
        """With `shares_process`, the program's own states are put back after each use."""
        self._shares_process, self._current = shares_process, _PROGRAM
        self._states: dict[str, dict[Any, Any]] = {}
        self._owners: dict[int, str] = {}
        self._shared: list[Rng] = []

    @contextmanager
    def for_purpose(self, purpose: str) -> Iterator[None]:
        self._switch(purpose)
        try:
            yield
        finally:
            if self._shares_process:
                self._switch(_PROGRAM)

    def adopt(self, generators: Sequence[Rng]) -> None:
        """Take note of new environments' generators, before they are seeded.

        One that environments of two purposes share, such as a module's, gets a copy for each too.
        """
        for rng in generators:
            owner = self._owners.setdefault(id(rng), self._current)
            if owner != self._current and rng not in self._states[owner]:
                self._shared.append(rng)
                self._states[owner][rng] = state_of(rng)

    def _switch(self, purpose: str) -> None:
        if purpose == self._current:
            return
        held: dict[Any, Any] = {rng: state_of(rng) for rng in self._shared}
        held[_GLOBAL] = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        self._states[self._current], self._current = held, purpose
        for rng, state in self._states.get(purpose, {}).items():
            if rng is _GLOBAL:
                random.setstate(state[0])
                np.random.set_state(state[1])
                torch.set_rng_state(state[2])
            else:
                set_state(rng, state)
