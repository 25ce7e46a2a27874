"""Walking nested Gymnasium spaces, and the values in them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

Array = np.ndarray[Any, Any]
Keys = tuple[str | int, ...]


def walk(space: Space[Any], path: Keys = ()) -> Iterator[tuple[Keys, Space[Any]]]:
    """Yield each part of a space that is not a Dict or a Tuple, with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from walk(part, (*path, key))
    else:
        yield path, space


def nest(space: Space[Any], leaves: Iterator[Any]) -> Any:
    """Arrange values, in the order of `walk`, in the dicts and tuples of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, leaves) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, leaves) for part in space)
    return next(leaves)


def pick(value: Any, path: Keys) -> Any:
    for key in path:
        value = value[key]
    return value


def subscripts(path: Keys) -> str:
    return "".join(f"[{key!r}]" for key in path)


def choices_in(space: Space[Any]) -> list[int]:
    """Return the number of options in each discrete value of a leaf. A Box has none."""
    match space:
        case spaces.Discrete():
            return [int(space.n)]
        case spaces.MultiDiscrete():
            return [int(count) for count in space.nvec.flat]
        case spaces.MultiBinary():
            return [2] * math.prod(space.shape)
    return []
