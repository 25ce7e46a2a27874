"""`headrace chat`: a conversation with a checkpoint, on the standard streams.

Only the model's answers go to stdout. Its reasoning, the input prompt and notes go to stderr.
"""

import os
import sys
from collections import deque
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from headrace.core.signals import interrupts_deferred
from headrace.diagnose.redact import printable
from headrace.evaluate import note
from headrace.llm.endpoint.types import ChatReply, ChatRequest, ContextLengthError, RequestError
from headrace.llm.limits import longest_text
from headrace.llm.types import Message
from headrace.serve.model import ServedModel

_LAG_TOKENS = 12  # more than any tag or character is split into
_REASONING, _CONTENT = "reasoning_content", "content"


class ReplyPrinter:
    """Prints a reply as it grows.

    An unfinished tag reads as text, so text is printed only once it has stayed for some tokens.
    """

    def __init__(self) -> None:
        self._drafts: deque[Message] = deque([{}], maxlen=_LAG_TOKENS)
        self._part, self._printed = "", {_REASONING: "", _CONTENT: ""}

    def draft(self, message: Message) -> None:
        self._drafts.append(message)
        for part, printed in self._printed.items():
            stable = os.path.commonprefix([_text(draft, part) for draft in self._drafts])  # noqa: RUF071
            if stable and (part == _REASONING or not self._is_reasoning_behind(message)):
                self._extend(part, stable if stable.startswith(printed) else printed)

    def finish(self, message: Message) -> None:
        for part in self._printed:
            self._extend(part, _text(message, part))
        self._switch(_CONTENT)
        self._switch("")

    def _is_reasoning_behind(self, message: Message) -> bool:
        return self._printed[_REASONING] != _text(message, _REASONING)

    def _extend(self, part: str, text: str) -> None:
        if not text.startswith(self._printed[part]):  # a late tag has changed what the text was
            self._switch("")
            self._printed[part] = ""
        if new := text[len(self._printed[part]) :]:
            self._switch(part)
            self._write(new)
            self._printed[part] = text

    def _switch(self, part: str) -> None:
        if part != self._part:
            self._write("\n" if self._part else "")
            self._part = part
            self._write("reasoning: " if part == _REASONING else "")

    def _write(self, text: str) -> None:
        print(text, end="", file=sys.stderr if self._part == _REASONING else sys.stdout, flush=True)


def _text(message: Message, part: str) -> str:
    return printable(message.get(part, "")).strip()


class TerminalChat:
    """Answers each line of stdin. A model with no chat template continues each line by itself."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._messages: list[Message] = []

    def run(self) -> None:
        if not self._model.has_template:
            note("the run used no chat template, so each line is continued as raw text, by itself")
        while line := _read_line():
            if line.strip():
                self._answer(line.rstrip("\r\n"))

    def _answer(self, text: str) -> None:
        printer = ReplyPrinter()
        try:
            reply = self._wait_for(self._reply(text), printer)
        except ContextLengthError as error:
            note(f"that line does not fit in the context of {error.limit:,} tokens; shorten it")
        except RequestError as error:
            note(printable(str(error)))
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print(file=sys.stderr)
            note("stopped; that line and its reply are left out of the conversation")
        else:
            printer.finish(reply.message)
            if reply.finish_reason == "length":
                note(f"the reply was cut off after {reply.completion_tokens:,} tokens")

    async def _reply(self, text: str) -> ChatReply:
        if not self._model.has_template:
            return await self._continue(text)
        kept, asked = self._messages, {"role": "user", "content": text}
        while True:
            try:
                reply = await self._model.reply(ChatRequest([*kept, asked]))
            except ContextLengthError:
                if not kept:
                    raise
                # Half, and not the least that would do, so that replies have room again.
                kept = kept[len(kept) - len(kept) // 4 * 2 :]
                continue
            if dropped := len(self._messages) - len(kept):
                note(f"the context is full, so the {dropped} oldest messages were dropped")
            self._messages = [*kept, asked, reply.message]
            return reply

    async def _continue(self, text: str) -> ChatReply:
        model = self._model
        (prompt,) = model.chat.encode([model.chat.prompt_text(text[: longest_text(model.context)])])
        if (room := model.context - len(prompt)) < 1:
            raise ContextLengthError(len(prompt), model.context, "shorten it")
        request = model.defaults(ChatRequest([]))
        length = min(room, request.max_new_tokens)
        turn = await model.generate(replace(request, prompt=prompt, max_new_tokens=length))
        message, completion = model.chat.parse(turn.text, prompt).message, turn.completion
        return ChatReply(
            message, completion.finish_reason or "stop", len(prompt), len(completion.tokens)
        )

    def _wait_for(self, reply: Coroutine[Any, Any, ChatReply], printer: ReplyPrinter) -> ChatReply:
        model = self._model
        task = model.loop.create_task(reply)
        try:
            model.loop.step()
            while not task.done():
                with interrupts_deferred():  # the engine must finish its step to be used again
                    model.advance()
                for request, tokens in model.engine.running():
                    text = model.chat.decode(tokens)
                    printer.draft(model.chat.parse(text, request.prompt).message)
        except KeyboardInterrupt:
            task.cancel()
            model.loop.step()
            raise
        return task.result()


def _read_line() -> str:
    """Return the next line with its newline, or "" at the end of the input."""
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().removeprefix("\ufeff")
