"""The three APIs through the real SDKs, which check every reply against their own types."""

import json

import anthropic
import openai
import pytest

from headrace.llm.endpoint.types import ContextLengthError, RequestError
from scripted import (
    ANSWER,
    CALLING,
    FUNCTION,
    ONLY_CALLING,
    QUESTION,
    SCHEMA,
    TOOL,
    reply,
    result,
)

RESPONSES_TOOL = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}
THINKING = {"type": "enabled", "budget_tokens": 1024}
ECHOES = {
    "objects": lambda given: given,
    "dumped": lambda given: given.model_dump(warnings=False),
}
each_reply = pytest.mark.parametrize("first", [CALLING, ONLY_CALLING, ANSWER, reply("")])
each_echo = pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
streamed_or_not = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module")
def clients(server):
    options = {"base_url": server.base_url, "api_key": "-", "_strict_response_validation": True}
    with openai.OpenAI(**options) as first, anthropic.Anthropic(**options) as second:
        yield first, second


@pytest.fixture
def gpt(clients, key):
    return clients[0].with_options(api_key=key, _extra_kwargs={"_strict_response_validation": True})


@pytest.fixture
def claude(clients, key):
    return clients[1].with_options(api_key=key, _extra_kwargs={"_strict_response_validation": True})


@pytest.fixture(params=["chat", "responses", "messages"])
def ask(request, gpt, claude):
    """Send a question by each API in turn. `ask.sdk` is the module that has its exceptions."""

    def send(**options):
        if request.param == "chat":
            return gpt.chat.completions.create(model="any", messages=[QUESTION], **options)
        if request.param == "responses":
            return gpt.responses.create(model="any", input="Is it warm?", **options)
        return claude.messages.create(model="any", messages=[QUESTION], max_tokens=9, **options)

    send.sdk = anthropic if request.param == "messages" else openai
    return send


def continued(first):
    """The conversation in which each of a reply's calls has been answered."""
    results = [result(call["id"], "20") for call in first.message.get("tool_calls", ())]
    return [QUESTION, first.message, *results, QUESTION]


@each_reply
@each_echo
@streamed_or_not
def test_a_chat_completion_comes_back_as_it_was_sent(gpt, session, first, echo, streamed):
    session.replies = [first]
    options = {"model": "any", "tools": [{**TOOL, "function": FUNCTION | {"strict": True}}]}
    if streamed:
        usage = {"include_usage": True}
        with gpt.chat.completions.stream(messages=[QUESTION], stream_options=usage, **options) as s:
            completion = s.get_final_completion()
    else:
        completion = gpt.chat.completions.create(messages=[QUESTION], **options)
    assert completion.choices[0].finish_reason == first.finish_reason
    assert (completion.model, completion.usage.total_tokens) == ("org/tiny", 18)

    message = completion.choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "20"}
        for call in message.tool_calls or ()
    ]
    gpt.chat.completions.create(messages=[QUESTION, echo(message), *results, QUESTION], **options)
    assert session.requests[1].messages == continued(first)
    assert session.requests[1].tools == [TOOL]


@each_reply
@pytest.mark.parametrize("how", [*ECHOES, "references", "previous id"])
@streamed_or_not
def test_a_response_comes_back_as_it_was_sent(gpt, session, first, how, streamed):
    session.replies = [first]
    options = {"model": "any", "tools": [RESPONSES_TOOL], "reasoning": {"summary": "auto"}}
    if streamed:
        with gpt.responses.stream(input=[QUESTION], **options) as stream:
            response = stream.get_final_response()
    else:
        response = gpt.responses.create(input=[QUESTION], **options)
    assert (response.output_text, response.usage.total_tokens) == (first.message["content"], 18)

    echo = ECHOES.get(how, lambda item: {"type": "item_reference", "id": item.id})
    history = [QUESTION, *map(echo, response.output)]
    if how == "previous id":
        history, options["previous_response_id"] = [], response.id
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "20"}
        for item in response.output
        if item.type == "function_call"
    ]
    gpt.responses.create(input=[*history, *results, QUESTION], **options)
    assert session.requests[1].messages == continued(first)
    assert session.requests[1].tools == [TOOL]


@each_reply
@each_echo
@streamed_or_not
def test_an_anthropic_message_comes_back_as_it_was_sent(claude, session, first, echo, streamed):
    session.replies = [first]
    options = {"model": "any", "max_tokens": 2048, "tools": [ANTHROPIC_TOOL], "thinking": THINKING}
    if streamed:
        with claude.messages.stream(messages=[QUESTION], **options) as stream:
            message = stream.get_final_message()
    else:
        message = claude.messages.create(messages=[QUESTION], **options)
    assert message.stop_reason == ("tool_use" if "tool_calls" in first.message else "end_turn")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (11, 7)

    blocks = [
        {"type": "tool_result", "tool_use_id": block.id, "content": "20"}
        for block in message.content
        if block.type == "tool_use"
    ]
    blocks.append({"type": "text", "text": "Is it warm?", "cache_control": {"type": "ephemeral"}})
    turns = [
        {"role": "assistant", "content": list(map(echo, message.content))},
        {"role": "user", "content": blocks},
    ]
    claude.messages.create(messages=[QUESTION, *turns], **options)
    assert session.requests[1].messages == continued(first)
    assert session.requests[1].tools == [TOOL]


def test_a_streamed_response_has_the_apis_events_in_order(gpt, session):
    session.replies = [CALLING]
    options = {"reasoning": {"summary": "auto"}, "tools": [RESPONSES_TOOL]}
    events = list(gpt.responses.create(model="any", input="?", stream=True, **options))

    def part(kind, text):
        return [f"{kind}.added", f"{text}.delta", f"{text}.done", f"{kind}.done"]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    summary = part("reasoning_summary_part", "reasoning_summary_text")
    assert [event.type.removeprefix("response.") for event in events] == [
        "created",
        "in_progress",
        *item(*summary, *part("content_part", "reasoning_text")),
        *item(*part("content_part", "output_text")),
        *item("function_call_arguments.delta", "function_call_arguments.done") * 2,
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith("arguments.delta")]
    assert json.loads(deltas[0]) == {"city": "Zürich"}


def test_usage_is_streamed_only_if_it_is_asked_for(gpt):
    chunks = list(gpt.chat.completions.create(model="any", messages=[QUESTION], stream=True))
    assert [(len(chunk.choices), chunk.usage) for chunk in chunks] == [(1, None)] * 4


@pytest.mark.parametrize("kept", ["id", "summary", "content", "encrypted_content"])
def test_reasoning_is_read_from_whichever_field_a_client_keeps(gpt, session, kept):
    options = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    reasoning, text = gpt.responses.create(model="any", input="?", **options).output
    item = {"type": "reasoning", kept: reasoning.model_dump()[kept]}
    gpt.responses.create(model="any", input=[QUESTION, item, text, QUESTION])
    assert session.requests[1].messages[1] == ANSWER.message


def test_instructions_are_not_inherited(gpt, session):
    first = gpt.responses.create(model="any", input="a", instructions="Be brief.")
    second = gpt.responses.create(model="any", input="b", previous_response_id=first.id)
    gpt.responses.create(model="any", input="c", previous_response_id=second.id, instructions="Go.")
    answer = ANSWER.message["content"]
    assert [[m["content"] for m in request.messages] for request in session.requests] == [
        ["Be brief.", "a"],
        ["a", answer, "b"],
        ["Go.", "a", answer, "b", answer, "c"],
    ]
    assert gpt.responses.retrieve(first.id).model_dump() == first.model_dump()


def test_a_key_cannot_read_what_another_stored(server, gpt, session):
    response = gpt.responses.create(model="any", input="secret")
    other = gpt.with_options(api_key=server.open(session))
    with pytest.raises(openai.BadRequestError, match="not found") as raised:
        other.responses.create(model="any", input="?", previous_response_id=response.id)
    assert raised.value.code == "previous_response_not_found"
    with pytest.raises(openai.NotFoundError):
        other.responses.create(model="any", input=[{"id": response.output[0].id}])
    with pytest.raises(openai.NotFoundError):
        other.responses.retrieve(response.id)


def test_old_responses_are_dropped_and_unstored_ones_never_kept(gpt):
    unstored = gpt.responses.create(model="any", input="?", store=False)
    with pytest.raises(openai.NotFoundError, match="store=false"):
        gpt.responses.retrieve(unstored.id)
    ids = [gpt.responses.create(model="any", input="x" * 1_000_000).id for _ in range(9)]
    assert gpt.responses.retrieve(ids[1]).id == ids[1]
    with pytest.raises(openai.NotFoundError, match="8 MiB"):
        gpt.responses.retrieve(ids[0])


def test_a_prefill_is_continued_and_then_joined_to_its_reply(claude, gpt, session):
    session.replies = [reply("2}")]
    messages = [QUESTION, {"role": "assistant", "content": '{"a": '}]
    content = claude.messages.create(model="any", max_tokens=9, messages=messages).content
    later = [*messages, {"role": "assistant", "content": content}, QUESTION]
    claude.messages.create(model="any", max_tokens=9, messages=later)
    gpt.chat.completions.create(model="any", messages=messages)
    assert [request.is_prefill for request in session.requests] == [True, False, False]
    assert session.requests[1].messages[1] == {"role": "assistant", "content": '{"a": 2}'}


def test_thinking_is_shown_only_if_it_is_asked_for(claude):
    message = claude.messages.create(model="any", max_tokens=9, messages=[QUESTION])
    assert [block.text for block in message.content] == [ANSWER.message["content"]]


def test_each_api_says_why_a_reply_ended(gpt, claude, session):
    session.replies = [reply("a", stop_string="END"), reply("a", "length")]
    stopped, cut = (
        claude.messages.create(model="any", max_tokens=9, messages=[QUESTION]) for _ in range(2)
    )
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
    assert cut.stop_reason == "max_tokens"
    *_, last = gpt.responses.create(model="any", input="?", max_output_tokens=9, stream=True)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    unlimited = gpt.responses.create(model="any", input="?")
    assert (unlimited.status, unlimited.output[0].status) == ("completed", "incomplete")


def test_the_model_is_listed_in_both_shapes(gpt, claude):
    for client in gpt, claude:
        assert [model.id for model in client.models.list()] == ["org/tiny"]
        assert client.models.retrieve("org/tiny").id == "org/tiny"


def test_counting_tokens_is_refused_with_what_to_do(claude):
    with pytest.raises(anthropic.NotFoundError, match=r"usage\.input_tokens"):
        claude.messages.count_tokens(model="any", messages=[QUESTION])


@streamed_or_not
def test_a_full_context_has_the_apis_own_wording(ask, session, streamed):
    session.replies = [ContextLengthError(600, 512, "raise the limit")]
    with pytest.raises(ask.sdk.BadRequestError, match="raise the limit") as raised:
        ask(stream=streamed)
    if ask.sdk is openai:
        assert raised.value.code == "context_length_exceeded"
        assert "maximum context length is 512 tokens" in raised.value.message
    else:
        assert "prompt is too long: 600 tokens > 512 maximum" in raised.value.message


def test_an_unexpected_error_is_logged_and_not_retried(ask, session, caplog):
    session.replies = [KeyError("oops")]
    with pytest.raises(ask.sdk.InternalServerError, match="KeyError"):
        ask(stream=True)
    assert len(session.requests) == 1
    assert "KeyError: 'oops'" in caplog.text


def test_a_revoked_key_is_refused(ask, server, key):
    ask()
    server.revoke(key)
    with pytest.raises(ask.sdk.AuthenticationError, match="until that episode ends"):
        ask()


def test_the_sdks_own_retry_is_marked(gpt, session):
    session.replies = [RequestError("busy", status=503), ANSWER]
    gpt.chat.completions.create(model="any", messages=[QUESTION])
    assert [request.is_retry for request in session.requests] == [False, True]
