"""Converts a network's sampled actions to an environment's, and its action masks to arrays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from headrace.errors import InputError
from headrace.gym.envs.spaces import Array, Keys, choices_in, nest, walk

_KINDS = spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box
_NO_BOUND = 1e30  # people write float32's largest number where they mean infinity


@dataclass(frozen=True)
class ActionLeaf:
    """A part of an action space that is not itself a Dict or a Tuple."""

    path: Keys
    space: Space[Any]
    columns: slice
    """Its columns in a batch of sampled actions."""
    offset: Array
    scale: Array
    """The environment gets `offset + scale * sample`, clipped to the bounds if it is a Box."""

    @property
    def is_rescaled(self) -> bool:
        is_box = isinstance(self.space, spaces.Box)
        return is_box and bool(self.offset.any() or (self.scale != 1).any())

    def sampled_space(self) -> Space[Any]:
        """Return the space in the network's units."""
        if not (isinstance(box := self.space, spaces.Box) and self.is_rescaled):
            return self.space
        scale = np.where(self.scale > 0, self.scale, 1)
        low, high = (np.asarray((x - self.offset) / scale, np.float32) for x in (box.low, box.high))
        return spaces.Box(low, high, box.shape)

    def to_env(self, actions: Array) -> Array:
        space = self.space
        values = actions[:, self.columns].reshape(len(actions), *(space.shape or ()))
        if isinstance(space, spaces.Box):
            values = self.offset + self.scale * values
            values = values if space.dtype.kind == "f" else values.round()  # type: ignore[union-attr]
            values = np.minimum(np.maximum(values, space.low), space.high)
        else:
            values = values.astype(np.int64, copy=False) + self.offset
        return values.astype(space.dtype, copy=False)


class ActionCodec:
    """Describes an action as discrete parts, each a choice among some options, and real numbers.

    A sampled action has a column for each discrete part, and then one for each number. The network
    likewise gives all the logits, and then all the means. A mask has an entry for each logit.
    """

    def __init__(self, space: Space[Any], *, rescale: bool) -> None:
        self.space = space
        found = list(walk(space))
        for _, part in found or [((), space)]:
            if not isinstance(part, _KINDS):
                raise InputError(
                    f"gym.env: cannot act in {part!s:.100}; add a wrapper to gym.wrappers that "
                    "takes a Discrete, MultiDiscrete, MultiBinary or Box action, or a Dict or "
                    "Tuple of those"
                )
        self.choices = [count for _, part in found for count in choices_in(part)]
        """The number of options in each discrete part."""
        self.options = sum(self.choices)
        self.leaves: list[ActionLeaf] = []
        next_column = {False: 0, True: len(self.choices)}
        for path, part in found:
            is_box = isinstance(part, spaces.Box)
            start = next_column[is_box]
            next_column[is_box] = stop = start + math.prod(part.shape or ())
            affine = _affine(part, rescale=rescale)
            self.leaves.append(ActionLeaf(path, part, slice(start, stop), *affine))
        self.continuous = next_column[True] - len(self.choices)
        """The number of real numbers in an action."""
        self.outputs = self.options + self.continuous
        """The number of logits and means that the network must output."""
        self.is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self._is_plain_index = space == spaces.Discrete(max(self.options, 1))
        self._starts = np.cumsum([0, *self.choices[:-1]])

    @property
    def is_rescaled(self) -> bool:
        return any(leaf.is_rescaled for leaf in self.leaves)

    def sampled_space(self) -> Space[Any]:
        """Return the action space with each Box in the network's units, as `gym.model` gets it."""
        leaves = (leaf.sampled_space() for leaf in self.leaves)

        def rebuilt(space: Space[Any]) -> Space[Any]:
            if isinstance(space, spaces.Dict):
                return spaces.Dict([(key, rebuilt(part)) for key, part in space.items()])
            if isinstance(space, spaces.Tuple):
                return spaces.Tuple([rebuilt(part) for part in space])
            return next(leaves)

        return rebuilt(self.space)

    def to_env(self, actions: Array) -> Any:
        """Convert sampled actions to a batch, as a vector environment takes it."""
        if self._is_plain_index:
            return actions.astype(np.int64).ravel()
        if not self.is_nested:
            return self.leaves[0].to_env(actions)
        return nest(self.space, (leaf.to_env(actions) for leaf in self.leaves))

    def to_envs(self, actions: Array) -> Sequence[Any]:
        """Convert sampled actions to one for each single environment."""
        if self._is_plain_index:
            return self.to_env(actions).tolist()  # type: ignore[no-any-return]
        columns: list[Any] = [leaf.to_env(actions) for leaf in self.leaves]
        for index, leaf in enumerate(self.leaves):
            if isinstance(leaf.space, spaces.Discrete):  # many environments need a plain int
                columns[index] = columns[index].tolist()
        if not self.is_nested:
            return columns[0]  # type: ignore[no-any-return]
        return [nest(self.space, iter(row)) for row in zip(*columns, strict=True)]

    def stack_masks(self, masks: Sequence[Any] | Array) -> Array:
        """Convert masks to a boolean array of the shape (masks, options)."""
        if _has_parts(masks[0]):
            masks = [_joined(mask, self.space) for mask in masks]
        array = np.array(masks)
        if array.ndim == 3 and array.shape[2] == self.options:  # stacked with the frames
            array = array[:, -1]
        stacked = array.reshape(len(masks), -1) != 0
        if stacked.shape[1] != self.options:
            raise ValueError(
                f"the action mask has {stacked.shape[1]} entries, and {self.space} needs "
                f"{self.options}: one for each option of each discrete part"
            )
        return stacked  # type: ignore[no-any-return]

    def has_legal_action(self, masks: Array) -> Array:
        """Return, for each mask, whether every discrete part has a legal option."""
        return np.asarray(np.logical_or.reduceat(masks, self._starts, 1).all(1))

    def padded_columns(self) -> Array | None:
        """Return each part's logits as a row of indices, or None if the parts are equally long.

        A shorter row is padded with `options`, the index of an extra logit that is never legal.
        """
        if len(set(self.choices)) < 2:
            return None
        option = np.arange(max(self.choices))
        is_real = option < np.array(self.choices)[:, None]
        return np.where(is_real, self._starts[:, None] + option, self.options)


def _affine(space: Space[Any], *, rescale: bool) -> tuple[Array, Array]:
    """Return the offset and scale that map -1 and 1 to a Box's bounds, where it has both."""
    if not (isinstance(space, spaces.Box) and rescale):
        return np.asarray(getattr(space, "start", 0), np.int64), np.ones((), np.float32)
    assert space.dtype is not None
    is_wide_integer = space.dtype.kind in "iu" and space.dtype.itemsize >= 4
    largest = np.iinfo(space.dtype.name).max - 2 if is_wide_integer else _NO_BOUND
    low, high = (np.array(bound, np.float64) for bound in (space.low, space.high))
    low, high = np.where(low <= -largest, -np.inf, low), np.where(high >= largest, np.inf, high)
    is_bounded = np.isfinite(low) & np.isfinite(high)
    # With one bound, the samples start one standard deviation inside it, or else at zero.
    inside = np.minimum(np.maximum(0, low + 1), high - 1)
    low, high = np.where(is_bounded, low, inside - 1), np.where(is_bounded, high, inside + 1)
    dtype = np.float32 if space.dtype == np.float32 else np.float64
    return np.asarray((high + low) / 2, dtype), np.asarray((high - low) / 2, dtype)


def _has_parts(mask: Any) -> bool:
    if isinstance(mask, tuple | list):
        nested = type(None), Mapping, tuple, list
        return any(isinstance(part, nested) or np.ndim(part) for part in mask[:2])
    return isinstance(mask, Mapping)


def _joined(mask: Any, space: Space[Any]) -> Array:
    """Flatten a mask that is nested like its action. A part that has none is not restricted."""
    if mask is None or isinstance(space, spaces.Box):
        return np.ones(sum(n for _, part in walk(space) for n in choices_in(part)), bool)
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if unknown := set(mask) - set(space):
            raise ValueError(f"the action mask has the key {unknown.pop()!r}, and {space} does not")
        return np.concatenate([_joined(mask.get(key), part) for key, part in space.items()])
    if not _has_parts(mask):
        flat = np.ravel(mask)
    elif isinstance(mask, Mapping):
        raise ValueError(f"the action mask is a dict, and the action is a {space}")
    elif isinstance(space, spaces.Tuple) and len(mask) == len(space):
        flat = np.concatenate(list(map(_joined, mask, space)))
    else:
        flat = np.concatenate([np.ravel(part) for part in mask])
    if len(flat) != (needed := len(_joined(None, space))):
        raise ValueError(f"the action mask has {len(flat)} entries, and {space} needs {needed}")
    return flat
