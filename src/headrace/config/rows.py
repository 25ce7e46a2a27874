"""The values that say where rows come from: names and paths, or the rows themselves."""

import os
from collections.abc import Mapping
from typing import Any

from headrace.config.objects import recorded

_TABLE_LIBRARIES = ("datasets", "pandas", "polars", "pyarrow")


class Rows:
    """Rows that were given in Python. They are wrapped so that nothing copies or saves them."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __repr__(self) -> str:
        return f"the {type(self.table).__name__}"


RowSource = str | list[str] | Rows
"""One source of rows. The files of a list are read as one."""


def as_source(value: Any, what: str = "it") -> RowSource:
    value = wrapped(value)
    if isinstance(value, Rows):
        return value
    names = list(value) if isinstance(value, list | tuple) else [value]
    names = [os.fspath(name) if isinstance(name, os.PathLike) else name for name in names]
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise ValueError(f'{what} should name a file or a data set, such as "rows.jsonl"')
    return names if isinstance(value, list | tuple) else names[0]


def wrapped(value: Any) -> Any:
    """Return `Rows` for a list of rows or a library's table, and any other value as it is."""
    is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return Rows(value) if is_list or not libraries.isdisjoint(_TABLE_LIBRARIES) else value


def recorded_source(value: Any) -> Any:
    """Rows are saved only as the name of their type."""
    return recorded(type(value.table)) if isinstance(value, Rows) else value
