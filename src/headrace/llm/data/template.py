"""Rendering normalised messages as text, through a chat template."""

import functools
import itertools
import json
import re
from typing import Any, NamedTuple

import jinja2

from headrace.llm.types import Message

_SHAPES_REMEMBERED = 4096
_DEVELOPER = re.compile(r"""['"]developer\\?['"]""")  # as a role, and not as a word in a sentence

MessageOutline = tuple[tuple[str, bool, int], ...]
"""For each message: its role, whether it has text, and its number of tool calls."""


class _Form(NamedTuple):
    content_as_parts: bool
    arguments_as_text: bool
    no_content_as_none: bool


class Template:
    """A tokenizer's chat template, which renders normalised messages and drops none of them.

    Templates disagree on the form of their input, and most silently skip what is in another form.
    So each shape of conversation is first rendered with markers in place of its texts, in one form
    after another, until all the markers appear.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._knows_developer = bool(_DEVELOPER.search(str(tokenizer.chat_template)))
        self._form_for = functools.lru_cache(_SHAPES_REMEMBERED)(self._find_form)

    def render(self, messages: list[Message], options: dict[str, Any], history: int = 0) -> str:
        return self.apply(self.fitted(messages, options, history), options)

    def fitted(
        self, messages: list[Message], options: dict[str, Any], history: int = 0
    ) -> list[Message]:
        """The messages in a form from which the template leaves nothing out.

        The model has seen the first `history` of them, so the template may leave those out.
        """
        if not self._knows_developer:  # the API's newer name for the same role
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        shape = tuple(
            (m["role"], bool(m["content"]), len(m.get("tool_calls", ()))) for m in messages
        )
        key, brief = json.dumps(options, default=str), _without_repeats(shape[:history])
        try:
            form = self._form_for(brief + shape[history:], key, len(brief))
        except ValueError:  # try the whole shape, whose error has the messages' own numbers
            form = self._form_for(shape, key, history)
        return _in_form(messages, form)

    def apply(self, messages: list[Message], options: dict[str, Any]) -> str:
        """Render the messages as they are, with no check that all of them appear."""
        options = {"add_generation_prompt": True, "tokenize": False} | options
        try:
            text: str = self._tokenizer.apply_chat_template(messages, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"the model's chat template refuses it: {error}") from None
        return text

    def _find_form(self, shape: MessageOutline, options: str, history: int) -> _Form:
        messages, markers = _marked(shape)
        problems, forgetful = [], {}
        for form in itertools.starmap(_Form, itertools.product([False, True], repeat=3)):
            try:
                text = self.apply(_in_form(messages, form), json.loads(options))
            except ValueError as refusal:
                problems.append(str(refusal))
                continue
            dropped = [part for marker, part in markers.items() if marker not in text]
            if not dropped:
                return form
            if unseen := [what for number, what in dropped if number > history]:
                problems.append(
                    f"the model's chat template leaves out {unseen[0]}; "
                    "rewrite the conversation without that, or choose another model"
                )
            else:
                forgetful[form] = len(dropped)
        if forgetful:
            return min(forgetful, key=forgetful.__getitem__)
        raise ValueError(problems[0])


def _without_repeats(shape: MessageOutline) -> MessageOutline:
    """Keep one turn of each kind, and the last, so that a growing conversation has few shapes."""
    starts = [at for at, (role, _, _) in enumerate(shape) if role == "assistant"]
    turns = [shape[start:end] for start, end in itertools.pairwise([0, *starts, len(shape)])]
    return tuple(itertools.chain(*dict.fromkeys(turns[:-1]), turns[-1]))


def _in_form(messages: list[Message], form: _Form) -> list[Message]:
    if not any(form):
        return messages

    def as_text(given: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(given["function"]["arguments"], ensure_ascii=False)
        return given | {"function": given["function"] | {"arguments": text}}

    changed = [dict(message) for message in messages]
    for message in changed:
        if "tool_calls" in message and form.arguments_as_text:
            message["tool_calls"] = [as_text(call) for call in message["tool_calls"]]
        if "tool_calls" in message and form.no_content_as_none and not message["content"]:
            message["content"] = None
        elif form.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return changed


def _marked(shape: MessageOutline) -> tuple[list[Message], dict[str, tuple[int, str]]]:
    """A conversation of that shape, and for each marker its message's number and description."""
    markers: dict[str, tuple[int, str]] = {}
    messages: list[Message] = []

    def marker(what: str) -> str:
        made = f"73{len(markers):05}37"  # also a call id that Mistral accepts
        markers[made] = len(messages) + 1, what
        return made

    open_calls = []
    for number, (role, has_text, calls) in enumerate(shape, 1):
        message: Message = {"role": role, "content": ""}
        if has_text:  # text beside a call is reasoning, which a template may drop on purpose
            message["content"] = "x" if calls else marker(f"message {number}, of the role {role!r}")
        if calls:
            what = f"a tool call in message {number}"
            functions = [
                {"name": marker(what), "arguments": {"x": marker(what)}} for _ in range(calls)
            ]
            open_calls = [{"type": "function", "id": f["name"], "function": f} for f in functions]
            message["tool_calls"] = list(open_calls)
        elif role == "tool":
            message |= {"name": "probe", "tool_call_id": "0" * 9}
            if open_calls:
                message["tool_call_id"] = open_calls.pop(0)["id"]
        messages.append(message)
    return messages, markers
