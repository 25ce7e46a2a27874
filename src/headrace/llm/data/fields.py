"""Finding a field of a row by a key, in which a dot reaches into the field before it.

Reward processes import this module, so it imports no library.
"""

from collections.abc import Iterator
from typing import Any

from headrace.llm.limits import parse_json
from headrace.llm.types import Message, Row
from headrace.log import ignoring

MESSAGES = "messages"
VERL_ANSWER = "reward_model.ground_truth"
ABSENT: Any = object()


class WholeConversation(list[Message]):
    """In place of a row's completion: all its messages, in which every reply is to be trained."""


def field_of(row: Any, key: str, default: Any = None) -> Any:
    """A field whose own name has the dots comes first. A table's cell may hold JSON."""
    if isinstance(row, str):
        with ignoring(ValueError, because="text that is not JSON has no fields"):
            row = parse_json(row)
    if isinstance(row, list):
        row = {str(index): item for index, item in enumerate(row)}
    if not isinstance(row, dict):
        return default
    if key in row:
        return row[key]
    outer, dot, inner = key.partition(".")
    return field_of(row[outer], inner, default) if dot and outer in row else default


def answer_of(row: Row, key: str, default: Any = None) -> Any:
    """With the default key, a row that has no such field may keep its answer where verl does."""
    if key == "answer" and key not in row:
        key = VERL_ANSWER
    return field_of(row, key, default)


def keys_of(row: Row) -> Iterator[str]:
    """Yield the keys of a row's fields, and of those one level inside them."""
    for name, value in row.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in value)
