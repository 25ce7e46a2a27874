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

_SCALARS = {str, int, float, bool, type(None)}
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


def _check_demonstration(row: Row, keys: Keys, completion_key: str) -> None:
    """A row with a whole conversation is given a prompt too, for evaluation to complete."""
    prompt, completion = field_of(row, keys.prompt), field_of(row, completion_key)
    if prompt is not None:
        row[keys.prompt] = prompt = _parsed(prompt, keys.prompt)
    if completion is not None and (completion != "" or not row.get(MESSAGES)):
        is_number = type(completion) in (int, float)
        completion = str(completion) if is_number else _parsed(completion, completion_key)
        completion = [completion] if isinstance(completion, dict) else completion
        row[completion_key] = _text_or_messages(completion, completion_key)
        if isinstance(completion, list) and not any(map(is_trained, row[completion_key])):
            raise ValueError(f"{completion_key!r} has no message of the assistant's to train on")
        _size(row[completion_key], completion_key)
        return
    key = MESSAGES if row.get(MESSAGES) else keys.prompt
    messages = _parsed(row.get(key), key)
    if key == MESSAGES and not isinstance(messages, list):
        raise ValueError(f"{key!r} should be a list of chat messages, not {messages!r:.40}")
    messages = _messages(messages, key) if isinstance(messages, list) else []
    is_only_a_prompt = key != MESSAGES and not (messages and messages[-1]["role"] == "assistant")
    if is_only_a_prompt or not any(map(is_trained, messages)):
        if keys.needs_completion and key == MESSAGES:
            raise ValueError(f"{key!r} has no message of the assistant's to train on")
        if keys.needs_completion:
            raise ValueError(
                f"the row has neither {MESSAGES!r} nor {completion_key!r}; fix the row or set "
                f"llm.completion_key: {_nearest(row, completion_key)}"
            )
        if messages:
            row[keys.prompt] = messages
        row[completion_key] = None
        return
    if is_trained(messages[0]):
        raise ValueError(f"{key!r} begins with the assistant's message, which then has no prompt")
    _size(messages, key)
    row[completion_key] = WholeConversation(messages)
    if key == keys.prompt or not prompt:
        row[keys.prompt] = _last_prompt(messages)


def is_trained(message: Message) -> bool:
    """OpenAI's fine-tuning files leave a reply out of the loss with a weight of 0."""
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def _last_prompt(messages: list[Message]) -> list[Message]:
    """The messages before the assistant begins to answer the user's last question."""
    end = max(at for at, message in enumerate(messages) if is_trained(message))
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
        raise ValueError(f"the row has no field {key!r}; {fix}")
    return value


def _nearest(row: Row, key: str) -> str:
    return suggest(key, [name[:40] for name in keys_of(row)][:50])
