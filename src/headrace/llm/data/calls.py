"""The forms in which models write tool calls, and a parser for each.

A parser moves forward through the text and stops at the first mistake, so its time is linear.
"""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from headrace.llm.data.arguments import json_at, typed

Call = dict[str, Any]
"""A tool call, as `messages.normalised` returns it."""
Schemas = dict[str, Any]
"""The JSON schema of each tool's parameters, by the tool's name."""

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;,]*")
_NAMED = re.compile(r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"')
_PYTHON_TAG = "<|python_tag|>"
_MISTRAL_HEADER = re.compile(r"([^\s\[{]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_THOUGHT = re.compile(r"(?s)^.*</think>|<think>.*")
_OBJECT = re.compile(r'\{\s*"')
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MOST_FAILURES = 100  # each may read the rest of the text


def new_call(name: Any, arguments: Any) -> Call:
    """Make a call from what a model wrote. The arguments may be an object, or its JSON text."""
    if not (isinstance(name, str) and name):
        raise ValueError("it names no tool")
    if isinstance(arguments, str):
        arguments = json_at(arguments.strip() or "{}", whole=True)[0]
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    if _SURROGATE.search(json.dumps([name, arguments], ensure_ascii=False)):
        raise ValueError("it has half of a surrogate pair")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def call_id(seed: object) -> str:
    """An id of nine letters and digits, which is the only kind that Mistral's templates accept."""
    return hashlib.sha256(ascii(seed).encode()).hexdigest()[:9]


def with_ids(calls: list[Call], seed: object) -> list[Call]:
    """Copy the calls, each with an id. The same seed gives the same ids."""
    return [call | {"id": call_id((seed, number))} for number, call in enumerate(calls)]


def without_thoughts(text: str) -> str:
    return _THOUGHT.sub("", text)


def find_calls(text: str) -> list[Call]:
    """Find each JSON object with a name and arguments, wherever it is. Arguments are unchecked."""
    text, calls, at, failures = without_thoughts(text), [], 0, 0
    while failures < _MOST_FAILURES and (opening := _OBJECT.search(text, at)):
        try:
            value, at = json_at(text, opening.start())
        except ValueError:
            at, failures = opening.end(), failures + 1
            continue
        key = next((key for key in ("arguments", "parameters") if key in value), None)
        if key and isinstance(value.get("name"), str):
            function = {"name": value["name"], "arguments": value[key]}
            calls.append({"type": "function", "function": function})
    return calls


@dataclass(frozen=True)
class CallForm(ABC):
    """A way to write calls, between two delimiters."""

    opener: str
    closer: str

    def split(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The text outside the calls, and the calls. Raises `ValueError` for a malformed one."""
        outside, calls, at = [], [], 0
        while (start := text.find(self.opener, at)) >= 0:
            outside.append(text[at:start])
            found, at = self._read(text, _after_space(text, start + len(self.opener)), schemas)
            calls += found
            at = _after_space(text, at)
            if text.startswith(self.closer, at):
                at += len(self.closer)
            elif at < len(text):  # the closer may be the stop token, which the text leaves out
                raise ValueError(f"it does not end with {self.closer}")
        return "".join(outside) + text[at:], calls

    @abstractmethod
    def _read(self, text: str, at: int, schemas: Schemas) -> tuple[list[Call], int]:
        """Read what follows an opener. Returns the calls, and where they end."""


@dataclass(frozen=True)
class JsonForm(CallForm):
    """JSON objects, or a list of them, as Hermes, Qwen3 and Mistral Nemo write."""

    name_key: str = "name"
    arguments_key: str = "arguments"

    def _read(self, text: str, at: int, schemas: Schemas) -> tuple[list[Call], int]:
        calls: list[Call] = []
        while True:
            value, at = json_at(text, at)
            calls += map(self._call, value if value and isinstance(value, list) else [value])
            if not text.startswith("{", following := _after(_SEPARATOR, text, at)):
                return calls, at
            at = following

    def _call(self, value: Any) -> Call:
        if not isinstance(value := unwrapped(value), dict):
            raise ValueError("it is not a JSON object")
        keys = [key for key in (self.arguments_key, "arguments", "parameters") if key in value]
        if not keys and value.keys() - {self.name_key, "id", "type"}:
            raise ValueError(f'it has no "{self.arguments_key}"')
        arguments = value[keys[0]] if keys else None
        return new_call(value.get(self.name_key), {} if arguments is None else arguments)


@dataclass(frozen=True)
class BareJsonForm(JsonForm):
    """JSON with no opener, as Llama 3 writes. Only the start of a reply can be such a call."""

    def split(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        body = text.lstrip().removeprefix(_PYTHON_TAG).lstrip()
        try:
            value = json_at(body)[0]
            first = unwrapped(value[0] if value and isinstance(value, list) else value)
            is_call = isinstance(first, dict) and self._is_call(first, schemas)
        except ValueError:
            is_call = bool((named := _NAMED.match(body)) and named[1] in schemas)
        if not (is_call or text.lstrip().startswith(_PYTHON_TAG)):
            return text, []
        calls, end = self._read(body, 0, schemas)
        return body[end:].lstrip().removeprefix(self.closer), calls

    def _is_call(self, value: dict[str, Any], schemas: Schemas) -> bool:
        if str(value.get(self.name_key)) in schemas:
            return bool(value.keys() & {self.arguments_key, "arguments", "parameters"})
        return value.keys() - {"type"} == {self.name_key, self.arguments_key}


@dataclass(frozen=True)
class MistralForm(CallForm):
    """`[TOOL_CALLS]name[ARGS]{...}`, as Ministral and Devstral write."""

    def _read(self, text: str, at: int, schemas: Schemas) -> tuple[list[Call], int]:
        if not (header := _MISTRAL_HEADER.match(text, at)):
            raise ValueError("it does not begin with a tool's name and [ARGS]")
        arguments, at = json_at(text, header.end())
        return [new_call(header[1], arguments)], at


@dataclass(frozen=True)
class Tags:
    """Patterns for the parts of a call whose arguments are in tags."""

    name: re.Pattern[str]
    key: re.Pattern[str]
    value_end: re.Pattern[str]
    """It looks at what follows, so that a value may itself hold the closing tag."""
    end: re.Pattern[str]
    padding: str
    """What the template puts on each side of a value."""


QWEN_TAGS = Tags(
    name=re.compile(r"\s*<function=([^<>\n]+)>"),
    key=re.compile(r"\s*<parameter=([^<>\n]+)>"),
    value_end=re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>))"),
    end=re.compile(r"\s*</function>"),
    padding="\n",
)
GLM_TAGS = Tags(
    name=re.compile(r'\s*([^\s<>{"]+)'),
    key=re.compile(r"\s*<arg_key>([^<>]+)</arg_key>\s*<arg_value>"),
    value_end=re.compile(r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))"),
    end=re.compile(""),
    padding="",
)


@dataclass(frozen=True)
class TagForm(CallForm):
    """A tag for each argument, as Qwen3.5 and GLM write. The tool's schema gives their types."""

    tags: Tags

    def _read(self, text: str, at: int, schemas: Schemas) -> tuple[list[Call], int]:
        tags, arguments = self.tags, {}
        if not (named := tags.name.match(text, at)):
            raise ValueError("it does not begin with a tool's name")
        name, at = named[1].strip(), named.end()
        while keyed := tags.key.match(text, at):
            key = keyed[1].strip()
            if not (closed := tags.value_end.search(text, keyed.end())):
                raise ValueError(f"its tags are not closed after {key!r:.60}")
            value, at = text[keyed.end() : closed.start()], closed.end()
            value = value.removeprefix(tags.padding).removesuffix(tags.padding)
            arguments[key] = typed(value, key, schemas.get(name))
        if not (ended := tags.end.match(text, at)):
            raise ValueError("its arguments are not in tags")
        return [new_call(name, arguments)], ended.end()


def unwrapped(value: Any) -> Any:
    """The function of a call that is written as in OpenAI's API, or else the value itself."""
    is_wrapped = isinstance(value, dict) and isinstance(value.get("function"), dict)
    return value["function"] if is_wrapped else value


def function_json(tool_or_call: dict[str, Any]) -> str:
    return json.dumps(tool_or_call["function"], ensure_ascii=False)


def _after_space(text: str, at: int) -> int:
    return _after(_SPACE, text, at)


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    return found.end() if (found := pattern.match(text, at)) else at
