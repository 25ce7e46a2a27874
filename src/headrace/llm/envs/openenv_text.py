"""Turning the model's text into an OpenEnv action, and observations and errors into text."""

import json
import re
from typing import Any

from headrace.log import ignoring

_NOT_SHOWN = ("metadata", "reward", "done")
_TOOL_FIELDS = ("name", "description", "inputSchema")
_TOOL_CALL = {"type", "tool_name", "arguments"}
_FENCED = re.compile(r"^```[^\n`]*\n(.*?)\n?```", re.DOTALL | re.MULTILINE)
_OBJECT_START = re.compile(r'\{\s*["}]')


class ActionFormat:
    """How the model writes the actions of one JSON Schema: as plain text if it can, or as JSON."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        self._schema = schema | {"properties": self._fields}
        needed = schema.get("required") or list(self._fields)
        # A server that declares only the base class of actions takes tool calls too.
        self.calls_tools = self._fields.keys() <= {"type"} or self._fields.keys() == _TOOL_CALL
        self._only: str = needed[0] if len(needed) == 1 and not self.calls_tools else ""
        """The field that is enough for an action, if there is one."""
        field = self._fields.get(self._only, {})
        kinds = [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]
        self._is_text = all(kind.get("type") == "string" and "enum" not in kind for kind in kinds)

    def instruction(self, tools: list[dict[str, Any]]) -> str:
        if self.calls_tools:
            form = '{"tool_name": NAME, "arguments": {...}}'
            briefs = [{key: tool.get(key) for key in _TOOL_FIELDS} for tool in tools]
            listed = "\n".join(map(_json, _without_titles(briefs)))
            return f"Reply with a JSON object, {form}, to call one of these tools:\n{listed}"
        if self._is_text:
            about = self._fields[self._only].get("description")
            return f"Reply with only your {self._only}" + (f": {about}" if about else ".")
        parts = {
            k: self._schema[k] for k in ("properties", "required", "$defs") if k in self._schema
        }
        return f"Reply with a JSON object that fits this schema:\n{_json(_without_titles(parts))}"

    def parse(self, reply: str) -> dict[str, Any] | None:
        """Return the action that a reply asks for, or None if it has none. The server checks it."""
        text = reply.rpartition("</think>")[2].strip()
        if self._is_text:
            is_action = isinstance(whole := _value(text), dict) and self._only in whole
            blocks = _FENCED.findall(text) if "code" in self._only else []
            return whole if is_action else {self._only: blocks[-1] if blocks else text}
        if (found := _last_object(text)) is None:
            return {self._only: _value(text)} if self._only else None
        if self.calls_tools:  # models are trained to write "name"
            name = found.get("tool_name", found.get("name"))
            return {"type": "call_tool", "tool_name": name, "arguments": found.get("arguments", {})}
        return found


def observation_text(observation: dict[str, Any]) -> str:
    """One field of text as it is, and otherwise a line for each field that has a value.

    Metadata may give away the answer, so it is shown only if an observation has no other field.
    """
    fields = {k: v for k, v in observation.items() if k not in _NOT_SHOWN}
    if "tool_name" in fields and isinstance(result := fields.get("result"), dict):
        fields["result"] = _result_text(result)
    fields = fields or observation.get("metadata") or {}
    shown = {
        name: value if isinstance(value, str) else _json(value)
        for name, value in fields.items()
        if value not in (None, "", [], {})
    }
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only
    return "\n".join(f"{name}: {value}" for name, value in shown.items())


def _result_text(result: dict[str, Any]) -> str:
    """An MCP result has its text in content blocks, and repeats it in other forms."""
    blocks = content if isinstance(content := result.get("content"), list) else []
    texts = [str(block["text"]) for block in blocks if isinstance(block, dict) and "text" in block]
    return "\n".join(texts) or _json(result)


def error_text(error: dict[str, Any]) -> str:
    """The server's message, or else what it found wrong with each field."""
    problems = [
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        for problem in error.get("errors", [])
    ]
    return "; ".join(problems) or str(error.get("message") or error)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _value(text: str) -> Any:
    with ignoring(ValueError, RecursionError, because="what is not JSON is text"):
        return json.loads(text)
    return text


def _last_object(text: str) -> dict[str, Any] | None:
    """Find the last JSON object that is not inside another, among any prose or code fences."""
    found, end = None, 0
    for start in _OBJECT_START.finditer(text):
        if start.start() >= end:
            with ignoring(ValueError, RecursionError, because="prose may have braces too"):
                found, end = json.JSONDecoder().raw_decode(text, start.start())
    return found


def _without_titles(schema: Any) -> Any:
    """Pydantic gives each field a title that only repeats its name."""
    if isinstance(schema, list):
        return [_without_titles(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {k: v for k, v in schema.items() if not (k == "title" and isinstance(v, str))}
    return {key: _without_titles(part) for key, part in kept.items()}
