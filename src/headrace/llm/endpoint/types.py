"""Requests and replies in the one form that every API is translated to and from."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from headrace.llm.types import Message


@dataclass(frozen=True)
class ChatRequest:
    """A request for the model's next message."""

    messages: list[Message]
    """As `data.messages.normalised` returns them. Reasoning is under `reasoning_content`."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Function schemas, in the form of Chat Completions."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """With `required`, the tool that must be called. None allows any."""
    parallel_tool_calls: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    sampling: dict[str, float] = field(default_factory=dict)
    """What the request sets of `temperature`, `top_p`, `top_k`, `seed` and the penalties."""
    is_retry: bool = False
    """Whether the client says that it has sent this request before."""
    is_prefill: bool = False
    """Whether the reply continues the last message, which is the assistant's, as in Anthropic's
    API. In OpenAI's, the reply is always a new message."""


@dataclass(frozen=True)
class ChatReply:
    """The model's answer to a `ChatRequest`."""

    message: Message
    """Has `content`, and may have `reasoning_content`, and `tool_calls` with ids and parsed
    arguments."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    stop_string: str | None = None
    """The request's stop string that ended the reply. The content leaves it out."""


class RequestError(Exception):
    """A request that is refused. The client gets it in the error form of its own API."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


class ContextLengthError(RequestError):
    """A conversation that leaves no room for a reply. Each API has its own wording for this."""

    def __init__(self, tokens: int, limit: int, fix: str) -> None:
        super().__init__(fix, "messages", code="context_length_exceeded")
        self.tokens, self.limit = tokens, limit


class Session(Protocol):
    """What answers the requests that carry one key."""

    async def reply(self, request: ChatRequest) -> ChatReply:
        """Raises `RequestError` to refuse. It is cancelled if the client disconnects."""
