"""What is passed on, ignored and refused in a request's body."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from scripted import FUNCTION, QUESTION, SCHEMA, TOOL

CHAT, RESPONSES, MESSAGES = "chat/completions", "responses", "messages"
BODIES = {
    CHAT: {"model": "any", "messages": [QUESTION], "tools": [TOOL]},
    RESPONSES: {"model": "any", "input": [QUESTION], "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {
        "model": "any",
        "messages": [QUESTION],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    },
}


@pytest.fixture
def post(server, key):
    def post(route, fields, **headers):
        body = fields if isinstance(fields, bytes) else json.dumps(BODIES[route] | fields)
        connection.request("POST", f"/v1/{route}", body, {"x-api-key": key, **headers})
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, body=json.load(response))

    with closing(HTTPConnection(urlsplit(server.base_url).netloc, timeout=60)) as connection:
        yield post


def said(content, role="user", **fields):
    return [{"role": role, "content": content, **fields}]


def called(arguments, call_id="x"):
    function = {"name": "weather", "arguments": arguments}
    return said(None, "assistant", tool_calls=[{"id": call_id, "function": function}])


@pytest.mark.parametrize(
    ("route", "fields", "passed"),
    [
        (CHAT, {"max_tokens": 5, "max_completion_tokens": 6.0}, {"max_tokens": 6}),
        (CHAT, {"stop": "END"}, {"stop": ("END",)}),
        (CHAT, {"tool_choice": "none"}, {"tool_choice": "none", "parallel_tool_calls": True}),
        (CHAT, {"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        (CHAT, {"tool_choice": TOOL}, {"tool_choice": "required", "required_tool": "weather"}),
        (
            CHAT,
            {"temperature": 0, "seed": 3, "presence_penalty": 0, "frequency_penalty": 0.5},
            {"sampling": {"temperature": 0, "seed": 3, "frequency_penalty": 0.5}},
        ),
        (RESPONSES, {"max_output_tokens": 5}, {"max_tokens": 5}),
        (RESPONSES, {"tool_choice": "required"}, {"tool_choice": "required"}),
        (RESPONSES, {"tool_choice": BODIES[RESPONSES]["tools"][0]}, {"required_tool": "weather"}),
        (MESSAGES, {"top_k": 4, "top_p": 0.5}, {"sampling": {"top_k": 4, "top_p": 0.5}}),
        (MESSAGES, {"stop_sequences": ["a", ""]}, {"stop": ("a",)}),
        (MESSAGES, {"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            MESSAGES,
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "required_tool": None, "parallel_tool_calls": False},
        ),
        (MESSAGES, {"tool_choice": {"type": "tool", **FUNCTION}}, {"required_tool": "weather"}),
        (
            MESSAGES,
            {"system": [{"type": "text", "text": "S"}], "messages": said("a") + said("b")},
            {"messages": said("S", "system") + said("a\n\nb")},
        ),
        (
            MESSAGES,
            {"messages": said([{"type": "tool_result", "tool_use_id": "a" * 9, "is_error": True}])},
            {"messages": said("Error: ", "tool", tool_call_id="a" * 9)},
        ),
    ],
)
def test_parameters_are_passed_on(post, session, route, fields, passed):
    assert post(route, fields).status == 200
    assert {name: getattr(session.requests[0], name) for name in passed} == passed


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"n": 1, "logprobs": False, "logit_bias": {}, "top_logprobs": 0, "audio": None}),
        (CHAT, {"response_format": {"type": "text"}, "modalities": ["text"], "stop": None}),
        (CHAT, {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto"}),
        (RESPONSES, {"text": {"format": {"type": "text"}, "verbosity": "low"}, "include": []}),
        (RESPONSES, {"truncation": "disabled", "background": False, "prompt_cache_key": "k"}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]}}),
        (MESSAGES, {"metadata": {"user_id": "u"}, "output_config": {"effort": "low"}}),
    ],
)
def test_neutral_values_and_bookkeeping_change_nothing(post, session, route, fields):
    assert post(route, fields).status == post(route, {}).status == 200
    assert session.requests[0] == session.requests[1]


DEEP = json.loads("[" * 120 + "]" * 120)


@pytest.mark.parametrize(
    ("route", "fields", "opening"),
    [
        (CHAT, {"n": 2}, "n is not supported: send one request"),
        (CHAT, {"logprobs": True}, "logprobs is not supported"),
        (CHAT, {"logit_bias": {"1": 5}}, "logit_bias is not supported"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format is not supported"),
        (CHAT, {"web_search_options": {}}, "web_search_options is not supported"),
        (CHAT, {"functions": [FUNCTION]}, "functions is not supported: use tools"),
        (CHAT, {"tempreature": 1}, "tempreature is not supported"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0] is not supported: its type is 'custom'"),
        (CHAT, {"messages": said([{"type": "image_url"}])}, "messages[0].content[0] is not supp"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format is not supported"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0] is not supported"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include is not supported"),
        (RESPONSES, {"truncation": "auto"}, "truncation is not supported"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation is not supported"),
        (RESPONSES, {"input": [{"type": "computer_call"}]}, "input[0] is not supported"),
        (RESPONSES, {"input": said([{"type": "input_file"}])}, "input[0].content[0] is not supp"),
        (MESSAGES, {"output_config": {"format": {"a": 1}}}, "output_config.format is not supp"),
        (MESSAGES, {"tools": [{"type": "bash_20250124"}]}, "tools[0] is not supported"),
        (MESSAGES, {"messages": said([{"type": "image"}])}, "messages[0].content[0] is not supp"),
        (MESSAGES, {"context_management": {"edits": [{}]}}, "context_management is not supported"),
        (CHAT, {"messages": []}, "messages must hold at least one"),
        (RESPONSES, {"input": None}, "input must hold at least one"),
        (CHAT, {"messages": ["hi"]}, "messages[0] must be an object"),
        (CHAT, {"messages": said("a", "robot")}, "messages[0].role must be one of"),
        (CHAT, {"messages": said("a", "tool")}, "messages[0].tool_call_id is required"),
        (CHAT, {"messages": said(5)}, "messages[0].content must be a string"),
        (CHAT, {"messages": [QUESTION] * 10_001}, "messages has 10,001 items"),
        (CHAT, {"messages": called("{")}, "messages[0].tool_calls[0].function.arguments is not"),
        (CHAT, {"messages": called('{"a": NaN}')}, "messages[0].tool_calls[0].function.argum"),
        (CHAT, {"max_tokens": 0}, "max_tokens must be at least 1"),
        (CHAT, {"max_tokens": True}, "max_tokens must be a 64-bit integer"),
        (CHAT, {"stream": "yes"}, "stream must be true or false"),
        (CHAT, {"temperature": 10**400}, "temperature must be a number from 0 to 2"),
        (CHAT, {"stop": ["a"] * 33}, "stop has 33 strings"),
        (CHAT, {"stop": "a" * 257}, "stop must hold strings of at most 256"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools has two tools of one name"),
        (CHAT, {"tools": [], "tool_choice": "required"}, "tool_choice requires a call"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "x"}}, "tool_choice names 'x'"),
        (MESSAGES, {"temperature": float("nan")}, "temperature is nan"),
        (MESSAGES, {"messages": said("\ud800")}, "messages[0].content holds a lone surrogate"),
        (MESSAGES, {"metadata": {"\ud800": 1}}, "metadata.\ufffd holds a lone surrogate"),
        (RESPONSES, {"metadata": DEEP}, "metadata[0][0]"),
        (CHAT, b"{", "The request body is not valid JSON"),
        (CHAT, b'{"a": "\xff"}', "The request body is not valid JSON"),
        (CHAT, b"[]", "The request body must be a JSON object"),
        (MESSAGES, b"[" * 100_000, "The request body is nested more than 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(post, session, route, fields, opening):
    response = post(route, fields)
    error = response.body["error"]
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(opening)
    if route != MESSAGES and isinstance(fields, dict):
        assert error["message"].startswith(error["param"] + " ")
    assert session.requests == []


def variants(value):
    """Copies of a JSON value, in each of which one part has another type."""
    yield from (None, True, 1.5, "x", [], [[]], {}, {"type": []})
    if isinstance(value, dict):
        yield from (value | {k: v} for k in value for v in variants(value[k]))
    if isinstance(value, list) and value:
        yield from ([*value[:-1], v] for v in variants(value[-1]))


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"messages": called("{}"), "tool_choice": {"type": "function", "name": "weather"}}),
        (RESPONSES, {"input": [{"type": "reasoning", "id": "x", "summary": [{"text": "a"}]}]}),
        (
            MESSAGES,
            {"messages": said([{"type": "tool_result", "tool_use_id": "x", "content": ""}])},
        ),
    ],
)
def test_no_wrong_type_is_a_server_error(post, route, fields):
    statuses = {
        post(route, json.dumps(BODIES[route] | body).encode()).status
        for body in variants(fields)
        if isinstance(body, dict)
    }
    assert statuses - {404} == {200, 400}


def test_any_call_id_becomes_nine_letters_and_digits(post, session):
    for given in ("call_0", "functions.weather:1", "call_0"):
        post(CHAT, {"messages": called("", given) + said("20", "tool", tool_call_id=given)})
    conversations = [request.messages for request in session.requests]
    ids = [call["tool_calls"][0]["id"] for call, _ in conversations]
    assert ids == [result["tool_call_id"] for _, result in conversations]
    assert ids[0] == ids[2] != ids[1]
    assert all(re.fullmatch("[A-Za-z0-9]{9}", made) for made in ids)


def test_a_stored_item_is_used_once_in_a_request(post):
    reference = {"id": post(RESPONSES, {}).body["output"][-1]["id"]}
    error = post(RESPONSES, {"input": [reference, QUESTION, reference]}).body["error"]
    assert error["message"].startswith("input[2].id repeats an earlier item")


def test_a_repeated_idempotency_key_marks_a_retry(post, session):
    for value in "aba":
        post(CHAT, {}, **{"Idempotency-Key": value})
    assert [request.is_retry for request in session.requests] == [False, False, True]
