"""The prompts of a data set, as token ids."""

import numpy as np
from numpy.typing import NDArray

from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.data.chat import Chat
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.selection import Selection
from headrace.llm.limits import longest_text
from headrace.llm.rewards.format import format_notes

_ROWS_AT_ONCE = 256
_ALWAYS_MEASURED = 2048


class Prompts(Selection):
    """The prompts of a data set, each checked against the limit on its length.

    A token holds at least one byte, so in a large data set only the long rows need tokenising.
    """

    def __init__(self, dataset: Dataset, chat: Chat, context: int | None, llm: LLMConfig):
        super().__init__(dataset)
        self._chat, self._key = chat, llm.prompt_key
        limit, why = _longest_prompt(context, llm)
        sizes = np.array(dataset.prompt_bytes, np.int64)
        measured = np.sort(np.argsort(-sizes, kind="stable")[:_ALWAYS_MEASURED])
        with self._errors_at(int(measured[0])):
            lengths = sizes + len(chat.encode([chat.prompt_text("x")])[0])
        measured = np.union1d(measured, self._check_conversations())
        if limit is not None:
            measured = np.union1d(measured, np.flatnonzero(lengths > limit))
        for start in range(0, len(measured), _ROWS_AT_ONCE):
            rows = measured[start : start + _ROWS_AT_ONCE]
            lengths[rows] = self._lengths(rows.tolist(), limit)
        if not lengths.all():
            raise InputError(f"{dataset.where(int(lengths.argmin()))}: the prompt has no tokens")
        fits = lengths <= (limit or lengths.max())
        self.rows = np.flatnonzero(fits)
        self.longest = int(lengths[fits].max(initial=0))
        if "format" in llm.rewards:
            self.notes += format_notes(llm.format_pattern, self._text(0), dataset.source)
        if fits.all():
            return
        row, count = int(fits.argmin()), f"{len(fits) - len(self.rows)} of {len(fits)} prompts"
        if not llm.skip_long_prompts or not fits.any():
            fix = "set llm.skip_long_prompts=true" if fits.any() else "raise the limit"
            text = self._text(row)
            size = (
                f"{len(text):,} characters"
                if _is_far_over(text, limit)
                else f"{lengths[row]} tokens"
            )
            raise InputError(
                f"{dataset.where(row)}: the prompt has {size}, and the limit is "
                f"{limit} tokens ({why}); {count} exceed it. Shorten them, or {fix}"
            )
        self.notes.append(f"skipped {count} in {dataset.source}: over {limit} tokens ({why})")

    def tokens(self, rows: list[int]) -> list[list[int]]:
        """The token ids of the prompts at these indices."""
        return self._chat.encode([self._text(index) for index in rows])

    def _text(self, index: int) -> str:
        with self._errors_at(index):
            row = self.dataset[index]
            return self._chat.for_row(row).prompt_text(row[self._key])

    def _lengths(self, rows: list[int], limit: int | None) -> list[int]:
        """The prompts' lengths in tokens, or in characters for those that are far too long."""
        texts, huge = [], {}
        for at, text in enumerate(map(self._text, rows)):
            if _is_far_over(text, limit):
                huge[at] = len(text)
            texts.append("" if at in huge else text)
        return [huge.get(at, len(ids)) for at, ids in enumerate(self._chat.encode(texts))]

    def _check_conversations(self) -> NDArray[np.int64]:
        """Check that the chat template accepts every conversation.

        Returns the rows with tools or template arguments, whose size does not bound their length.
        """
        unbounded, continued, added = [], [], None
        for index in self.dataset.conversations:
            with self._errors_at(index):
                chat = self._chat.for_row(row := self.dataset[index])
                chat.check(prompt := row[self._key])
            if chat is not self._chat:
                unbounded.append(index)
            if chat.added_text != self._chat.added_text:
                added = added or f"as for {self.dataset.where(index)}:\n{chat.added_text}"
            if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
                continued.append(index)
        if added:
            self.notes.append(f"the chat template has no tools, so system text lists them, {added}")
        if continued:
            self.notes.append(
                f"{len(continued)} of {len(self.dataset)} prompts end with an assistant's message, "
                f"which the model continues, as in {self.dataset.where(continued[0])}"
            )
        return np.array(unbounded, np.int64)


def _is_far_over(text: str, limit: int | None) -> bool:
    """Whether a prompt is too long to measure. Tokenising 10 MB takes gigabytes of memory."""
    return limit is not None and len(text) > longest_text(limit)


def _longest_prompt(context: int | None, llm: LLMConfig) -> tuple[int | None, str]:
    """The limit on a prompt's tokens, and the settings that it comes from."""
    is_setting = llm.has_turns and context == llm.max_episode_tokens
    origin = "llm.max_episode_tokens" if is_setting else "the model's context"
    room = None if context is None else context - llm.max_new_tokens
    if room is not None and room < 1:
        raise InputError(
            f"llm.max_new_tokens={llm.max_new_tokens} leaves no room for a prompt in {origin} of "
            f"{context} tokens; lower it"
        )
    if llm.max_prompt_tokens and (room is None or llm.max_prompt_tokens <= room):
        return llm.max_prompt_tokens, "llm.max_prompt_tokens"
    return room, f"{origin} of {context} less llm.max_new_tokens"
