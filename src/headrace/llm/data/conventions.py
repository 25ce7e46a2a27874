"""How a chat template writes replies and tool calls, learnt by rendering small conversations."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from headrace.llm.data import replies
from headrace.llm.data.arguments import json_at
from headrace.llm.data.calls import (
    GLM_TAGS,
    QWEN_TAGS,
    BareJsonForm,
    CallForm,
    JsonForm,
    MistralForm,
    TagForm,
    find_calls,
    new_call,
    unwrapped,
    with_ids,
)
from headrace.llm.data.replies import Parts
from headrace.llm.data.template import Template
from headrace.llm.types import Message

_NAME, _ARGUMENTS = "example_tool", {"example_key": "example value"}
_PARAMETERS = {
    "type": "object",
    "properties": {"example_key": {"type": "string", "description": "Any text."}},
    "required": ["example_key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _NAME, "description": "An example.", "parameters": _PARAMETERS},
    }
]
_CALL = new_call(_NAME, _ARGUMENTS)
# In words, because Harmony's own tokens would end the message that quotes them.
_HARMONY_EXAMPLE = (
    f"a message to=functions.{_NAME} in the commentary channel, whose whole text is the "
    f"arguments: {json.dumps(_ARGUMENTS)}"
)
_MARKER = "31415"
_ASKED = {"role": "user", "content": "?"}
_TAG = r"<[^<>]+>|\[/?[A-Z_]+\]"
_HALF_A_TAG = re.compile(r"(?:<[^<>\s]*|\[[A-Z_]*)\Z")


@dataclass(frozen=True)
class Calling:
    """How a model is to call tools."""

    form: CallForm | None
    """None where Harmony's parser or the tokenizer's own finds the calls."""
    example: str
    """A call as the template writes it, to show to the model."""
    start: str
    """What follows the generation prompt in a reply that calls `_NAME`, up to its arguments."""

    @property
    def example_opener(self) -> str | None:
        """The last tag before the example's name."""
        tags: list[str] = re.findall(_TAG, self.example.partition(_NAME)[0])
        return tags[-1] if tags else None

    def opening(self, name: str | None) -> str:
        """The start of a reply that calls this tool, or any tool."""
        before, _, after = self.start.partition(_NAME)
        return before.rstrip(" ") if name is None else before + name + after


AS_TEXT = Calling(
    JsonForm("<tool_call>", "</tool_call>"),
    example='<tool_call>{"name": NAME, "arguments": {...}}</tool_call>',
    start=f'<tool_call>{{"name": "{_NAME}", "arguments":',
)
"""For a template that has no tool calls. A system message explains this form."""


class Conventions:
    """What a template does with given arguments. Each fact is found when it is first needed."""

    def __init__(self, tokenizer: Any, template: Template, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._template, self._arguments = tokenizer, template, arguments

    @cached_property
    def is_harmony(self) -> bool:
        """Whether replies are in gpt-oss's channels."""
        return replies.HARMONY_FINAL + _MARKER in self._render([_ASKED, _said(_MARKER)], tools=None)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The field from which the template reads an earlier reply's reasoning, if any."""
        for key in replies.REASONING_KEYS:
            for talk in ([_said("x")], _exchange(_CALL)):
                if _MARKER in self._render([_ASKED, talk[0] | {key: _MARKER}, *talk[1:]]):
                    return key
        return None

    @cached_property
    def inline_reasoning(self) -> str:
        """The format of reasoning at the start of a reply's content."""
        is_mistrals = "[THINK]" in str(self._tokenizer.chat_template)
        return "[THINK]{}[/THINK]" if is_mistrals else "<think>\n{}\n</think>\n\n"

    @cached_property
    def takes_system(self) -> bool:
        return _MARKER in self._render([{"role": "system", "content": _MARKER}, _ASKED], tools=None)

    @cached_property
    def alternates(self) -> bool:
        """Whether the template refuses two messages in a row from the user."""
        return not self._render([_ASKED, _ASKED], tools=None)

    @cached_property
    def writes_calls(self) -> bool:
        return _ARGUMENTS["example_key"] in self._render([_ASKED, _exchange(_CALL)[0]])

    @cached_property
    def takes_parallel_calls(self) -> bool:
        other = new_call(_NAME, {"example_key": _MARKER})
        return _MARKER in self._render([_ASKED, *_exchange(_CALL, other)])

    @cached_property
    def needs_structure(self) -> bool:
        """Whether a tool's result must follow `tool_calls`, and not just the text of a call."""
        as_text = [_said("x"), {"role": "tool", "name": _NAME, "content": _MARKER}]
        if _MARKER in self._render([_ASKED, *as_text, *as_text], prompt=True):
            return False
        return _MARKER in self._render([_ASKED, *_exchange(_CALL, result=_MARKER)], prompt=True)

    @cached_property
    def calling(self) -> Calling | None:
        """The template's own form of a call, or None if it has no tools.

        Raises `ValueError` if it writes calls in a form that no parser reads back.
        """
        if not self.writes_calls:
            return None
        prompt = self._render([_ASKED], prompt=True)
        written = self._reply_in(self._render([_ASKED, _exchange(_CALL)[0]]), prompt)
        example = replies.split_reasoning(written, prompt).content.strip()
        form = self._form_of(written, prompt, example)
        if self.is_harmony and not form:
            example = _HARMONY_EXAMPLE
        answered = self._render([_ASKED, *_exchange(_CALL, result=_MARKER)], prompt=True)
        if _NAME not in prompt or _MARKER not in answered:
            return None
        empty = self._render([_ASKED, _exchange(new_call(_NAME, {}))[0]])
        start = _shared_start(written, self._reply_in(empty, prompt))
        return Calling(form, example, start.rstrip(" {"))

    def has_plain_json_calls(self, tools: list[dict[str, Any]]) -> bool:
        """The test by which earlier releases chose between the template's calls and `AS_TEXT`."""
        call, options = new_call("probe", {"x": 1}), {"tools": tools} | self._arguments
        result = {"role": "tool", "name": "probe", "content": _MARKER}
        try:
            called = _said("") | {"tool_calls": [call]}
            written = self._template.apply([_ASKED, called, result], options)
            answered = self._template.apply([_ASKED, _said(""), result], options)
        except ValueError:
            return False
        is_listed = tools[0]["function"]["name"] in answered
        return is_listed and _MARKER in answered and call in find_calls(written)

    def _form_of(self, written: str, prompt: str, example: str) -> CallForm | None:
        """The first form that reads the example back."""
        if self.is_harmony and replies.split_harmony(written, with_calls=True).calls == [_CALL]:
            return None
        renamed = Parts(example.replace(_NAME, "other"))  # or a delimiter could hold the name
        for form in _candidates(example):
            calls = replies.split_calls(renamed, form, {"other": _PARAMETERS}).calls
            if calls == [new_call("other", _ARGUMENTS)]:
                return form
        if getattr(self._tokenizer, "response_template", None):
            parts = replies.split_by_tokenizer(self._tokenizer, written, prompt, _TOOLS)
            if parts.calls == [_CALL]:
                return None
        raise ValueError(
            f"the model's chat template writes a tool call as {example!r:.300}, which is a form "
            "that Headrace cannot parse. Choose another model, or give its tokenizer a "
            "response_template that reads this form"
        )

    def _reply_in(self, whole: str, prompt: str) -> str:
        """What the model would write after `prompt`, for the reply that ends `whole`."""
        head, _, ending = self._render([_ASKED, _said(_MARKER)]).rpartition(_MARKER)
        whole = whole.removesuffix(ending)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        shared = _shared_start(head, whole)
        return (replies.open_reasoning(prompt) or "") + whole.removeprefix(shared)

    def _render(self, messages: list[Message], *, prompt: bool = False, tools: Any = _TOOLS) -> str:
        """The text, or "" if the template refuses the messages. It may leave any of them out."""
        options = {"tools": tools} | self._arguments | {"add_generation_prompt": prompt}
        try:
            return self._template.render(messages, options, history=len(messages))
        except ValueError:
            return ""


def _shared_start(first: str, second: str) -> str:
    """The text with which both begin, without the part of a tag in which they differ."""
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return _HALF_A_TAG.sub("", first[: len(list(same))])


def _said(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _exchange(*calls: dict[str, Any], result: str = "done") -> list[Message]:
    """A reply that makes these calls, and their results."""
    made = with_ids(list(calls), 0)
    answer = {"role": "tool", "name": _NAME, "content": result}
    return [_said("") | {"tool_calls": made}, *(answer | {"tool_call_id": c["id"]} for c in made)]


EXCHANGE = [_ASKED, *_exchange(_CALL)]
"""The shortest conversation that has a call and its result."""


def _candidates(example: str) -> Iterator[CallForm]:
    """The forms that an example may be in, each with the example's own delimiters."""
    yield MistralForm("[TOOL_CALLS]", "")
    yield TagForm("<tool_call>", "</tool_call>", GLM_TAGS)
    if tagged := re.search(r"(?s)<function=.*</function>", example):
        opener, closer = _delimiters(example, *tagged.span())
        if opener:
            padding = "\n" if "\n</parameter>" in example else ""
            yield TagForm(opener, closer, replace(QWEN_TAGS, padding=padding))
    if not (found := re.search(r'(?:\[\s*)?\{\s*"', example)):
        return
    try:
        value, end = json_at(example, found.start())
    except ValueError:
        return
    function = unwrapped(value[0] if isinstance(value, list) else value)
    name_key = next((key for key in function if function[key] == _NAME), "name")
    arguments_key = next((key for key in function if function[key] == _ARGUMENTS), "arguments")
    opener, closer = _delimiters(example, found.start(), end)
    yield (JsonForm if opener else BareJsonForm)(opener, closer, name_key, arguments_key)


def _delimiters(example: str, start: int, end: int) -> tuple[str, str]:
    """The text on each side of a span: the nearest tag if it has one there, or else all of it."""
    before, after = example[:start].strip(), example[end:].strip()
    opener, closer = re.search(f"(?:{_TAG})\\Z", before), re.match(_TAG, after)
    return opener[0] if opener else before, closer[0] if closer else after
