"""Turning rows and messages into token ids, through the model's chat template."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.messages import (
    Template,
    normalised,
    refuse_images,
    template_arguments_of,
    tools_of,
)
from headrace.llm.envs.tools import find_calls
from headrace.llm.limits import longest_text, valid_text
from headrace.llm.rewards.format import format_notes
from headrace.llm.types import Message, Row, Turn
from headrace.log import ignoring

_ROWS_AT_ONCE = 256
_ALWAYS_MEASURED = 2048
_HOW_TO_CALL = (
    "You can use these tools:\n{tools}\nTo use one, reply "
    '<tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call> and wait for its result.'
)
_INSTRUCTING = ("system", "developer")
_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}


class Chat:
    """A tokenizer and its chat template, with the run's system prompt, tools and arguments.

    Its methods raise `ValueError` for messages that the model cannot be given.
    """

    def __init__(self, tokenizer: Any, llm: LLMConfig, tools: Sequence[dict[str, Any]] = ()):
        self._tokenizer, self._llm, self._tools = tokenizer, llm, list(tools)
        self._template, self._arguments = Template(tokenizer), llm.chat_template_args
        self._templated = llm.chat_template and bool(tokenizer.chat_template)
        if llm.chat_template_args and not self._templated:
            raise InputError(f"llm.chat_template_args is set, but {llm.model} has no chat template")
        if llm.has_turns and not self._templated:
            raise InputError(f"llm.env and llm.tools need a chat template, and {self._why_raw()}")
        self.explains_tools = bool(tools) and not self._template_knows_tools()
        """Whether a system message describes the tools, because the template cannot."""

    def for_row(self, row: Row) -> "Chat":
        """A copy with the row's tools and template arguments, or `self` if the row has none."""
        refuse_images(row)
        if not self._templated:
            return self
        try:
            tools, arguments = [] if self._tools else tools_of(row), template_arguments_of(row)
        except ValueError as problem:
            raise ValueError(f"the row {problem}") from None
        if not (tools or arguments):
            return self
        chat = copy.copy(self)
        chat._arguments = self._arguments | arguments
        if tools:
            chat._tools = tools
            chat.explains_tools = not chat._template_lists_tools()
        return chat

    def opening(self, prompt: str | list[Message]) -> list[Message]:
        """The messages that open an episode: the prompt, after any system prompt."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._llm.system_prompt and messages[0]["role"] not in _INSTRUCTING:
            return [{"role": "system", "content": self._llm.system_prompt}, *messages]
        return list(messages)

    def prompt_text(self, prompt: str | list[Message]) -> str:
        if self._templated:
            return self._template.render(*self._prepared(self._validated(prompt), is_prompt=True))
        if not isinstance(prompt, str):
            raise ValueError(
                f"chat messages need a chat template, and {self._why_raw()}; "
                "give the prompt as a string"
            )
        return f"{self._llm.system_prompt}\n\n{prompt}" if self._llm.system_prompt else prompt

    def check(self, prompt: str | list[Message]) -> None:
        """Raise as `prompt_text` would for a conversation of this shape, without rendering it."""
        if self._templated:
            self._template.fitted(*self._prepared(self._validated(prompt), is_prompt=True))
        else:
            self.prompt_text(prompt)

    def encode(self, texts: list[str]) -> list[list[int]]:
        texts = [valid_text(text) for text in texts]
        # A template writes its own special tokens; adding them again would double the BOS.
        encoded = self._tokenizer(texts, add_special_tokens=not self._templated, verbose=False)
        ids: list[list[int]] = encoded["input_ids"]
        bos = self._tokenizer.bos_token_id
        if not self._templated:  # raw text may spell out the BOS that the tokenizer also adds
            ids = [tokens[1:] if tokens[:2] == [bos, bos] else tokens for tokens in ids]
        return ids

    def context(self, messages: list[Message], last: Turn | None, opening: int = 0) -> list[int]:
        """The token ids for the next turn: the text that the model would be given in deployment.

        The ids of the `last` turn are kept if they spell the start of that text, since decoding
        and encoding may change them. If the template rewrites an earlier turn, all is encoded
        again. `opening` is the number of messages that are the prompt.
        """
        plain = normalised(messages)
        if last and opening and plain[opening - 1]["role"] == "assistant":
            plain[opening - 1]["content"] += plain.pop(opening)["content"]  # a continued reply
        plain, options = self._prepared(plain, is_prompt=last is None)
        replies = [number for number, m in enumerate(plain, 1) if m["role"] == "assistant"]
        text = self._template.render(plain, options, max(replies, default=0) if last else 0)
        text = valid_text(text)
        sampled = last.context + last.completion.tokens if last else []
        for kept in filter(None, [sampled, sampled[:-1]]):  # a template may change the stop token
            if text.startswith(known := self.decode(kept)):
                ids = kept + self.encode([text[len(known) :]])[0]
                if self.decode(ids) == text:
                    return ids
        return self.encode([text])[0]

    def with_tool_calls(self, reply: Message, turn: Turn) -> Message:
        """The model's reply, with the calls to `llm.tools` that its response template finds.

        Only some tokenizers have such a template. Otherwise `Toolbox` looks for calls as JSON.
        """
        if self._tools and getattr(self._tokenizer, "response_template", None):
            with ignoring(Exception, because="the model may write anything; Toolbox answers it"):
                parsed = self._tokenizer.parse_response(
                    turn.completion.tokens, prefix=turn.context, tools=self._tools
                )
                return normalised([reply | {"tool_calls": parsed.get("tool_calls")}])[0]
        return reply

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _why_raw(self) -> str:
        return "the model has none" if self._llm.chat_template else "llm.chat_template is false"

    def _validated(self, prompt: str | list[Message]) -> list[Message]:
        if isinstance(prompt, str):
            return self.opening(prompt)
        plain = normalised(prompt)
        if not any(m["content"].strip() or "tool_calls" in m for m in plain):
            raise ValueError("none of its messages has any text")
        return self.opening(plain)

    def _prepared(
        self, messages: list[Message], *, is_prompt: bool
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the options to pass to the template."""
        options = self._options(with_tools=not self.explains_tools)
        if is_prompt and (last := messages[-1])["role"] == "assistant":
            if "tool_calls" in last:
                raise ValueError("it ends with a tool call that has no result; add the result")
            if last["content"].strip():  # the row's author has begun the reply
                options = _CONTINUING | options
            else:
                messages = messages[:-1]
        return self._with_tools_as_text(messages) if self.explains_tools else messages, options

    def _options(self, *, with_tools: bool = True) -> dict[str, Any]:
        return {"tools": (self._tools or None) if with_tools else None} | self._arguments

    def _with_tools_as_text(self, messages: list[Message]) -> list[Message]:
        """The messages with the tools, their calls and their results written out as text."""
        listing = "\n".join(_function_json(tool) for tool in self._tools)
        system = [m["content"] for m in messages[:1] if m["role"] in _INSTRUCTING]
        instructions = "\n\n".join([*system, _HOW_TO_CALL.format(tools=listing)])
        plain = [{"role": "system", "content": instructions}]
        for message in messages[len(system) :]:
            if message["role"] == "tool":
                result = f"<tool_response>{message['content']}</tool_response>"
                message = {"role": "user", "content": result}
            elif calls := [_function_json(call) for call in message.get("tool_calls", ())]:
                written = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
                message = {"role": message["role"], "content": message["content"] + written}
            plain.append(message)
        return plain

    def _template_lists_tools(self) -> bool:
        asked = [{"role": "user", "content": "?"}]
        listed = self._template.render(asked, self._options())
        return listed != self._template.render(asked, self._options(with_tools=False))

    def _template_knows_tools(self) -> bool:
        """Whether the template lists tools, shows results, and writes calls as JSON."""
        call = {"name": "probe", "arguments": {"x": 1}}
        asked = {"role": "user", "content": "?"}
        called = {"role": "assistant", "content": ""}
        structured = called | {"tool_calls": [{"type": "function", "function": call}]}
        result = {"role": "tool", "name": "probe", "content": "31415"}
        try:
            written = self._template.apply([asked, structured, result], self._options())
            answered = self._template.apply([asked, called, result], self._options())
        except ValueError:
            return False
        is_listed = self._tools[0]["function"]["name"] in answered
        return is_listed and "31415" in answered and ("probe", {"x": 1}) in find_calls(written)


def _function_json(tool_or_call: dict[str, Any]) -> str:
    return json.dumps(tool_or_call["function"], ensure_ascii=False)


class Prompts:
    """The prompts of a data set, each checked against the limit on its length.

    A token holds at least one byte, so in a large data set only the long rows need tokenising.
    """

    def __init__(self, dataset: Dataset, chat: Chat, context: int | None, llm: LLMConfig):
        self.dataset, self._chat, self._key = dataset, chat, llm.prompt_key
        self.notes = list(dataset.notes)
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
        """The indices of the rows that are not skipped."""
        self.longest = int(lengths[fits].max(initial=0))
        """The longest prompt in tokens. For a large data set, this is an upper bound."""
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
        unbounded, continued = [], []
        for index in self.dataset.conversations:
            with self._errors_at(index):
                chat = self._chat.for_row(row := self.dataset[index])
                chat.check(prompt := row[self._key])
            if chat is not self._chat:
                unbounded.append(index)
            if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
                continued.append(index)
        if continued:
            self.notes.append(
                f"{len(continued)} of {len(self.dataset)} prompts end with an assistant's message, "
                f"which the model continues, as in {self.dataset.where(continued[0])}"
            )
        return np.array(unbounded, np.int64)

    @contextmanager
    def _errors_at(self, row: int) -> Iterator[None]:
        try:
            yield
        except ValueError as problem:
            raise InputError(f"{self.dataset.where(row)}: {problem}") from None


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
