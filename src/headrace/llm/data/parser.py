"""The one parser of replies, which `llm.tools` and the endpoint share."""

from typing import Any

from headrace.errors import suggest
from headrace.llm.data import replies
from headrace.llm.data.calls import Call, CallForm, JsonForm, find_calls, without_thoughts
from headrace.llm.data.conventions import AS_TEXT, Calling
from headrace.llm.data.replies import Parts, Reply

# Models read this text, so rewording it changes the runs that have the system text for tools.
_NOT_JSON = 'Error: a call is one JSON object, with "name" and "arguments"'


class ReplyParser:
    """Parses the replies of a model that is offered `tools`, and calls them by `calling`."""

    def __init__(
        self,
        tokenizer: Any,
        tools: list[dict[str, Any]],
        calling: Calling | None,
        *,
        is_harmony: bool,
    ) -> None:
        self._tokenizer, self._tools, self._calling = tokenizer, tools, calling
        self._is_harmony = is_harmony
        self._schemas = {t["function"]["name"]: t["function"].get("parameters") for t in tools}

    def opening(self, name: str | None) -> str:
        if not self._calling:
            raise ValueError("a call cannot be forced, because there are no tools")
        return self._calling.opening(name)

    def parse(self, text: str, prompt: str, *, lenient: bool) -> Reply:
        """Parse `text`, which follows a prompt that ends with `prompt`.

        `lenient` is for `llm.tools` and `llm.env`, which check names and arguments themselves.
        Where calls are JSON, it also takes one that lacks its delimiters.
        """
        if not self._calling:  # an environment may have tools of its own
            return Reply(self._split_reasoning(text, prompt, with_calls=lenient).message())
        if lenient and self._calling is AS_TEXT and not self._is_harmony:
            return self._parse_loosely(text, prompt)
        parts = self._split(text, prompt, self._calling)
        if lenient and not parts.calls and (calls := _stray_calls(parts, self._calling.form)):
            return Reply(Parts("", parts.reasoning, calls).message())
        if parts.problem:
            error = f"Error: no tool was called, because a call is malformed: {parts.problem}."
            return Reply(parts.message(), f"{error} Write it like this:\n{self._calling.example}")
        for name in (call["function"]["name"] for call in parts.calls):
            if not lenient and name not in self._schemas:
                error = f"Error: there is no tool {name!r:.60}; {suggest(name[:60], self._schemas)}"
                return Reply(self._split_reasoning(text, prompt).message(), error)
        return Reply(parts.message())

    def _split(self, text: str, prompt: str, calling: Calling) -> Parts:
        if form := calling.form:
            closer = replies.open_reasoning(prompt)
            if closer and closer not in text and text.rstrip().endswith(form.closer):
                # A model may go on to its calls without closing what the prompt opened.
                unclosed = replies.split_calls(Parts(text), form, self._schemas)
                if unclosed.calls:
                    return Parts("", unclosed.content, unclosed.calls)
            return replies.split_calls(self._split_reasoning(text, prompt), form, self._schemas)
        if self._is_harmony:
            return replies.split_harmony(text, with_calls=True)
        parts = replies.split_by_tokenizer(self._tokenizer, text, prompt, self._tools)
        opener = calling.example_opener
        if not (parts.calls or parts.problem) and opener and opener in text:
            return Parts(text, problem="it could not be parsed")
        return parts

    def _split_reasoning(self, text: str, prompt: str, *, with_calls: bool = False) -> Parts:
        if self._is_harmony:
            return replies.split_harmony(text, with_calls=with_calls)
        return replies.split_reasoning(text, prompt)

    def _parse_loosely(self, text: str, prompt: str) -> Reply:
        """Find a call anywhere, since a model that was never trained on tools is seldom exact."""
        calls: list[Call] = []
        if getattr(self._tokenizer, "response_template", None):
            calls = replies.split_by_tokenizer(self._tokenizer, text, prompt, self._tools).calls
        calls = calls or find_calls(text)
        is_malformed = not calls and "<tool_call>" in without_thoughts(text)
        return Reply(Parts(text, calls=calls).message(), _NOT_JSON if is_malformed else None)


def _stray_calls(parts: Parts, form: CallForm | None) -> list[Call]:
    """JSON calls that lack their delimiters. There are none if a delimited call is broken."""
    if not isinstance(form, JsonForm):
        return []
    found = find_calls(parts.content)
    calls = [call for call in found if isinstance(call["function"]["arguments"], dict)]
    return [] if form.opener and len(calls) < parts.content.count(form.opener) else calls
