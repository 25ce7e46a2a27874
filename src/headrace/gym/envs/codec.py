"""Converts between an environment's observations, masks and actions and plain NumPy arrays."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from headrace.errors import InputError
from headrace.gym.envs.actions import ActionCodec
from headrace.gym.envs.leaves import leaves_of
from headrace.gym.envs.spaces import Array

Observations = list[Array]
"""A batch of observations, as one array for each leaf of the space."""
MaskSource = Literal["observation", "method", "info"]
"""Where an environment puts its action mask."""

MASK_KEY = "action_mask"
REVISION = 2
"""How spaces are read. A policy keeps the revision that it was first trained with.

Revision 1 clips Box actions without rescaling them, and knows fewer layouts of images.
"""
_WRAPPER_KEYS = (["observations"], ["observation"])  # as in RLlib and in PettingZoo


class SpaceCodec:
    """Describes an environment's spaces, and converts their values to and from arrays."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        mask_source: MaskSource | None,
        revision: int = REVISION,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.mask_source = mask_source
        self.revision = revision
        holds_mask = mask_source == "observation"
        space, root = _without_mask(observation_space) if holds_mask else (observation_space, ())
        self.input_space = space
        """The space that the network sees, which is the observation space without the mask."""
        self.leaves = list(leaves_of(self.input_space, root, revision))
        if not self.leaves:
            raise InputError(f"gym.env: {observation_space} leaves nothing to observe")
        self.actions = ActionCodec(action_space, rescale=revision > 1)
        if mask_source and not self.actions.choices:
            raise InputError(f"gym.env gives an action mask, but {action_space} cannot be masked")

    def at_revision(self, revision: int) -> "SpaceCodec":
        return SpaceCodec(self.observation_space, self.action_space, self.mask_source, revision)

    @property
    def differs_from_revision_1(self) -> bool:
        """Whether the same weights would act differently, or not fit, under revision 1."""
        pairs = zip(self.leaves, self.at_revision(1).leaves, strict=True)
        return self.actions.is_rescaled or any(new.image != old.image for new, old in pairs)

    def is_like(self, other: "SpaceCodec") -> bool:
        """Whether one policy can act in both environments. Observations' bounds may differ."""
        ours, theirs = (
            ([(leaf.path, leaf.shape, leaf.width) for leaf in codec.leaves], codec.mask_source)
            for codec in (self, other)
        )
        return ours == theirs and self.action_space == other.action_space

    def stack(self, observations: Sequence[Any]) -> Observations:
        """Convert the observations of single environments."""
        return [
            leaf.to_array(list(map(leaf.pick, observations)) if leaf.path else observations)
            for leaf in self.leaves
        ]

    def split(self, batch: Any) -> Observations:
        """Convert the batched observation of a vector environment."""
        return [leaf.to_array(leaf.pick(batch)) for leaf in self.leaves]


def concatenate(batches: Iterable[Sequence[Array]]) -> list[Array]:
    """Join batches that each have the same list of arrays, such as `Observations`."""
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]


def _without_mask(space: Space[Any]) -> tuple[Space[Any], tuple[str, ...]]:
    """Return a Dict space without its mask, and the path to that part of an observation."""
    assert isinstance(space, spaces.Dict)
    keys = [key for key in space if key != MASK_KEY]
    if keys in _WRAPPER_KEYS:
        return space[keys[0]], (keys[0],)
    return spaces.Dict([(key, space[key]) for key in keys]) if keys else space, ()
