"""A tokenizer's response template finds the tool calls that are not written as JSON."""

import asyncio

import pytest
import transformers as tf
from support.templates import PYTHONIC, byte_tokenizer

from headrace.config.llm import LLMConfig
from headrace.llm.data.chat import Chat
from headrace.llm.envs.tools import Toolbox
from headrace.text import release

TAGGED = "<tool_call><function=total><parameter=numbers>[20, 22]</parameter></function></tool_call>"
AS_JSON = '<tool_call>{"name": "total", "arguments": {"numbers": [20, 22]}}</tool_call>'
AS_TAGS = {
    "open_pattern": r"<tool_call><function=(?P<name>\w+)>",
    "close": "</function></tool_call>",
    "repeats": True,
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>(?P<value>.*?)</parameter>"},
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
STRICT_JSON = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
NEEDS_TEMPLATES = pytest.mark.skipif(
    release(tf.__version__) < (5, 15), reason="older ones parse no tool calls"
)


def total(numbers: list[int]) -> int:
    return sum(numbers)


@pytest.mark.parametrize(
    ("calls_field", "said", "results"),
    [
        pytest.param(AS_TAGS, TAGGED, ["42"], marks=NEEDS_TEMPLATES),
        (AS_TAGS, AS_JSON, ["42"]),
        (AS_TAGS, "It is 42.", []),
        (STRICT_JSON, "<tool_call>{</tool_call>", ["Error"]),
        (None, TAGGED, ["Error"]),
        (None, AS_JSON, ["42"]),
    ],
)
def test_a_call_is_read_by_the_template_or_else_as_json(calls_field, said, results):
    tokenizer = byte_tokenizer("[assistant]")
    if calls_field:
        fields = {"tool_calls": calls_field, "content": {"content": "text"}}
        tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    toolbox = Toolbox([total])
    chat = Chat(tokenizer, LLMConfig(model="m", data="d", reward="r"), toolbox.schemas)
    (context,) = chat.encode([f"{TAGGED}[assistant]"])

    reply = chat.parse(said, context, lenient=True)
    messages, _, _ = asyncio.run(toolbox.step(reply.message))
    told = [reply.error] if reply.error else [message["content"] for message in messages]
    assert [text[:5] for text in told] == results


@NEEDS_TEMPLATES
def test_it_reads_a_form_that_would_otherwise_be_refused():
    tokenizer = byte_tokenizer(PYTHONIC)
    calls = AS_TAGS | {
        "open_pattern": r"<call>(?P<name>\w+)\(",
        "close": ")</call>",
        "content_args": {"tag_pattern": r'(?P<key>\w+)="?(?P<value>.*?)"?,$'},
    }
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    chat = Chat(tokenizer, LLMConfig(model="m", data="d", reward="r"), Toolbox([total]).schemas)

    assert chat.added_text is None
    (call,) = chat.parse("<call>total(numbers=[20, 22],)</call>", []).message["tool_calls"]
    assert call["function"] == {"name": "total", "arguments": {"numbers": [20, 22]}}
    assert "<call>example_tool(" in chat.parse("<call>total</call>", []).error
    assert chat.parse("It is 42.", []).message == {"role": "assistant", "content": "It is 42."}
