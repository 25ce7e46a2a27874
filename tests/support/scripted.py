"""A `Session` that gives replies written in advance, and what the endpoint's tests share."""

import asyncio
import threading

from headrace.llm.endpoint.types import ChatReply

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Look up the weather.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
QUESTION = {"role": "user", "content": "Is it warm?"}


def call(call_id, city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"type": "function", "function": function, "id": call_id}


def result(call_id, content):
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": "weather"}


def reply(content, finish_reason="stop", stop_string=None, **fields):
    message = {"role": "assistant", "content": content, **fields}
    return ChatReply(message, finish_reason, 11, 7, stop_string)


CALLING = reply(
    "Let me look.",
    "tool_calls",
    reasoning_content="I need\ntwo cities.",
    tool_calls=[call("aaaaaaaa1", "Zürich"), call("aaaaaaaa2", '東京\u2028"x"')],
)
ONLY_CALLING = reply("", "tool_calls", tool_calls=[call("bbbbbbbb1", "Oslo")])
ANSWER = reply("It is warm. ☀\n", reasoning_content="Both say so.")
NEVER = object()
"""In a script, a reply that never comes."""


class Scripted:
    """Gives its replies in order, raising those that are errors, and then repeats the last."""

    def __init__(self, *replies):
        self.replies = list(replies or [ANSWER])
        self.requests = []
        self.waiting, self.cancelled = threading.Event(), threading.Event()

    async def reply(self, request):
        self.requests.append(request)
        scripted = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(scripted, BaseException):
            raise scripted
        if scripted is NEVER:
            self.waiting.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled.set()
        return scripted
