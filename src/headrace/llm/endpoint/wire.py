"""What an API's module is given, and the HTTP responses that it gives back."""

import json
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from headrace.llm.endpoint.fields import Fields
from headrace.llm.endpoint.store import Store
from headrace.llm.endpoint.types import ChatReply, ChatRequest

Json = dict[str, Any]


@dataclass(frozen=True)
class ApiCall:
    """One request that has a valid key."""

    body: Fields
    model: str
    reply: Callable[[ChatRequest], Awaitable[ChatReply]]
    store: Store
    """What is kept between this key's requests."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encoded(body), status, headers, "application/json")


def event_stream(events: Iterable[Json], ending: str = "") -> Response:
    """Server-sent events in one body, since the reply is whole before any of it is sent."""
    blocks = [
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {_encoded(event)}\n\n"
        for event in events
    ]
    return Response("".join(blocks) + ending, media_type="text/event-stream")


# The output is ASCII, because some clients split an event's lines at U+2028 too.
_encoded = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
