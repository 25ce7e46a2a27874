"""Checking one row's prompt, answer and demonstration. Each problem is a `ValueError`."""

import json
import re
from collections.abc import Callable
from typing import Any

from headrace.errors import suggest
from headrace.llm.data.fields import (
    ABSENT,
    MESSAGES,
    WholeConversation,
    answer_of,
    field_of,
    keys_of,
)
from headrace.llm.data.rows import Keys
from headrace.llm.limits import TOO_DEEP, is_too_deep, parse_json
from headrace.llm.types import Message, Row
from headrace.log import ignoring

_SCALARS = {str, int, float, bool, type(None)}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
_MESSAGES_AS_JSON = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")

Validator = Callable[[Any], str | None]
"""Returns what is wrong with a row's answer, or None if a reward can use it."""


def check_row(row: Row, keys: Keys, check: Validator | None) -> int:
    """Check a row, tidy its messages in place, and return the prompt's size in bytes.

    Afterwards, the prompt and any completion are fields under their keys, even dotted ones.
    """
    is_flat = _SCALARS.issuperset(map(type, row.values()))  # most rows are, and this is quicker
    if not is_flat and is_too_deep(row):
        raise ValueError(f"the row is {TOO_DEEP}; flatten it, or keep that field as text")
    if keys.completion:
        _check_demonstration(row, keys, keys.completion)
    if keys.needs_prompt and keys.prompt not in row:
        row[keys.prompt] = _required(row, keys.prompt, "llm.prompt_key", field_of)
    if check and (problem := check(_required(row, keys.answer, "llm.answer_key", answer_of))):
        raise ValueError(problem)
    if not keys.needs_prompt:
        return 0
    row[keys.prompt] = prompt = _text_or_messages(row[keys.prompt], keys.prompt)
    return _size(prompt, keys.prompt)


def optional_prompt(row: Row, keys: Keys) -> str | list[Message] | None:
    """Return the prompt of a row that needs none, if it has one that is text or messages."""
    with ignoring(ValueError, because="an agent may read that field in its own way"):
        prompt = _text_or_messages(field_of(row, keys.prompt), keys.prompt)
        _size(prompt, keys.prompt)
        return prompt
    return None


def _check_demonstration(row: Row, keys: Keys, key: str) -> None:
    """Leave the row's completion, its whole conversation or None under `key`.

    A row with a whole conversation is given a prompt too, for an evaluation to complete.
    """
    prompt, completion = _parsed(field_of(row, keys.prompt), keys.prompt), field_of(row, key)
    if prompt is not None:
        row[keys.prompt] = prompt
    if completion is not None and (completion != "" or not row.get(MESSAGES)):
        row[key] = _completion(completion, key)
        return
    row[key], field = None, MESSAGES if row.get(MESSAGES) else keys.prompt
    if messages := _conversation(_parsed(row.get(field), field), field):
        if field == keys.prompt or not prompt:
            row[keys.prompt] = _last_prompt(messages)
        if field == MESSAGES or messages[-1]["role"] == "assistant":
            row[key] = WholeConversation(messages) if any(map(is_trained, messages)) else None
    if row[key] is None and keys.needs_completion:
        if field == MESSAGES:
            raise ValueError(f"{field!r} has no reply of the assistant's to train on")
        raise ValueError(
            f"the row has neither {MESSAGES!r} nor {key!r}; fix the row or set "
            f"llm.completion_key: {_nearest(row, key)}"
        )
    if row[key] is None and messages:
        row[keys.prompt] = messages


def _completion(value: Any, key: str) -> str | list[Message]:
    parsed = str(value) if type(value) in (int, float) else _parsed(value, key)
    # A reply may itself be JSON with a key named "role".
    is_reply = isinstance(parsed, list) and not any(map(_says_something, parsed))
    value = value if is_reply else parsed
    completion = _text_or_messages([value] if isinstance(value, dict) else value, key)
    _size(completion, key)
    if isinstance(completion, list) and not any(
        map(is_trained, _with_known_roles(completion, key))
    ):
        raise ValueError(f"{key!r} has no reply of the assistant's to train on")
    return completion


def _says_something(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and bool({"content", "tool_calls"} & {*item})


def _conversation(value: Any, key: str) -> list[Message]:
    """Return the checked messages, or none for a prompt that is text."""
    if not isinstance(value, list):
        if key == MESSAGES:
            raise ValueError(f"{key!r} should be a list of chat messages, not {value!r:.40}")
        return []
    _size(messages := _with_known_roles(_messages(value, key), key), key)
    if messages and is_trained(messages[0]):
        raise ValueError(f"{key!r} begins with the assistant's message, which then has no prompt")
    return messages


def _with_known_roles(messages: list[Message], key: str) -> list[Message]:
    """A reply under another role, such as `gpt`, would silently be left out of the loss."""
    for number, message in enumerate(messages, 1):
        if (role := message["role"].strip().casefold()) not in _ROLES:
            shown = repr(message["role"][:40])
            raise ValueError(
                f"{key!r} has the role {shown} in message {number}; use one of {', '.join(_ROLES)}"
            )
        message["role"] = role
    return messages


def is_trained(message: Message) -> bool:
    """OpenAI's fine-tuning files leave a reply out of the loss with a weight of 0."""
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def _last_prompt(messages: list[Message]) -> list[Message]:
    """The messages before the assistant begins to answer the user's last question."""
    end = max((at for at, message in enumerate(messages) if is_trained(message)), default=0)
    while end > 1 and messages[end - 1]["role"] in ("assistant", "tool", "function"):
        end -= 1
    return messages[:end]


def _parsed(value: Any, key: str) -> Any:
    """Parse a conversation that a table's cell holds as JSON."""
    if not (isinstance(value, str) and _MESSAGES_AS_JSON.match(value)):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise ValueError(
            f"{key!r} holds messages that are not valid JSON ({error}); from pandas, save the rows "
            'with to_json(orient="records", lines=True)'
        ) from None


def _text_or_messages(value: Any, key: str) -> str | list[Message]:
    if not isinstance(value, str | list):
        given = json.dumps(value, default=str)[:40]
        if isinstance(value, dict):
            given += '; from pandas, save with orient="records"'
        raise ValueError(f"{key!r} should be a string or a list of chat messages, not {given}")
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError(f"{key!r} is empty")
    return value if isinstance(value, str) else _messages(value, key)


def _size(value: str | list[Message], key: str) -> int:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        problem = "holds half of a surrogate pair, which no tokenizer reads"
        raise ValueError(f"{key!r} {problem}") from None


def _messages(messages: list[Any], key: str) -> list[Message]:
    return [_message(message, number, key) for number, message in enumerate(messages, 1)]


def _message(message: Any, number: int, key: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{key!r} has no "role" in message {number}')
    is_result = message["role"] in ("tool", "function") and message.get("content") is not None
    has_more = is_result or any(map(message.get, ("tool_calls", "function_call", "refusal")))
    if not isinstance(message.get("content"), str | list) and not has_more:
        raise ValueError(f'{key!r} has no text under "content" in message {number}')
    return dict(without_nulls(message))


def without_nulls(message: Any) -> Any:
    """Arrow fills in null for a field that only other messages have, and templates would see it."""
    if not isinstance(message, dict):
        return message
    return {
        name: value for name, value in message.items() if value is not None or name == "content"
    }


def _required(row: Row, key: str, setting: str, find: Callable[[Row, str, Any], Any]) -> Any:
    if (value := find(row, key, ABSENT)) is ABSENT:
        fix = f"fix the row or set {setting}: {_nearest(row, key)}"
        if isinstance(outer := row.get(key.partition(".")[0]), str):
            fix = f"it should be inside {outer[:40]!r}, which is no JSON object that has it"
        raise ValueError(f"the row has no field {key!r}; {fix}")
    return value


def _nearest(row: Row, key: str) -> str:
    return suggest(key, [name[:40] for name in keys_of(row)][:50])
