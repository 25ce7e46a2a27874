"""The interface of a set of environments that step together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.gym.envs.codec import Observations, SpaceCodec
from headrace.gym.envs.infos import Numbers
from headrace.gym.envs.seeding import unseeded_generators
from headrace.gym.envs.spaces import Array


class VectorStep(NamedTuple):
    """The result of one step of all the environments. Each array has an entry for each of them."""

    valid: Array
    """False where no action was taken, because an environment was idle or was only reset."""
    rewards: Array
    terminated: Array
    truncated: Array
    final_obs: dict[int, Observations]
    """The last observation of each truncated episode, as a batch of one, by environment."""
    ended: dict[int, Numbers]
    """The last numbers of each episode that ended, by environment."""


class Envs(ABC):
    """A set of environments that step together, and that reset themselves when an episode ends."""

    observations: Observations
    masks: Array | None = None
    on_frame: Callable[[Any], None] | None = None
    """If set, it gets the environment whenever there is a new frame of the first episode."""

    def __init__(self, codec: SpaceCodec, count: int, envs: Sequence[Any]) -> None:
        self.codec = codec
        self.count = count
        self.live = np.ones(count, bool)
        """False where the next step will only reset the environment, and ignore its action."""
        self.generators = unseeded_generators(envs)
        self._seed = 0

    def name(self, index: int) -> str:
        """Name an environment in a message, with the seed that reproduces it."""
        return f"environment {index} (seed {self._seed + index})"

    @abstractmethod
    def reset(self, seed: int | None = None) -> None: ...

    @abstractmethod
    def step(self, actions: Array, active: Array) -> VectorStep:
        """Step the `active` environments with sampled actions. Updates `observations` and `masks`.

        Any other environment has no reward, and does not end.
        """

    @abstractmethod
    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method of every environment, or read an attribute, as Gymnasium's `call` does."""

    @abstractmethod
    def close(self) -> None: ...


def as_number(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except OverflowError:  # an integer that is too large for any float
        return np.nan


def called(attribute: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return attribute(*args, **kwargs) if callable(attribute) or args or kwargs else attribute
