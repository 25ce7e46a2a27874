"""Taking a model's reply apart into its reasoning, its content and its tool calls."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from headrace.llm.data.calls import Call, CallForm, Schemas, new_call
from headrace.llm.data.messages import normalised
from headrace.llm.types import Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The names that templates have for a message's reasoning."""
HARMONY_FINAL = "<|channel|>final<|message|>"
HARMONY_STOPS = ("<|call|>", "<|return|>")

_REASONING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_HARMONY_BOUNDARY = re.compile(r"<\|(?:end|call|return)\|>|<\|start\|>(?:assistant)?")
_HARMONY_TOKEN = re.compile(r"<\|(?:channel|message|constrain)\|>")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]*)")


@dataclass(frozen=True)
class Reply:
    """What a model wrote in one turn."""

    message: Message
    """Has `role` and `content`, and may have `reasoning_content` and `tool_calls`, without ids."""
    error: str | None = None
    """What to tell the model if it began a call that cannot be made. There are then no calls."""


@dataclass
class Parts:
    """The parts of a reply."""

    content: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    problem: str | None = None
    """Why a call cannot be parsed. Its text is then part of the content."""

    def message(self) -> Message:
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.calls}
        given = {key: value for key, value in optional.items() if value}
        return {"role": "assistant", "content": self.content, **given}


def reasoning_apart(text: str) -> tuple[str, str]:
    """Split a reply into its reasoning, whose opening tag the prompt may hold, and the rest."""
    for opener, closer in _REASONING_TAGS.items():
        reasoning, found, rest = text.partition(closer)
        if found:
            return reasoning.strip().removeprefix(opener), rest.lstrip()
    return "", text


def open_reasoning(prompt: str) -> str | None:
    """The tag that would close the reasoning that a prompt's last tag opens, if it does."""
    prompt = prompt.rstrip()
    return next((end for start, end in _REASONING_TAGS.items() if prompt.endswith(start)), None)


def split_reasoning(text: str, prompt: str) -> Parts:
    """Set apart the reasoning that begins a reply. If it is never closed, it is the whole reply."""
    closer, rest = open_reasoning(prompt), text.lstrip()
    for start, end in _REASONING_TAGS.items():
        if rest.startswith(start):
            closer, rest = end, rest.removeprefix(start)
            break
    if closer is None:
        return Parts(text)
    reasoning, _, content = rest.partition(closer)
    return Parts(content.lstrip(), reasoning.strip())


def split_calls(parts: Parts, form: CallForm, schemas: Schemas) -> Parts:
    """Take the calls out of the content."""
    try:
        outside, calls = form.split(parts.content, schemas)
    except ValueError as problem:
        return Parts(parts.content, parts.reasoning, problem=str(problem))
    return Parts(outside.strip(), parts.reasoning, calls) if calls else parts


def split_harmony(text: str, *, with_calls: bool) -> Parts:
    """Read gpt-oss's messages, each of which has a header with its channel and any recipient."""
    parts, content, preamble, reasoning = Parts(""), list[str](), list[str](), list[str]()
    for segment in filter(str.strip, _HARMONY_BOUNDARY.split(text)):
        header, has_body, body = segment.partition("<|message|>")
        channel = found[1] if (found := _CHANNEL.search(header)) else None
        if not (has_body or channel is not None or header.lstrip().startswith("to=")):
            header, body = "", segment  # the prompt wrote the header, or the model left it out
        if with_calls and (recipient := _RECIPIENT.search(header)) and channel != "final":
            try:
                if not has_body:
                    raise ValueError("it has no arguments")
                parts.calls = [new_call(recipient[1], body)]
            except ValueError as problem:
                parts.problem = str(problem)
                preamble.append(body)
            break  # a call ends the turn
        {"analysis": reasoning, "commentary": preamble}.get(channel or "", content).append(body)
    # The template refuses these tokens in a message's text.
    parts.content, parts.reasoning = (
        _HARMONY_TOKEN.sub(" ", "\n".join(texts)) for texts in (content or preamble, reasoning)
    )
    return parts


def split_by_tokenizer(
    tokenizer: Any, text: str, prompt: str, tools: list[dict[str, Any]]
) -> Parts:
    """Parse with the tokenizer's own `response_template`."""
    try:
        parsed = tokenizer.parse_response(text, prefix=prompt, tools=tools or None)
        (message,) = normalised([parsed | {"role": "assistant"}])
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [new_call(f["name"], json.dumps(f["arguments"])) for f in functions]
    except Exception as error:  # its parsers raise several kinds, and the model may write anything
        return Parts(text, problem=f"it could not be parsed ({type(error).__name__})")
    reasoning = next((str(message[key]) for key in REASONING_KEYS if message.get(key)), "")
    return Parts(message["content"], reasoning, calls)
