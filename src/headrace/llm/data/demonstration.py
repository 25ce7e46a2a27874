"""Turning one demonstration into the turns that a rollout of it would have had.

Each reply's context is what a rollout worker would give the model, and its tokens are what the
model would have to sample: up to and including the token that ends its turn.
"""

import os
from collections.abc import Collection

from headrace.llm.data.chat import Chat
from headrace.llm.data.fields import WholeConversation
from headrace.llm.data.history import TokenHistory
from headrace.llm.data.messages import normalised
from headrace.llm.data.replies import REASONING_KEYS, open_reasoning, reasoning_apart
from headrace.llm.data.row_checks import is_trained
from headrace.llm.types import Completion, Message, Turn

_MARKER = "7318529"


class TurnBuilder:
    """Builds demonstrations' turns. Raises `ValueError` for one that the model cannot be given."""

    def __init__(self, stop_tokens: Collection[int], end_token: int) -> None:
        """`end_token` ends a reply after which the chat template writes no stop token."""
        self._stop_tokens, self._end_token = stop_tokens, end_token

    def turns(
        self, chat: Chat, prompt: str | list[Message], completion: str | list[Message]
    ) -> list[Turn]:
        if not chat.is_templated:
            text = chat.prompt_text(prompt if isinstance(completion, str) else completion)
            return [self._turn(chat, chat.encode([text])[0], str(completion))]
        messages, first = conversation_of(chat, prompt, completion)
        history, turns = TokenHistory(chat, self._stop_tokens), list[Turn]()
        for at in range(first, len(messages)):
            if is_trained(messages[at]):
                before, text, after = _texts(chat, messages, at, is_first=not turns)
                turns.append(self._turn(chat, history.encode(before), text, after))
                history.add(before, turns[-1])
        return turns

    def _turn(self, chat: Chat, context: list[int], text: str, after: str = "") -> Turn:
        """`after` is what the template writes between this reply and the next message."""
        tokens = _following(chat, context, text)
        end = len(tokens)
        while end and (tokens[end - 1] in self._stop_tokens or _is_space(chat, tokens[end - 1])):
            end -= 1
        stops = [at for at in range(end, len(tokens)) if tokens[at] in self._stop_tokens]
        if stops:
            tokens = tokens[: stops[0] + 1]
        else:  # in GLM's format, the next message's role ends the turn
            following = chat.encode_plain(after.lstrip())[:1]
            stop = next((t for t in following if t in self._stop_tokens), self._end_token)
            tokens = [*(tokens[:end] if chat.is_templated else tokens), stop]
        return Turn(context, Completion(tokens, [0.0] * len(tokens), [0], "stop"), text)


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


def _texts(chat: Chat, messages: list[Message], at: int, *, is_first: bool) -> tuple[str, str, str]:
    """Return the prompt of the reply at `at`, the reply's own text, and what follows that."""
    earlier, reply = messages[:at], messages[at]
    seen = max((n for n, m in enumerate(earlier, 1) if m["role"] == "assistant"), default=0)
    before = chat.render(earlier, 0 if is_first else seen, new_turn=not is_first)
    if is_first and earlier[-1]["role"] == "assistant":  # the prompt has begun this reply
        *earlier, begun = earlier
        reply = begun | reply | {"content": begun["content"] + reply["content"]}

    def rendered(*later: Message) -> str:
        return chat.render([*earlier, *later], generation_prompt=False)

    whole = rendered(reply)
    reasoning, content = reasoning_apart(reply["content"])
    reasoning = reply.get("reasoning_content", reasoning).strip()
    text, closer = whole[len(before) :], open_reasoning(before)
    if not (whole.startswith(before) and reasoning in text and (closer or "") in text):
        # The template drops reasoning, or opens a finished reply otherwise than a new one.
        plain = {key: value for key, value in reply.items() if key != "reasoning_content"}
        whole = rendered(plain | {"content": content})
        head = rendered({"role": "assistant", "content": _MARKER}).rpartition(_MARKER)[0]
        start = min(len(os.path.commonprefix([head, whole])), len(head))  # noqa: RUF071
        if closer:
            thought = f"{reasoning}\n{closer}\n\n"
        else:
            thought = chat.inline_reasoning.format(reasoning) if reasoning else ""
        text = thought + whole[start:]
    is_plain = "tool_calls" not in reply and reply["content"] == messages[at]["content"]
    if is_plain and "".join(content.split()) not in "".join(text.split()):
        raise ValueError(f"the model's chat template changes the reply in message {at + 1}")
    return before, text, _between(chat, messages[: at + 2], whole) if messages[at + 1 :] else ""


def _between(chat: Chat, messages: list[Message], whole: str) -> str:
    longer = chat.render(messages, generation_prompt=False)
    return longer[len(whole) : len(whole) + 64] if longer.startswith(whole) else ""


def _following(chat: Chat, context: list[int], text: str) -> list[int]:
    """Encode text in place. At the start of a text, some tokenizers would add a space."""
    joined = chat.encode_plain(chat.decode(context[-1:]) + text)
    return joined[1:] if joined[:1] == context[-1:] else chat.encode_plain(text)


def _is_space(chat: Chat, token: int) -> bool:
    return not chat.decode([token]).strip()
