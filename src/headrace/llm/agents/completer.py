"""Answering a `ChatRequest`: from messages to token ids, through the engine, and back."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.llm.data.calls import with_ids
from headrace.llm.data.chat import Chat
from headrace.llm.data.history import TokenHistory
from headrace.llm.endpoint.types import ChatReply, ChatRequest, ContextLengthError, RequestError
from headrace.llm.limits import longest_text
from headrace.llm.types import Message, Request, Turn
from headrace.log import ignoring


@dataclass(frozen=True)
class Exchange:
    """A request's messages, the reply, and the turns that were sampled for it."""

    messages: list[Message]
    reply: ChatReply
    turns: list[Turn]
    tools: list[dict[str, Any]]
    corrections: list[Message] = field(default_factory=list)
    """A malformed tool call and the error that answered it, which the client never sees."""


class Completer:
    """Answers the requests of one episode, and keeps the ids that it sampled for earlier ones."""

    def __init__(
        self,
        chat: Chat,
        generate: Callable[[Request], Awaitable[Turn]],
        max_tokens: int,
        stop_tokens: Collection[int] = (),
        *,
        fix: str = "shorten the conversation",
    ) -> None:
        """`max_tokens` limits a prompt and its reply together, and `fix` says what to do then."""
        self._chat, self._generate, self._max_tokens, self._fix = chat, generate, max_tokens, fix
        self._history = TokenHistory(chat, stop_tokens)

    async def complete(self, request: ChatRequest, defaults: Request) -> Exchange:
        """Sample a reply as `defaults` says. A malformed call gets an error and one more try."""
        try:
            chat = self._chat.with_tools(request.tools)
        except ValueError as problem:
            raise RequestError(str(problem), "tools") from None
        messages = chat.opening(request.messages)
        reply, turn, error = await self._sample(chat, messages, request, defaults)
        if error and reply.finish_reason != "length" and not request.is_prefill:
            corrections = [reply.message, {"role": "user", "content": error}]
            again = replace(defaults, seed=(*defaults.seed, 1))
            with ignoring(RequestError, because="the client then gets the malformed call as text"):
                reply, second, _ = await self._sample(chat, messages + corrections, request, again)
                return Exchange(messages, reply, [turn, second], chat.tools, corrections)
        return Exchange(messages, reply, [turn], chat.tools)

    async def _sample(
        self, chat: Chat, messages: list[Message], request: ChatRequest, defaults: Request
    ) -> tuple[ChatReply, Turn, str | None]:
        """Return the reply, its turn, and the error for the model if its call is malformed."""
        try:
            history = max(
                (n for n, m in enumerate(messages, 1) if m["role"] == "assistant"), default=0
            )
            prompt = chat.render(messages, history, new_turn=not request.is_prefill)
            is_forced = request.tool_choice == "required"
            # The opening of a forced call is a part of the prompt, so it is never trained on.
            opening = chat.call_opening(request.required_tool) if is_forced else ""
        except ValueError as problem:
            raise RequestError(str(problem), "messages") from None
        context = self._encoded(prompt + opening)
        before = self._history.encode(prompt) if opening else context
        room = self._max_tokens - len(context)
        length = min(room, defaults.max_new_tokens, request.max_tokens or room)
        turn = await self._generate(
            replace(defaults, prompt=context, samples=1, max_new_tokens=length, stop=request.stop)
        )
        self._history.add(prompt + opening, turn)

        stop = next((string for string in request.stop if turn.text.endswith(string)), None)
        parser = self._chat.with_tools([]) if request.tool_choice == "none" else chat
        parsed = parser.parse(opening + turn.text.removesuffix(stop or ""), before)
        message, turn.is_malformed = dict(parsed.message), bool(parsed.error)
        if calls := message.get("tool_calls"):
            calls = calls if request.parallel_tool_calls else calls[:1]
            message["tool_calls"] = with_ids(calls, defaults.seed)
        if not (stop or request.is_prefill):
            with ignoring(ValueError, because="the next prompt then starts a branch"):
                whole = chat.render([*messages, message], history, generation_prompt=False)
                self._history.add_rendering(prompt, turn, len(before), whole)
        is_cut = turn.completion.finish_reason == "length"
        reply = ChatReply(
            message,
            finish_reason="length" if is_cut else "tool_calls" if calls else "stop",
            prompt_tokens=len(context),
            completion_tokens=len(turn.completion.tokens),
            stop_string=stop,
        )
        return reply, turn, parsed.error

    def _encoded(self, prompt: str) -> list[int]:
        if len(prompt) > longest_text(self._max_tokens):  # tokenising it would take gigabytes
            raise ContextLengthError(len(prompt) // 4, self._max_tokens, self._fix)
        if len(context := self._history.encode(prompt)) >= self._max_tokens:
            raise ContextLengthError(len(context), self._max_tokens, self._fix)
        return context
