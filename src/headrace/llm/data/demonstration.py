"""Turning one demonstration into the turns that a rollout of it would have had.

Each reply's context is what a rollout worker would give the model, and its tokens are what the
model would have to sample: up to and including the token that ends its turn.
"""

import json
import os
from collections import Counter
from collections.abc import Collection

from headrace.llm.data.chat import Chat
from headrace.llm.data.fields import WholeConversation
from headrace.llm.data.history import TokenHistory
from headrace.llm.data.messages import normalised
from headrace.llm.data.replies import REASONING_KEYS, open_reasoning, reasoning_apart
from headrace.llm.data.row_checks import is_trained
from headrace.llm.types import Completion, Message, Turn

_MARKER = "7318529"
_TAIL_TOKENS = 2


class TurnBuilder:
    """Builds demonstrations' turns. Raises `ValueError` for one that the model cannot be given."""

    def __init__(self, stop_tokens: Collection[int], end_token: int) -> None:
        """`end_token` ends a reply after which the chat template writes no stop token."""
        self.stop_tokens, self._end_token = stop_tokens, end_token

    def turns(
        self, chat: Chat, prompt: str | list[Message], completion: str | list[Message]
    ) -> list[Turn]:
        if not chat.is_templated:
            # This raises if either of the two is a list of messages.
            text = chat.prompt_text(prompt if isinstance(completion, str) else completion)
            tokens = _following(chat, context := chat.encode([text])[0], str(completion))
            tokens += [] if tokens[-1] in self.stop_tokens else [self._end_token]
            return [_turn(context, tokens, str(completion))]
        messages, first = conversation_of(chat, prompt, completion)
        history, turns = TokenHistory(chat, self.stop_tokens), list[Turn]()
        for at in range(first, len(messages)):
            if is_trained(messages[at]):
                before, text = _texts(chat, messages, at, is_first=not turns)
                tokens = _following(chat, context := history.encode(before), text)
                tokens = self._ended(chat, tokens, messages[: at + 2], at)
                turns.append(_turn(context, tokens, chat.decode(tokens[:-1])))
                _require_whole(messages[at], turns[-1].text, at + 1)
                history.add(before, turns[-1])
        return turns

    def _ended(self, chat: Chat, tokens: list[int], messages: list[Message], at: int) -> list[int]:
        """End the reply at `at` with the template's first stop token, or else with one of ours."""
        if stops := [n for n, token in enumerate(tokens) if token in self.stop_tokens]:
            # A reply may quote a stop token, as one about HTML's `</s>` does.
            own = json.dumps(
                _unstopped(chat, messages[at], tokens[stops[0]]), ensure_ascii=False, default=str
            )
            quoted = sum(own.count(chat.decode([stop])) for stop in {tokens[n] for n in stops})
            if quoted < len(stops):
                return tokens[: stops[quoted] + 1]
        while tokens and not chat.decode(tokens[-1:]).strip():
            tokens.pop()
        # In GLM's format, the role of the next message ends the turn.
        role = "tool" if "tool_calls" in messages[at] else "user"
        later = messages[at + 1 :] or [{"role": role, "content": "."}]
        whole = chat.render([*messages[: at + 1], *later], generation_prompt=False)
        after = whole.rpartition(chat.decode(tokens[-_TAIL_TOKENS:]) or " ")[2].lstrip()
        ends = [token for token in chat.encode_plain(after)[:1] if token in self.stop_tokens]
        return [*tokens, *(ends or [self._end_token])]


def conversation_of(
    chat: Chat, prompt: str | list[Message], completion: str | list[Message]
) -> tuple[list[Message], int]:
    """Return all the messages, normalised, and the index of the first that may be trained."""
    if isinstance(completion, WholeConversation):
        return _with_reasoning_named(normalised(chat.opening(completion))), 0
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    opening = chat.opening(prompt)
    return _with_reasoning_named(normalised([*opening, *completion])), len(opening)


def _with_reasoning_named(messages: list[Message]) -> list[Message]:
    """Data sets have several names for a reply's reasoning, and `Chat` knows the first."""
    for message in messages:
        if given := list(filter(None, [message.pop(key, None) for key in REASONING_KEYS])):
            message["reasoning_content"] = str(given[0])
    return messages


def _texts(chat: Chat, messages: list[Message], at: int, *, is_first: bool) -> tuple[str, str]:
    """Return the prompt of the reply at `at`, and the text that the model is to add to it."""
    earlier, reply = messages[:at], messages[at]
    seen = max((n for n, m in enumerate(earlier, 1) if m["role"] == "assistant"), default=0)
    before = chat.render(earlier, 0 if is_first else seen, new_turn=not is_first)
    if is_first and earlier[-1]["role"] == "assistant":  # the prompt has begun this reply
        *earlier, begun = earlier
        reply = begun | reply | {"content": begun["content"] + reply["content"]}

    def rendered(message: Message) -> str:
        return chat.render([*earlier, message], generation_prompt=False)

    reasoning, content = reasoning_apart(reply["content"])
    reasoning, closer = reply.get("reasoning_content", reasoning).strip(), open_reasoning(before)
    for form in (reply, reply | {"content": content, "reasoning_content": reasoning}):
        whole = rendered(form)
        thought, rest = reasoning_apart(text := whole[len(before) :])
        has_reasoning = reasoning in (thought if closer else text) and (closer or "") in text
        if whole.startswith(before) and has_reasoning and not (closer and reasoning_apart(rest)[0]):
            return before, text
    # The template drops reasoning, or opens a finished reply otherwise than a new one.
    whole = rendered(reply | {"content": content, "reasoning_content": ""})
    head = rendered({"role": "assistant", "content": _MARKER}).rpartition(_MARKER)[0]
    text = whole[len(os.path.commonprefix([head, whole])) :]  # noqa: RUF071
    if closer:
        return before, f"{reasoning}\n{closer}\n\n{text}"
    return before, (chat.inline_reasoning.format(reasoning) if reasoning else "") + text


def _require_whole(reply: Message, text: str, number: int) -> None:
    """Refuse a reply of which the template has left something out."""
    names = Counter(call["function"]["name"] for call in reply.get("tool_calls", ()))
    if any(text.count(name) < count for name, count in names.items()):
        raise ValueError(
            f"the model's chat template leaves out a tool call in message {number}; "
            "give each call a message of its own"
        )
    if reply["content"].strip() and not text.strip():
        raise ValueError(f"the model's chat template leaves out the text of message {number}")


def _unstopped(chat: Chat, reply: Message, stop: int) -> Message:
    """Some data sets end each reply with the stop token, which is then no quotation."""
    return reply | {"content": reply["content"].rstrip().removesuffix(chat.decode([stop]))}


def _turn(context: list[int], tokens: list[int], text: str) -> Turn:
    return Turn(context, Completion(tokens, [0.0] * len(tokens), [0], "stop"), text)


def _following(chat: Chat, context: list[int], text: str) -> list[int]:
    """Encode text in place. At the start of a text, some tokenizers would add a space."""
    joined = chat.encode_plain(chat.decode(context[-1:]) + text)
    return joined[1:] if joined[:1] == context[-1:] else chat.encode_plain(text)
