"""Reading the values of a tool call's arguments, from JSON or from the text in a tag."""

import ast
import json
import math
from typing import Any

from headrace.llm.limits import TOO_DEEP, is_too_deep

_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_LONGEST_LITERAL = 100_000  # Python's parser needs hundreds of bytes for each character


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def json_at(text: str, at: int = 0, *, whole: bool = False) -> tuple[Any, int]:
    """The JSON value that starts at `at`, and where it ends. With `whole`, nothing may follow."""
    try:
        value, end = _DECODER.raw_decode(text, at)
    except RecursionError:
        raise ValueError(f"it is {TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
    if is_too_deep(value):
        raise ValueError(f"it is {TOO_DEEP}")
    if whole and end < len(text):
        raise ValueError("more text follows its JSON")
    return value, end


def typed(text: str, key: str, parameters: Any) -> Any:
    """The value that a tag's text stands for, by the type that `parameters` gives to `key`.

    Text that is not of that type stays text, for the tool to refuse.
    """
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    allowed = _types(properties.get(key), parameters) if isinstance(properties, dict) else set()
    if allowed == {"string"}:
        return text
    try:
        value = _literal(text.strip())
    except ValueError:
        return text
    fits = not allowed or allowed & _TYPE_NAMES[type(value)] or "string" not in allowed
    return value if fits and not isinstance(value, str) else text


def _literal(text: str) -> Any:
    """Read JSON, or what Jinja prints for a Python value, such as `True` or `{'a': None}`."""
    try:
        return json_at(text, whole=True)[0]
    except ValueError:
        is_python = text in ("True", "False", "None") or text.startswith(("[", "{"))
        if not is_python or len(text) > _LONGEST_LITERAL:
            raise
    try:
        return json_at(json.dumps(ast.literal_eval(text)))[0]
    except (SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        raise ValueError("it is not a literal") from None


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """The names of the types that a schema allows, through its unions and references."""
    names, pending, seen = set[str](), [schema], set[int]()
    while pending:
        if not isinstance(part := pending.pop(), dict) or id(part) in seen:
            continue
        seen.add(id(part))
        names.update(map(str, _listed(part.get("type", []))))
        for value in [part["const"]] if "const" in part else _listed(part.get("enum", [])):
            names |= _TYPE_NAMES.get(type(value), set())
        if part.get("nullable"):
            names.add("null")
        for union in ("anyOf", "oneOf", "allOf"):
            pending += _listed(part.get(union, []))
        if isinstance(reference := part.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
    return names


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
