"""The leaves of an observation space, and the layouts of those that are images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from headrace.errors import InputError
from headrace.gym.envs.spaces import Array, Keys, choices_in, pick, subscripts, walk

_MIN_IMAGE_SIDE, _MIN_GREY_IMAGE_SIDE = 5, 16
_BRIGHTEST = 65_535  # a larger bound says nothing about the size of the values


@dataclass(frozen=True)
class ImageLayout:
    """How to read a Box as an image. A stack's frames become further channels."""

    shape: tuple[int, int, int, int]
    """The frames, and then the three axes of one frame."""
    channels_last: bool
    scale: float

    @property
    def channels(self) -> int:
        return self.shape[0] * self.shape[3 if self.channels_last else 1]

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[1:3] if self.channels_last else self.shape[2:]


@dataclass(frozen=True)
class Leaf:
    """A part of an observation space that is not itself a Dict or a Tuple."""

    path: Keys
    """The keys and indices that lead from an observation to this part."""
    space: Space[Any]
    kind: Literal["vector", "image", "index"]
    image: ImageLayout | None = None

    @cached_property
    def width(self) -> int:
        """The number of values when the leaf is flattened, with each index as a one-hot."""
        return sum(choices_in(self.space)) if self.kind == "index" else math.prod(self.shape)

    @cached_property
    def one_hot_offsets(self) -> Array:
        """What to add to each index to get its position in the concatenated one-hots."""
        assert isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)
        starts: Array = np.cumsum([0, *choices_in(self.space)[:-1]])
        return np.asarray(starts - np.ravel(self.space.start))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.space.shape or ()

    @cached_property
    def dtype(self) -> type:
        if self.kind == "index":
            return np.int64
        return np.uint8 if self.image and self.space.dtype in (np.uint8, bool) else np.float32

    @property
    def name(self) -> str:
        return "observation" + subscripts(self.path)

    def pick(self, observation: Any) -> Any:
        return pick(observation, self.path)

    def to_array(self, rows: Any) -> Array:
        """Copy a batch of this leaf's values, since environments reuse their buffers."""
        array: Array = np.array(rows, self.dtype)
        if array.shape[1:] != self.shape:
            if array[0].size != np.prod(self.shape):
                raise ValueError(f"{self.name} has the shape {array.shape[1:]}, not {self.shape}")
            array = array.reshape(-1, *self.shape)
        return array


def leaves_of(root: Space[Any], path: Keys, revision: int) -> Iterator[Leaf]:
    for keys, space in walk(root, path):
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            yield Leaf(keys, space, "index")
        elif isinstance(space, spaces.Box | spaces.MultiBinary):
            image = _layout(space) if revision > 1 else _layout_in_revision_1(space)
            yield Leaf(keys, space, "image" if image else "vector", image)
        else:
            where = f" at observation{subscripts(keys)}" if keys else ""
            raise InputError(
                f"gym.env: cannot observe {space!s:.100}{where}; add a wrapper to gym.wrappers "
                "that gives a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of "
                "those"
            )


def _layout(space: spaces.Box | spaces.MultiBinary) -> ImageLayout | None:
    low, high = (space.low.min(), space.high.max()) if isinstance(space, spaces.Box) else (0, 1)
    shape = space.shape
    if len(shape) == 2:  # a table of features has two axes too, but seldom a pixel's bounds
        is_pixels = space.dtype == np.uint8 or (low == 0 and high in (1, 255))
        shape = (1, *shape) if is_pixels and min(shape) >= _MIN_GREY_IMAGE_SIDE else ()
    if len(shape) not in (3, 4):
        return None
    frames, first, middle, last = (1, *shape)[-4:]
    # Two equal axes are the sides of a square. Otherwise, the channels are the shorter end.
    is_square = middle in (first, last)
    channels_last = first == middle if is_square and middle >= _MIN_IMAGE_SIDE else last <= first
    scale = 1 / float(high) if low >= 0 and 1 < high <= _BRIGHTEST else 1.0
    layout = ImageLayout((frames, first, middle, last), channels_last, scale)
    return layout if min(layout.sides) >= _MIN_IMAGE_SIDE else None


def _layout_in_revision_1(space: spaces.Box | spaces.MultiBinary) -> ImageLayout | None:
    shape, is_bytes = space.shape, space.dtype == np.uint8
    if len(shape) == 2 and is_bytes and min(shape) >= _MIN_GREY_IMAGE_SIDE:
        shape = (1, *shape)
    if not isinstance(space, spaces.Box) or len(shape) != 3:
        return None
    first, middle, last = shape
    scale = 1 / max(int(space.high.max()), 1) if is_bytes else 1.0
    layout = ImageLayout((1, first, middle, last), last <= first, scale)
    return layout if min(middle, max(first, last)) >= _MIN_IMAGE_SIDE else None
