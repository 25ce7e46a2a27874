"""Conversations: bringing TRL's and the OpenAI API's forms to one.

Everything here raises `ValueError` for what a text model cannot be given.
"""

import json
import re
from typing import Any

from headrace.llm.limits import TOO_DEEP, is_too_deep, parse_json
from headrace.llm.types import Message, Row

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = re.compile("image|audio|video|file|document")
_IMAGE_FILE = re.compile(r"(?i)data:image/.*|.*\.(?:png|jpe?g|gif|webp|bmp|tiff?)", re.DOTALL)
EXTRA_FIELDS = frozenset(["tools", "functions", "chat_template_kwargs", "image", "images"])
"""A row's fields that may be part of its conversation."""
INSTRUCTING = ("system", "developer")


def normalised(messages: list[Message]) -> list[Message]:
    """Copy messages so that content is a string, and calls are in `tool_calls`, parsed."""
    plain, names = [], dict[str | None, str]()
    for number, given in enumerate(messages, 1):
        message = dict(given)
        try:
            message["content"] = text_of(given)
            if given.get("audio"):
                raise ValueError("holds audio, and only text is trained on")
            old_call = message.pop("function_call", None)
            if calls := message.pop("tool_calls", None) or ([old_call] if old_call else None):
                message["tool_calls"] = [_call(call) for call in _parsed(calls, list, "tool_calls")]
        except ValueError as problem:
            raise ValueError(f"message {number} {problem}") from None
        for call in message.get("tool_calls", ()):
            names[call.get("id")] = call["function"]["name"]
        if message["role"] == "function":
            message["role"] = "tool"
        # The API names a result's tool only by the id of its call, and some templates need a name.
        if message["role"] == "tool" and (name := names.get(message.get("tool_call_id"))):
            message.setdefault("name", name)
        plain.append(message)
    return plain


def text_of(message: Message) -> str:
    content = message.get("content")
    if content is None:
        return str(message.get("refusal") or "")
    if isinstance(content, str):
        return content
    is_parts = isinstance(content, list) and all(map(_is_part, content))
    if message["role"] in ("tool", "function") and not is_parts:  # a tool returned data
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, list):
        raise ValueError(f"has {content!r:.40} for its content, which is not text")
    return "".join(map(_part_text, content))


def shown(message: Message) -> str:
    """A message's text for a log. Unlike `text_of`, it never raises."""
    try:
        return text_of(message)
    except ValueError:
        return str(message.get("content"))


def tools_of(row: Row) -> list[dict[str, Any]]:
    """The schemas of the functions that a row offers. Other values are left for the reward."""
    given = row.get("tools") or row.get("functions")
    if isinstance(given, str) and re.match(r"\s*\[\s*\{", given):
        given = _parsed(given, list, "tools")
    if not isinstance(given, list) or not all(isinstance(tool, dict) for tool in given):
        return []
    functions = [tool.get("function") or tool for tool in given]
    if not any(isinstance(function, dict) and "name" in function for function in functions):
        return []
    return [_tool(function) for function in functions]


def template_arguments_of(row: Row) -> dict[str, Any]:
    given = _parsed(row.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    return {name: value for name, value in given.items() if value is not None}


def refuse_images(row: Row) -> None:
    """Refuse a row with images. TRL shows them to the model, so the prompt depends on them."""
    for name in ("image", "images"):
        for image in row[name] if isinstance(row.get(name), list) else [row.get(name)]:
            is_stored = isinstance(image, dict) and (image.get("bytes") or image.get("path"))
            is_named = isinstance(image, str) and _IMAGE_FILE.fullmatch(image)
            if is_stored or is_named or isinstance(image, bytes):
                raise ValueError(
                    f"the field {name!r} holds an image, and only text is trained on; "
                    "if it is for the reward alone, rename it"
                )


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return isinstance(kind, str) and (kind in _TEXT_KEYS or bool(_MEDIA.search(kind)))


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_KEYS:
        raise ValueError(f"has a part of the type {kind!r}, and only text is trained on")
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise ValueError(f'has a part with no text under "{_TEXT_KEYS[kind]}": {part!r:.60}')
    return text


def _call(given: Any) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"has a tool call that names no function: {given!r:.60}")
    arguments = _parsed(function.get("arguments") or {}, dict, "a tool call's arguments")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": given["id"]} if given.get("id") else {})


def _parsed(value: Any, kind: type, what: str) -> Any:
    """Parse a value that may be JSON text, as it is in the API and in a table's cell."""
    if is_too_deep(value):
        raise ValueError(f"has a value for {what} that is {TOO_DEEP}")
    try:
        parsed = parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(
            f"has {value!r:.60} for {what}, which is not valid JSON: {error}"
        ) from None
    if not isinstance(parsed, kind):
        wanted = "an object" if kind is dict else "a list"
        raise ValueError(f"has {value!r:.60} for {what}, which should be {wanted}")
    return parsed


def _tool(function: Any) -> dict[str, Any]:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"has the tool {function!r:.60}, which is not a function with a name")
    return {"type": "function", "function": _without_nulls(function | {"type": None})}


def _without_nulls(value: Any) -> Any:
    """Drop the nulls that Arrow fills in for fields that only other schemas have."""
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(part) for name, part in value.items() if part is not None}
