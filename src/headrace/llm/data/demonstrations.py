"""The demonstrations of a data set, each checked against the limit on its length."""

import json

import numpy as np
from numpy.typing import NDArray

from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.data.chat import Chat
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.demonstration import TurnBuilder, conversation_of
from headrace.llm.data.selection import Selection
from headrace.llm.limits import longest_text
from headrace.llm.types import Trajectory, Turn

_ALWAYS_MEASURED = 256
_TOOL_PREAMBLE_TOKENS = 512  # what a template may write about tools, besides their schemas


class Demonstrations(Selection):
    """The rows that have a reply to train on. Those that are too long are never cut.

    A token holds at least one byte, so in a large data set only the long rows need tokenising
    before the run, and one row of each shape, which shows that the chat template accepts it.
    """

    def __init__(
        self,
        dataset: Dataset,
        chat: Chat,
        builder: TurnBuilder,
        context: int | None,
        llm: LLMConfig,
    ) -> None:
        super().__init__(dataset)
        self._chat, self._builder, self._llm = chat, builder, llm
        self._limit, self._why = llm.max_episode_tokens, "llm.max_episode_tokens"
        if context and context < self._limit:
            self._limit, self._why = context, "the model's context"
        sizes, measured = self._survey()
        self.given = self.rows = np.flatnonzero(sizes)
        measured |= {*np.argsort(-sizes, kind="stable")[: min(_ALWAYS_MEASURED, len(self.rows))]}
        measured |= {*np.flatnonzero(sizes > min(self._limit, llm.max_prompt_tokens or np.inf))}
        problems = {int(row): self._measure(int(row), sizes[row]) for row in sorted(measured)}
        if not (too_long := [row for row, problem in problems.items() if problem]):
            return
        self.rows = np.setdiff1d(self.given, too_long)
        count = f"{len(too_long):,} of {len(self.given):,} rows"
        example = f"{dataset.where(too_long[0])}: {problems[too_long[0]]}"
        if not (llm.skip_long_prompts and len(self.rows)):
            fix = ", or set llm.skip_long_prompts=true" if len(self.rows) else ""
            raise InputError(f"{example}; {count} are too long. Raise the limit{fix}")
        self.notes.append(f"skipped {count} that are too long, such as {example}")

    def trajectory(self, index: int) -> Trajectory:
        return Trajectory(self._turns(index), finish_reason="stop", advantage=1.0)

    def _turns(self, index: int) -> list[Turn]:
        with self._errors_at(index):
            row, llm = self.dataset[index], self._llm
            chat = self._chat.for_row(row)
            return self._builder.turns(chat, row[llm.prompt_key], row[llm.completion_key])

    def _survey(self) -> tuple[NDArray[np.int64], set[int]]:
        """Return a bound on each row's tokens, or 0 if it has no reply, and a row of each shape."""
        sizes, shapes = np.zeros(len(self.dataset), np.int64), dict[object, int]()
        with self._errors_at(0):
            overhead = len(self._chat.encode([self._chat.prompt_text("x")])[0])
        stops = tuple(self._chat.decode([token]) for token in self._builder.stop_tokens)
        for index in range(len(self.dataset)):
            row = self.dataset[index]
            prompt, completion = row[self._llm.prompt_key], row[self._llm.completion_key]
            if completion is None:
                continue
            with self._errors_at(index):
                chat = self._chat.for_row(row)
                messages, first = conversation_of(chat, prompt, completion)
            text = json.dumps([messages, chat.tools], ensure_ascii=False, default=str)
            sizes[index] = len(text.encode(errors="replace")) + overhead
            sizes[index] += _TOOL_PREAMBLE_TOKENS if chat.tools else 0
            roles = [
                (m["role"], _begins(m["content"], stops), *m, len(m.get("tool_calls", ())))
                for m in messages
            ]
            extras = hash(ascii([chat.tools, row.get("chat_template_kwargs")]))
            shapes.setdefault((first, type(prompt), type(completion), extras, *roles), index)
        return sizes, set(shapes.values())

    def _measure(self, index: int, size: int) -> str | None:
        """Tokenise a row, and say how it is too long, if it is."""
        limit = f"and the limit is {self._limit} tokens ({self._why})"
        if size > longest_text(self._limit):  # tokenising 10 MB takes gigabytes of memory
            return f"it has {size:,} bytes, {limit}"
        turns, most = self._turns(index), self._llm.max_prompt_tokens
        length = max(len(turn.context) + len(turn.completion.tokens) for turn in turns)
        if length > self._limit:
            return f"it has {length} tokens, {limit}"
        if most and (prompt := len(turns[0].context)) > most:
            return f"its prompt has {prompt} tokens, and llm.max_prompt_tokens is {most}"
        self.longest = max(self.longest, length)
        return None


def _begins(content: str, stops: tuple[str, ...]) -> tuple[bool, bool]:
    """Whether a message has any text, and whether that begins with a stop token."""
    return bool(content.strip()), content.lstrip().startswith(stops)
