"""A model's chat template in both directions: from messages to text, and from a reply back."""

import copy
import functools
import json
from collections.abc import Sequence
from typing import Any

from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.data import earlier_turns
from headrace.llm.data.conventions import AS_TEXT, EXCHANGE, Conventions
from headrace.llm.data.messages import (
    INSTRUCTING,
    normalised,
    refuse_images,
    template_arguments_of,
    tools_of,
)
from headrace.llm.data.parser import ReplyParser
from headrace.llm.data.replies import HARMONY_STOPS, Reply, open_reasoning
from headrace.llm.data.template import Template
from headrace.llm.limits import valid_text
from headrace.llm.types import Message, Row

_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}
_ASKED = [{"role": "user", "content": "?"}]
_REMEMBERED = 256
_TAIL_TOKENS = 64  # enough for the generation prompt, even at one token for each character
_BLANK_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Chat:
    """A tokenizer and its chat template, with the run's system prompt, tools and arguments.

    Its methods raise `ValueError` for messages that the model cannot be given. With
    `legacy_calls`, every template but those with plain JSON calls gets the system text for tools.
    """

    def __init__(
        self,
        tokenizer: Any,
        llm: LLMConfig,
        tools: Sequence[dict[str, Any]] = (),
        *,
        legacy_calls: bool = False,
    ) -> None:
        self._tokenizer, self._llm, self._legacy_calls = tokenizer, llm, legacy_calls
        self._template, self._arguments = Template(tokenizer), llm.chat_template_args
        self._templated = llm.chat_template and bool(tokenizer.chat_template)
        if llm.chat_template_args and not self._templated:
            raise InputError(f"llm.chat_template_args is set, but {llm.model} has no chat template")
        if llm.has_turns and not self._templated:
            needing = "agents" if llm.has_agent else "llm.env and llm.tools"
            raise InputError(f"{needing} need a chat template, and {self._why_raw()}")
        # Copies of this object share these two caches.
        self._conventions_for = functools.lru_cache(_REMEMBERED)(self._find_conventions)
        self._copy_for = functools.lru_cache(_REMEMBERED)(self._copy_with)
        self._arguments_key = json.dumps(self._arguments, default=str)
        try:
            self._offer(list(tools))
        except ValueError as problem:
            raise InputError(f"{llm.model} cannot be given tools: {problem}") from None

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a turn in the template's format, which a model may not declare."""
        stops = self.encode(list(HARMONY_STOPS)) if self._is_harmony else []
        return frozenset(ids[0] for ids in stops if len(ids) == 1)

    @property
    def needs_structure(self) -> bool:
        """Whether the template takes a tool's result only after a message with `tool_calls`."""
        return not self.added_text and self._conventions.needs_structure

    @property
    def tools(self) -> list[dict[str, Any]]:
        return self._tools

    @property
    def is_templated(self) -> bool:
        return self._templated

    @property
    def inline_reasoning(self) -> str:
        return self._conventions.inline_reasoning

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
        chat._arguments_key = json.dumps(chat._arguments, default=str)
        if tools:  # calls to these are not run, so any form of them will do
            chat._tools = tools
            chat.added_text = None if chat._lists_tools() else earlier_turns.tools_text(tools)
        return chat

    def with_tools(self, schemas: Sequence[dict[str, Any]]) -> "Chat":
        """A copy that offers these tools alone. Raises if calls to them could not be parsed."""
        return self._copy_for(self._arguments_key, json.dumps(list(schemas)))

    def opening(self, prompt: str | list[Message]) -> list[Message]:
        """The messages that open an episode: the prompt, after any system prompt."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._llm.system_prompt and messages[0]["role"] not in INSTRUCTING:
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

    def encode_plain(self, text: str) -> list[int]:
        """Encode text that does not begin a sequence, and so gets no special token."""
        encoded = self._tokenizer(valid_text(text), add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def render(
        self,
        messages: list[Message],
        history: int = 0,
        *,
        generation_prompt: bool = True,
        new_turn: bool = False,
    ) -> str:
        """The template's text for normalised messages. `llm.system_prompt` is not added.

        The model has seen the first `history` of them, so the template may leave those out. With
        `generation_prompt`, a last message that is the assistant's is continued, unless `new_turn`.
        """
        if not self._templated:
            raise ValueError(f"chat messages need a chat template, and {self._why_raw()}")
        unseen = len(messages) - history if generation_prompt else 0
        is_prompt = generation_prompt and not new_turn
        fitted = earlier_turns.with_reasoning(messages, self._conventions)
        if not self.added_text:
            fitted = earlier_turns.with_calls(fitted, self._conventions)
        fitted, options = self._prepared(fitted, is_prompt=is_prompt)
        if not generation_prompt:
            options["add_generation_prompt"] = False
        seen = max(len(fitted) - unseen, 0) if history or not generation_prompt else 0
        return valid_text(self._template.render(fitted, options, seen))

    def parse(self, text: str, context: list[int], *, lenient: bool = False) -> Reply:
        """Take apart the text that follows `context`. `lenient` is as `ReplyParser` describes."""
        return self._parser.parse(text, self.decode(context[-_TAIL_TOKENS:]), lenient=lenient)

    def answer(self, text: str) -> str | None:
        """The text for rewards to score, if not the whole reply: Harmony's final message."""
        return self.parse(text, [], lenient=True).message["content"] if self._is_harmony else None

    def call_opening(self, name: str | None) -> str:
        """The text that, after the generation prompt, forces a call to this tool or to any."""
        closer = open_reasoning(self.render(_ASKED)) if self.added_text else None
        return (closer or "") + self._parser.opening(name)

    def history_note(self) -> str | None:
        """Say whether the template rewrites earlier turns, and what that costs."""
        said = {"role": "assistant", "content": "27182", "reasoning_content": "31415"}
        talk = [*self.opening(_ASKED), said, {"role": "user", "content": "!"}]
        try:
            prompt, later = self.render(talk[:-2]), self.render(talk, len(talk) - 1)
        except ValueError:  # a run's own conversations get this error where they meet it
            return None
        if "31415" not in later and "27182" in later:
            change = "drops the reasoning of earlier turns at each user's message"
        elif "27182" not in later or not later.startswith(prompt):
            change = "rewrites earlier turns at each user's message"
        else:
            return None
        return (
            f"the chat template {change}. The turn after such a message does not extend the last "
            "one, so its context is computed again from the first change, in sampling and in "
            "training: the cost of an episode can grow with the square of its turns"
        )

    @property
    def _conventions(self) -> Conventions:
        return self._conventions_for(self._arguments_key)

    @property
    def _is_harmony(self) -> bool:
        return self._templated and self._conventions.is_harmony

    def _find_conventions(self, arguments: str) -> Conventions:
        return Conventions(self._tokenizer, self._template, json.loads(arguments))

    def _copy_with(self, arguments: str, tools: str) -> "Chat":
        chat = copy.copy(self)
        chat._arguments, chat._arguments_key = json.loads(arguments), arguments
        chat._offer(json.loads(tools))
        return chat

    def _offer(self, tools: list[dict[str, Any]]) -> None:
        """Set the tools, and choose how the model is told of them and how it calls them."""
        self._tools, calling = tools, None
        if tools and not self._templated:
            raise ValueError(f"tools need a chat template, and {self._why_raw()}")
        if tools:
            is_legacy = self._legacy_calls and not self._is_harmony  # whose tools never ran
            is_legacy = is_legacy and not self._conventions.has_plain_json_calls(tools)
            calling = AS_TEXT if is_legacy else self._conventions.calling or AS_TEXT
        self.added_text = earlier_turns.tools_text(tools) if calling is AS_TEXT else None
        """The system text that offers the tools, if the template cannot."""
        if tools:  # a template that cannot go on after a call is refused now
            try:
                self.render(EXCHANGE, len(EXCHANGE))
            except ValueError:  # the APIs let a tool leave out fields that some templates read
                self._tools = [t | {"function": _BLANK_TOOL | t["function"]} for t in tools]
                self.render(EXCHANGE, len(EXCHANGE))
        self._parser = ReplyParser(self._tokenizer, tools, calling, is_harmony=self._is_harmony)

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
        options = self._options(with_tools=not self.added_text)
        if is_prompt and (last := messages[-1])["role"] == "assistant":
            if "tool_calls" in last:
                raise ValueError("it ends with a tool call that has no result; add the result")
            if last["content"].strip():  # the row's author has begun the reply
                options = _CONTINUING | options
            else:
                messages = messages[:-1]
        if self.added_text:
            messages = earlier_turns.as_text(messages, self._conventions, self.added_text)
        return messages, options

    def _options(self, *, with_tools: bool = True) -> dict[str, Any]:
        return {"tools": (self._tools or None) if with_tools else None} | self._arguments

    def _lists_tools(self) -> bool:
        listed = self._template.render(_ASKED, self._options())
        return listed != self._template.render(_ASKED, self._options(with_tools=False))
