"""Turning each new prompt of an episode into token ids, without changing those that were sampled.

Decoding ids and encoding the text again may give other ids. So the chat template renders the whole
conversation, with all its separators, but only the text after the longest known start is encoded.
If the agent or the template has rewritten the history, that start is shorter, and the prompt
becomes a new branch of the learner's prefix tree.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol

from headrace.llm.types import Turn

_JOINT_TOKENS = 4  # enough to hold one character, so that what follows decodes as it does in place
_WORD = re.compile(r"<\|\w+\|>|(\w+)")


class Codec(Protocol):
    """Converts between text and token ids, and adds no special token."""

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def decode(self, ids: list[int]) -> str: ...


class TokenHistory:
    """The ids of one episode's prompts and completions, by the template's text for them."""

    def __init__(self, codec: Codec, stop_tokens: Collection[int] = ()) -> None:
        self._codec, self._stop_tokens = codec, stop_tokens
        self._starts: dict[tuple[int, int], tuple[Turn, int]] = {}
        """By a text's length and hash, a turn and how many of its ids stand for that text."""

    def encode(self, text: str) -> list[int]:
        for length, digest in sorted(self._starts, reverse=True):
            if length <= len(text) and hash(text[:length]) == digest:
                turn, count = self._starts[length, digest]
                known = (turn.context + turn.completion.tokens)[:count]
                if (rest := self._following(known, text[length:])) is not None:
                    return known + rest
        return self._codec.encode([text])[0]

    def add(self, prompt: str, turn: Turn) -> None:
        """Remember a turn whose context is the encoding of `prompt`."""
        context, sampled = turn.context, turn.completion.tokens
        # A template may write another stop token than the one that was sampled.
        for kept in ([], sampled[:-1], sampled):
            self._remember(prompt + self._text_after(context, kept), turn, len(context) + len(kept))
        # One that drops earlier reasoning also drops the `<think>` with which it opened the turn.
        ends = (n for n in range(len(context), 0, -1) if context[n - 1] in self._stop_tokens)
        end = next(ends, 0)
        if end and prompt.endswith(opening := self._text_after(context[:end], context[end:])):
            self._remember(prompt.removesuffix(opening), turn, end)

    def add_rendering(self, prompt: str, turn: Turn, start: int, conversation: str) -> None:
        """Let the template's own spelling of a reply stand for the ids that were sampled.

        A tool call comes back from the agent as data, and the template may space or order it
        differently. `conversation` is `prompt` and the reply, which begins at the id `start`.
        """
        ids, ending = turn.context + turn.completion.tokens, ""
        if ids[-1] in self._stop_tokens:
            ids.pop()
        for token in self._stop_tokens:
            if conversation.rstrip().endswith(stop := self._codec.decode([token])):
                ending = stop
        rendered = conversation.rstrip().removesuffix(ending)
        sampled = self._text_after(ids[:start], ids[start:])
        if rendered.startswith(prompt) and _words(rendered[len(prompt) :]) == _words(sampled):
            self._remember(rendered, turn, len(ids))

    def _remember(self, text: str, turn: Turn, count: int) -> None:
        self._starts[len(text), hash(text)] = turn, count

    def _text_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """Decode ids in place. At the start of a text, some tokenizers drop a leading space."""
        joint = list(before[-_JOINT_TOKENS:])
        return self._codec.decode([*joint, *ids])[len(self._codec.decode(joint)) :]

    def _following(self, known: list[int], text: str) -> list[int] | None:
        """Encode text that follows `known`. Returns None if that would add a space to it."""
        overlapping = self._codec.encode([self._codec.decode(known[-1:]) + text])[0]
        ids = overlapping[1:] if overlapping[:1] == known[-1:] else self._codec.encode([text])[0]
        return ids if _indent(self._text_after(known, ids)) == _indent(text) else None


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _words(text: str) -> Counter[str]:
    """The words of a text, without those in special tokens such as `<|call|>`."""
    return Counter(filter(None, _WORD.findall(text)))
