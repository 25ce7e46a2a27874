"""Rewriting a conversation's reasoning, calls and results in the way that a template needs them."""

import re
from typing import Any

from headrace.llm.data.calls import Call, call_id, function_json
from headrace.llm.data.conventions import AS_TEXT, Conventions
from headrace.llm.data.messages import INSTRUCTING
from headrace.llm.types import Message

_PORTABLE_ID = re.compile("[A-Za-z0-9]{9}")


def tools_text(tools: list[dict[str, Any]]) -> str:
    """The system text that offers tools to a model whose template cannot."""
    listing = "\n".join(map(function_json, tools))
    return (
        f"You can use these tools:\n{listing}\n"
        f"To use one, reply {AS_TEXT.example} and wait for its result."
    )


def as_text(messages: list[Message], template: Conventions, added: str | None) -> list[Message]:
    """Write out calls and results, and add system text, for a template that has no tools."""
    if added:
        system = [m["content"] for m in messages[:1] if m["role"] in INSTRUCTING]
        role = "system" if template.takes_system else "user"
        messages = [
            {"role": role, "content": "\n\n".join([*system, added])},
            *messages[len(system) :],
        ]
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            message = {"role": "user", "content": result}
        elif calls := [function_json(call) for call in message.get("tool_calls", ())]:
            written = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
            message = {"role": message["role"], "content": message["content"] + written}
        if plain and plain[-1]["role"] == message["role"] == "user" and template.alternates:
            message = _joined(plain.pop(), message)
        plain.append(message)
    return plain


def with_reasoning(messages: list[Message], template: Conventions) -> list[Message]:
    """Move each reply's reasoning to the field that the template reads, or into its content."""
    return [_reasoning_moved(m, template) if "reasoning_content" in m else m for m in messages]


def with_calls(messages: list[Message], template: Conventions) -> list[Message]:
    """Arrange calls and their results so that the template takes them all."""
    has_calls = any("tool_calls" in message for message in messages)
    if has_calls and not template.writes_calls:
        return as_text(messages, template, None)
    if (has_calls or any(m["role"] == "tool" for m in messages)) and template.needs_structure:
        messages = _with_paired_results(messages)
    if has_calls and not template.takes_parallel_calls:
        messages = _with_single_calls(messages)
    return messages


def _reasoning_moved(message: Message, template: Conventions) -> Message:
    message = dict(message)
    if not (reasoning := message.pop("reasoning_content")):
        return message
    if not template.reasoning_key:
        return message | {
            "content": template.inline_reasoning.format(reasoning) + message["content"]
        }
    if template.is_harmony and "tool_calls" in message:  # its template refuses a call with both
        message["content"] = ""
    return message | {template.reasoning_key: reasoning}


def _joined(first: Message, second: Message) -> Message:
    return first | {"content": f"{first['content']}\n\n{second['content']}"}


def _with_paired_results(messages: list[Message]) -> list[Message]:
    """Give each call and its result an id that any template accepts.

    A result that answers no call, such as the error for a malformed one, becomes a user's message.
    """
    paired: list[Message] = []
    unanswered: list[tuple[Any, str]] = []  # each call's id as it was given, and its new one
    for number, message in enumerate(messages):
        if message["role"] != "tool":
            given = [call.get("id") for call in message.get("tool_calls", ())]
            unanswered = [(old, _portable(old, (number, at))) for at, old in enumerate(given)]
            if unanswered:
                calls = zip(message["tool_calls"], unanswered, strict=True)
                message = message | {"tool_calls": [c | {"id": new} for c, (_, new) in calls]}
        elif unanswered:
            wanted = message.get("tool_call_id")
            at = next((at for at, (old, _) in enumerate(unanswered) if old == wanted), 0)
            message = message | {"tool_call_id": unanswered.pop(at)[1]}
        elif number and messages[number - 1]["role"] == "tool":  # roles may have to alternate
            message = _joined(paired.pop(), message)
        else:
            message = {"role": "user", "content": message["content"]}
        paired.append(message)
    return paired


def _with_single_calls(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its result."""
    single: list[Message] = []
    waiting: list[Call] = []
    first: Message = {}
    for number, message in enumerate(messages, 1):
        is_answered = number < len(messages) and messages[number]["role"] == "tool"
        if is_answered and len(calls := message.get("tool_calls", ())) > 1:
            waiting, first = list(calls), message
            continue
        if message["role"] != "tool":
            waiting = []
        elif waiting:
            wanted = message.get("tool_call_id")
            at = next((at for at, call in enumerate(waiting) if call.get("id") == wanted), 0)
            single.append(first | {"tool_calls": [waiting.pop(at)]})
            first = {"role": "assistant", "content": ""}
        single.append(message)
    return single


def _portable(given: Any, place: tuple[int, int]) -> str:
    return given if _PORTABLE_ID.fullmatch(str(given)) else call_id(place)
