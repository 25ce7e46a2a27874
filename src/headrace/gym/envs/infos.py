"""Finding the numbers in an episode's last `info`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from headrace.telemetry.jsonl import is_number

INFO = "info/"
MOST_NUMBERS = 100
_DEEPEST = 4
Numbers = dict[str, float]


def numbers_in(info: Any) -> Numbers:
    """Name each finite number or truth value `info/<key>`, with a slash between nested keys."""
    # One more than the limit, so that the driver can say that some are left out.
    return dict(itertools.islice(_numbers(info, INFO, _DEEPEST), MOST_NUMBERS + 1)) if info else {}


def _numbers(info: Any, prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in info.items() if isinstance(info, Mapping) and depth else ():
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if is_number(value):
            yield f"{prefix}{key}", float(value)
        else:
            yield from _numbers(value, f"{prefix}{key}/", depth - 1)


def row_of(batch: Any, index: int) -> Any:
    """Take one environment's part of a vector environment's info, or of a nested mask.

    In an info, `_key` says which environments gave `key`.
    """
    if isinstance(batch, Mapping):
        return {
            key: row_of(part, index)
            for key, part in batch.items()
            if not (str(key).startswith("_") and str(key)[1:] in batch)
            and (f"_{key}" not in batch or batch[f"_{key}"][index])
        }
    if isinstance(batch, tuple):
        return tuple(row_of(part, index) for part in batch)
    # A hand-written vector environment may give one value for all its environments.
    has_rows = isinstance(batch, list) or np.ndim(batch)
    return batch[index] if has_rows and index < len(batch) else batch
