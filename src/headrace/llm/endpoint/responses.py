"""OpenAI's Responses API."""

import time
from collections.abc import Iterator

from starlette.responses import Response

from headrace.llm.endpoint import params
from headrace.llm.endpoint.fields import Fields, invalid, unsupported
from headrace.llm.endpoint.response_items import WHAT_IS_STORED, conversation, output_items
from headrace.llm.endpoint.store import Store
from headrace.llm.endpoint.types import ChatReply, ChatRequest, RequestError
from headrace.llm.endpoint.wire import ApiCall, Json, event_stream, json_response, new_id
from headrace.llm.limits import excerpt
from headrace.llm.types import Message

# max_tool_calls limits only the tools that OpenAI hosts.
_IGNORED = (*params.IGNORED_BY_OPENAI_APIS, "max_tool_calls", "stream_options")
_FIXES = {
    "background": "wait for the reply, or stream it",
    "context_management": params.NO_TRUNCATION,
    "conversation": "use previous_response_id, or send the whole conversation as input",
    "max_tokens": "use max_output_tokens instead",
    "messages": "use input instead",
    "prompt": "there are no stored prompts, so send its text as instructions",
    "response_format": params.NO_FORMAT,
    "top_logprobs": params.NO_LOGPROBS,
}


async def create(call: ApiCall) -> Response:
    body = call.body
    stream, is_stored = body.get("stream", bool), body.get("store", bool) is not False
    with_summary = bool(body.child("reasoning").raw("summary"))
    include = body.get("include", list) or []
    if "message.output_text.logprobs" in include:
        raise unsupported("include", params.NO_LOGPROBS)
    messages = _messages(body, call.store)
    request = _request(body, messages)
    settings = _settings(body, request)
    reply = await call.reply(request)
    output = output_items(
        reply, with_summary=with_summary, with_encrypted="reasoning.encrypted_content" in include
    )
    response = {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "output": output,
        **settings,
        **_outcome(request, reply),
    }
    if is_stored:
        call.store.add(
            {f"item {item['id']}": item for item in output}
            | {f"response {response['id']}": {"input": messages, "response": response}}
        )
    if not stream:
        return json_response(response)
    return event_stream(e | {"sequence_number": n} for n, e in enumerate(_events(response)))


def retrieve(response_id: str, store: Store) -> Response:
    if stored := store.get(f"response {response_id}"):
        return json_response(stored["response"])
    message = f"Response with id {excerpt(response_id)} not found. {WHAT_IS_STORED}"
    raise RequestError(message, status=404)


def _messages(body: Fields, store: Store) -> list[Message]:
    """The conversation, without the instructions, which a later response does not inherit."""
    earlier: list[Message] = []
    if previous := body.get("previous_response_id", str):
        if not (stored := store.get(f"response {previous}")):
            message = f"Previous response with id {excerpt(previous)} not found. {WHAT_IS_STORED}"
            raise RequestError(message, "previous_response_id", code="previous_response_not_found")
        output = Fields(stored["response"]).children("output")
        earlier = stored["input"] + conversation(output, store)
    if isinstance(body.raw("input"), list):
        return earlier + conversation(body.children("input"), store)
    text = body.get("input", str)
    return earlier if text is None else [*earlier, {"role": "user", "content": text}]


def _request(body: Fields, messages: list[Message]) -> ChatRequest:
    body.refuse("truncation", params.NO_TRUNCATION, unless="disabled")
    body.child("text").refuse("format", params.NO_FORMAT, unless={"type": "text"})
    instructions = body.get("instructions", str)
    request = params.chat_request(
        body,
        [{"role": "system", "content": instructions}, *messages] if instructions else messages,
        [_tool(tool) for tool in body.children("tools")],
        params.openai_tool_choice(body),
        parallel=body.get("parallel_tool_calls", bool) is not False,
        max_tokens=body.integer("max_output_tokens", 1),
        stop=params.stop_strings(body, "stop"),
    )
    body.refuse_rest(_IGNORED, _FIXES)
    if not request.messages:
        raise invalid("input", "must hold at least one message")
    return request


def _tool(tool: Fields) -> Json:
    params.require_function(tool)
    return params.tool_schema(tool)


def _settings(body: Fields, request: ChatRequest) -> Json:
    """What a response repeats of its request. Sampling is left out: the session may override it."""
    named = request.required_tool and {"type": "function", "name": request.required_tool}
    return {
        "instructions": body.get("instructions", str),
        "max_output_tokens": request.max_tokens,
        "metadata": body.get("metadata", dict) or {},
        "parallel_tool_calls": request.parallel_tool_calls,
        "previous_response_id": body.get("previous_response_id", str),
        "text": {"format": {"type": "text"}},
        "tool_choice": named or request.tool_choice,
        "tools": [{"type": "function", "strict": False} | t["function"] for t in request.tools],
    }


def _outcome(request: ChatRequest, reply: ChatReply) -> Json:
    # The Agents SDK raises on an incomplete response, so the run's own limit would fail episodes
    # that should be scored. If the client set no limit, only the message item says it was cut.
    is_cut = reply.finish_reason == "length" and request.max_tokens is not None
    return {
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "error": None,
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def _events(response: Json) -> Iterator[Json]:
    empty: Json = {"output": [], "usage": None, "incomplete_details": None}
    unfinished = response | empty | {"status": "in_progress"}
    yield {"type": "response.created", "response": unfinished}
    yield {"type": "response.in_progress", "response": unfinished}
    for index, item in enumerate(response["output"]):
        empty = {
            key: type(item[key])() for key in ("arguments", "content", "summary") if key in item
        }
        begun = item | empty | ({"status": "in_progress"} if "status" in item else {})
        yield {"type": "response.output_item.added", "output_index": index, "item": begun}
        for kind, event in _item_events(item):
            yield {"type": f"response.{kind}", "item_id": item["id"], "output_index": index} | event
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        name, arguments = item["name"], item["arguments"]
        yield "function_call_arguments.delta", {"delta": arguments}
        yield "function_call_arguments.done", {"name": name, "arguments": arguments}
    for part in item.get("summary", ()):
        at: Json = {"summary_index": 0}
        yield from _part_events(part, "reasoning_summary_part", "reasoning_summary_text", at)
    for part in item.get("content", ()):
        yield from _part_events(part, "content_part", part["type"], {"content_index": 0})


def _part_events(
    part: Json, part_kind: str, text_kind: str, at: Json
) -> Iterator[tuple[str, Json]]:
    logprobs: Json = {"logprobs": []} if text_kind == "output_text" else {}
    yield f"{part_kind}.added", at | {"part": part | {"text": ""}}
    yield f"{text_kind}.delta", at | logprobs | {"delta": part["text"]}
    yield f"{text_kind}.done", at | logprobs | {"text": part["text"]}
    yield f"{part_kind}.done", at | {"part": part}
