"""Reading rows that were given in Python: a list, a data frame, or a data set in memory."""

from collections.abc import Iterable, Mapping
from typing import Any

from headrace.errors import InputError
from headrace.llm.data import arrow
from headrace.llm.data.rows import Numbered
from headrace.llm.limits import TOO_DEEP, is_too_deep

_ROWS_AT_ONCE = 4096


def read_table(table: Any, setting: str) -> Numbered:
    """Yield the rows with their indices, in the types that a Parquet file of them would give."""
    rows: Iterable[Any]
    if isinstance(table, list | tuple):
        rows = table
    elif isinstance(table, Mapping):
        splits = ", ".join(map(str, table))
        raise InputError(f"{setting}: give one split of the {type(table).__name__}: {splits}")
    elif hasattr(table, "with_format") and hasattr(table, "__len__"):
        rows = (row for _, row in arrow.read_loaded(table, setting, legacy=False))
    elif hasattr(table, "iloc") and hasattr(table, "columns"):
        if not table.columns.is_unique:
            raise InputError(f"{setting}: two columns have the same name; rename one")
        parts = (table.iloc[at : at + _ROWS_AT_ONCE] for at in range(0, len(table), _ROWS_AT_ONCE))
        filled = (part.astype(object).where(part.notna(), None) for part in parts)
        rows = (row for part in filled for row in part.to_dict("records"))
    elif to_rows := getattr(table, "to_dicts", None) or getattr(table, "to_pylist", None):
        rows = to_rows()
    else:
        raise InputError(
            f"{setting}: a {type(table).__name__} cannot be read; give a list of dicts, a data "
            "frame, or a datasets.Dataset that is not streamed"
        )
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"{setting}, row {index}: it is a {type(row).__name__}, not a dict")
        if is_too_deep(row):
            raise InputError(f"{setting}, row {index}: it is {TOO_DEEP}; flatten it")
        yield index, {str(name): _plain(value) for name, value in row.items()}


def _plain(value: Any) -> Any:
    """Replace NumPy's values with Python's."""
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_plain(part) for part in value]
    return value
