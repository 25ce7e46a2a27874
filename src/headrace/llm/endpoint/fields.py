"""Reading a request's JSON. Every error names the field, as in `messages[2].content`."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from headrace.llm.endpoint.types import RequestError
from headrace.llm.limits import DEEPEST, TOO_DEEP, excerpt, valid_text

MOST_ITEMS = 10_000
"""The length of a list of messages, blocks or tools."""
_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}
_CONTAINERS = (dict, list)
_LARGEST_INTEGER = 2**63 - 1

T = TypeVar("T")


def invalid(param: str, problem: str, code: str = "invalid_value") -> RequestError:
    param = valid_text(param[:200])  # it may hold the client's own keys
    return RequestError(f"{param or 'The request body'} {problem}.", param or None, code=code)


def unsupported(param: str, fix: str) -> RequestError:
    return invalid(param, f"is not supported: {fix}", "unsupported_parameter")


def parse_object(text: str | bytes, param: str = "") -> dict[str, Any]:
    """Parse a JSON object that is safe to tokenise, pickle and write as JSON again."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise invalid(param, f"is {TOO_DEEP}") from None
    except ValueError as error:
        raise invalid(param, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid(param, f"must be a JSON object, not {excerpt(value)}", "invalid_type")
    if flaw := _flaw(value, DEEPEST):
        path, problem = flaw
        raise invalid((param + path).removeprefix("."), problem)
    return value


def _flaw(value: Any, levels: int) -> tuple[str, str] | None:
    """The path to the first unsafe part of a value, and what is wrong with it."""
    if isinstance(value, str):
        if valid_text(value) != value:
            return "", "holds a lone surrogate, which is not text"
    elif isinstance(value, _CONTAINERS):
        if not levels:
            return "", f"is {TOO_DEEP}"
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if flaw := _flaw(key, 0) or _flaw(part, levels - 1):
                return (f".{key}" if isinstance(key, str) else f"[{key}]") + flaw[0], flaw[1]
    elif isinstance(value, float) and not math.isfinite(value):
        return "", f"is {value}, which is not a finite number"
    return None


class Fields:
    """A JSON object in a request. A field that is null counts as absent."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise invalid(path, f"must be an object, not {excerpt(values)}", "invalid_type")
        self.values: dict[str, Any] = values
        self.path = path
        self._read: set[str] = set()

    def param(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def raw(self, name: str) -> Any:
        self._read.add(name)
        return self.values.get(name)

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.raw(name)
        if value is not None and not isinstance(value, kind):
            raise self._wrong(name, _KINDS[kind], "invalid_type")
        return value

    def require(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise invalid(self.param(name), "is required", "missing_required_parameter")
        return value

    def choice(self, name: str, allowed: Collection[str], default: str | None = None) -> str:
        value = self.require(name, str) if default is None else self.get(name, str) or default
        if value not in allowed:
            raise self._wrong(name, f"one of {', '.join(map(repr, allowed))}")
        return value

    def number(self, name: str, low: float, high: float) -> float | None:
        value: float | None = self.raw(name)
        if value is not None and not (type(value) in (int, float) and low <= value <= high):
            raise self._wrong(name, f"a number from {low:g} to {high:g}")
        return value

    def integer(self, name: str, low: int = -_LARGEST_INTEGER - 1) -> int | None:
        if (value := self.raw(name)) is None:
            return None
        if type(value) not in (int, float) or value % 1 or abs(value) > _LARGEST_INTEGER:
            raise self._wrong(name, "a 64-bit integer", "invalid_type")
        if value < low:
            raise self._wrong(name, f"at least {low}")
        return int(value)

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, self.param(name))

    def children(self, name: str) -> list["Fields"]:
        param, values = self.param(name), self.get(name, list) or []
        if len(values) > MOST_ITEMS:
            raise invalid(param, f"has {len(values):,} items, and the limit is {MOST_ITEMS:,}")
        return [Fields(value, f"{param}[{index}]") for index, value in enumerate(values)]

    def refuse(self, name: str, fix: str, *, unless: Any = None) -> None:
        """Refuse a field, unless it is empty or has the one value that changes nothing."""
        if (value := self.raw(name)) and value != unless:
            raise unsupported(self.param(name), fix)

    def refuse_rest(self, ignored: Iterable[str], fixes: Mapping[str, str]) -> None:
        """Refuse each field that has not been read, unless it is ignored or asks for nothing."""
        known = self._read.union(ignored)
        for name in self.values:
            if name not in known:
                self.refuse(name, fixes.get(name, "leave it out"))

    def _wrong(self, name: str, wanted: str, code: str = "invalid_value") -> RequestError:
        problem = f"must be {wanted}, not {excerpt(self.values[name])}"
        return invalid(self.param(name), problem, code)
