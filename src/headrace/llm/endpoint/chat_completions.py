"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator

from starlette.responses import Response

from headrace.llm.endpoint import params
from headrace.llm.endpoint.fields import Fields, invalid, unsupported
from headrace.llm.endpoint.types import ChatReply, ChatRequest
from headrace.llm.endpoint.wire import ApiCall, Json, event_stream, json_response, new_id
from headrace.llm.types import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_IGNORED = (*params.IGNORED_BY_OPENAI_APIS, "prediction", "reasoning_effort", "store", "verbosity")
_FIXES = {
    "audio": params.TEXT_ONLY,
    "chat_template_kwargs": "set llm.chat_template_args instead",
    "function_call": "use tool_choice instead",
    "functions": "use tools instead",
    "logit_bias": "it would change the distribution that is sampled, so leave it out",
    "logprobs": params.NO_LOGPROBS,
    "top_logprobs": params.NO_LOGPROBS,
}


async def create(call: ApiCall) -> Response:
    stream = call.body.get("stream", bool)
    include_usage = call.body.child("stream_options").get("include_usage", bool)
    reply = await call.reply(_request(call.body))
    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": call.model}
    usage = {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
    if not stream:
        choices = _choices("message", _reply_message(reply), reply.finish_reason)
        return json_response(head | {"object": "chat.completion", **choices, "usage": usage})
    chunks = [_choices("delta", delta) for delta in _deltas(_reply_message(reply))]
    chunks.append(_choices("delta", {}, reply.finish_reason))
    if include_usage:
        chunks = [*(chunk | {"usage": None} for chunk in chunks), {"choices": [], "usage": usage}]
    head["object"] = "chat.completion.chunk"
    return event_stream((head | chunk for chunk in chunks), "data: [DONE]\n\n")


def _request(body: Fields) -> ChatRequest:
    body.integer("n", 1)
    body.refuse("n", "send one request for each completion", unless=1)
    body.refuse("modalities", params.TEXT_ONLY, unless=["text"])
    if body.raw("web_search_options") is not None:  # even an empty object asks for a search
        raise unsupported("web_search_options", params.OWN_TOOLS)
    body.refuse("response_format", params.NO_FORMAT, unless={"type": "text"})
    if not (messages := [_message(message) for message in body.children("messages")]):
        raise invalid("messages", "must hold at least one message")
    old_limit = body.integer("max_tokens", 1)
    request = params.chat_request(
        body,
        messages,
        [_tool(tool) for tool in body.children("tools")],
        params.openai_tool_choice(body),
        parallel=body.get("parallel_tool_calls", bool) is not False,
        max_tokens=body.integer("max_completion_tokens", 1) or old_limit,
        stop=params.stop_strings(body, "stop"),
    )
    body.refuse_rest(_IGNORED, _FIXES)
    return request


def _tool(tool: Fields) -> Json:
    params.require_function(tool)
    return params.tool_schema(tool.child("function"))


def _message(given: Fields) -> Message:
    role = given.choice("role", _ROLES)
    if role == "tool":
        content = params.required_text(given, "content")
        return params.tool_message(given.require("tool_call_id", str), content)
    if role != "assistant":
        return {"role": role, "content": params.required_text(given, "content")}
    given.refuse("audio", params.TEXT_ONLY)
    given.refuse("function_call", "use tool_calls instead")
    return params.assistant_message(
        params.text(given, "content") or given.get("refusal", str) or "",
        given.get("reasoning_content", str) or given.get("reasoning", str),
        [_tool_call(call) for call in given.children("tool_calls")],
    )


def _tool_call(call: Fields) -> Json:
    params.require_function(call)
    function = call.child("function")
    name, arguments = function.require("name", str), params.parsed_arguments(function)
    return params.tool_call(call.require("id", str), name, arguments)


def _reply_message(reply: ChatReply) -> Json:
    message = {"role": "assistant", "content": reply.message["content"], "refusal": None}
    if reasoning := reply.message.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls := reply.message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [_reply_call(call["id"], **call["function"]) for call in calls]
    return message


def _reply_call(call_id: str, name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": params.arguments_text(arguments)}
    return {"id": f"call_{call_id}", "type": "function", "function": function}


def _choices(key: str, message: Json, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, key: message, "logprobs": None, "finish_reason": finish_reason}
    return {"choices": [choice]}


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": None if message["content"] is None else ""}
    for key in ("reasoning_content", "content"):
        if message.get(key):
            yield {key: message[key]}
    for index, call in enumerate(message.get("tool_calls", ())):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield {"tool_calls": [call | {"index": index, "function": {"name": name, "arguments": ""}}]}
        yield {"tool_calls": [{"index": index, "function": {"arguments": arguments}}]}
