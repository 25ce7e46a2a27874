"""The items of OpenAI's Responses API, to and from messages."""

import base64
from collections.abc import Callable
from typing import cast

from headrace.llm.endpoint import params
from headrace.llm.endpoint.fields import Fields, invalid, unsupported
from headrace.llm.endpoint.keys import STORED_BYTES
from headrace.llm.endpoint.store import Store
from headrace.llm.endpoint.types import ChatReply, RequestError
from headrace.llm.endpoint.wire import Json, new_id
from headrace.llm.limits import excerpt
from headrace.llm.types import Message

_ROLES = ("system", "developer", "user", "assistant")
_ENCODED = "headrace:"  # marks `encrypted_content` that is ours, which is only base64
WHAT_IS_STORED = (
    f"Only this key's responses are kept, up to {STORED_BYTES >> 20} MiB of the latest, and not "
    "those made with store=false. Send the whole conversation as input instead."
)

Fetch = Callable[[Fields], Json | None]
"""Finds the stored item that has an item's id."""


def conversation(items: list[Fields], store: Store) -> list[Message]:
    """The items as messages. Reasoning, text and calls that follow one another make one."""
    messages: list[Message] = []
    fetched: set[str] = set()

    def fetch(item: Fields) -> Json | None:
        item_id = item.get("id", str) or ""
        if item_id in fetched:  # or a short request could stand for gigabytes
            raise invalid(item.param("id"), "repeats an earlier item, so remove one of them")
        if stored := store.get(f"item {item_id}"):
            fetched.add(item_id)
        return cast(Json | None, stored)

    for item in items:
        message = _message(item, fetch)
        if messages and _is_same_turn(messages[-1], message):
            messages[-1] = params.joined(messages[-1], message)
        else:
            messages.append(message)
    return messages


def _is_same_turn(last: Message, new: Message) -> bool:
    """A turn has its reasoning first, at most one text, and any number of calls."""
    if not last["role"] == new["role"] == "assistant":
        return False
    if last.get("tool_calls"):  # nothing may come between calls and their results
        return True
    return not (last["content"] and (new["content"] or new.get("reasoning_content")))


def _message(item: Fields, fetch: Fetch) -> Message:
    is_reference = item.raw("role") is None and item.raw("id") is not None
    match item.get("type", str) or ("item_reference" if is_reference else "message"):
        case "message":
            role = item.choice("role", _ROLES)
            return {"role": role, "content": params.required_text(item, "content")}
        case "reasoning":
            return params.assistant_message("", _reasoning(item, fetch), [])
        case "function_call":
            name, arguments = item.require("name", str), params.parsed_arguments(item)
            call = params.tool_call(item.require("call_id", str), name, arguments)
            return params.assistant_message("", None, [call])
        case "function_call_output":
            output = params.required_text(item, "output")
            return params.tool_message(item.require("call_id", str), output)
        case "item_reference":
            if stored := fetch(item):
                return _message(Fields(stored, item.path), fetch)
            message = f"Item with id {excerpt(item.require('id', str))} not found. {WHAT_IS_STORED}"
            raise RequestError(message, item.param("id"), status=404)
        case kind:
            fix = "send only messages, reasoning, and function calls with their outputs"
            raise unsupported(item.path, f"its type is {excerpt(kind)}, so {fix}")


def _reasoning(item: Fields, fetch: Fetch) -> str:
    """A reasoning item's text, from whichever of its fields the client kept."""
    if content := item.children("content"):
        return "".join(part.require("text", str) for part in content)
    if (encoded := item.get("encrypted_content", str) or "").startswith(_ENCODED):
        try:
            return base64.b64decode(encoded.removeprefix(_ENCODED), validate=True).decode()
        except ValueError:
            raise invalid(item.param("encrypted_content"), "has been altered") from None
    if summary := item.children("summary"):
        return "".join(part.require("text", str) for part in summary)
    stored = fetch(item)
    return stored["content"][0]["text"] if stored and stored["type"] == "reasoning" else ""


def output_items(reply: ChatReply, *, with_summary: bool, with_encrypted: bool) -> list[Json]:
    items: list[Json] = []
    content, calls = reply.message["content"], reply.message.get("tool_calls", ())
    if reasoning := reply.message.get("reasoning_content"):
        item = {
            "id": new_id("rs_"),
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": reasoning}] if with_summary else [],
            "content": [{"type": "reasoning_text", "text": reasoning}],
        }
        if with_encrypted:
            item["encrypted_content"] = _ENCODED + base64.b64encode(reasoning.encode()).decode()
        items.append(item)
    if content or not calls:
        part = {"type": "output_text", "text": content, "annotations": [], "logprobs": []}
        items.append(
            {
                "id": new_id("msg_"),
                "type": "message",
                "role": "assistant",
                "status": "incomplete" if reply.finish_reason == "length" else "completed",
                "content": [part],
            }
        )
    return items + [
        {
            "id": new_id("fc_"),
            "type": "function_call",
            "status": "completed",
            "call_id": f"call_{call['id']}",
            "name": call["function"]["name"],
            "arguments": params.arguments_text(call["function"]["arguments"]),
        }
        for call in calls
    ]
