"""Anthropic's Messages API."""

from collections.abc import Iterator
from dataclasses import replace

from starlette.responses import Response

from headrace.llm.endpoint import params
from headrace.llm.endpoint.errors import NO_THREADS
from headrace.llm.endpoint.fields import Fields, invalid, unsupported
from headrace.llm.endpoint.types import ChatReply, ChatRequest
from headrace.llm.endpoint.wire import ApiCall, Json, event_stream, json_response, new_id
from headrace.llm.types import Message

_IGNORED = ("model", "cache_control", "inference_geo", "metadata", "service_tier", "speed")
_FIXES = {
    "container": params.OWN_TOOLS,
    "mcp_servers": params.OWN_TOOLS,
    "output_format": params.NO_FORMAT,
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # clients drop a thinking block that has no signature


async def create(call: ApiCall) -> Response:
    stream = call.body.get("stream", bool)
    # Code that has not asked for thinking reads the answer from content[0].
    shows_thinking = call.body.child("thinking").get("type", str) not in (None, "disabled")
    reply = await call.reply(_request(call.body))
    stop_string = reply.stop_string if reply.finish_reason == "stop" else None
    message = {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": _blocks(reply, shows_thinking),
        "stop_reason": "stop_sequence" if stop_string else _STOP_REASONS[reply.finish_reason],
        "stop_sequence": stop_string,
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "output_tokens": reply.completion_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
        },
    }
    return event_stream(_events(message)) if stream else json_response(message)


def _request(body: Fields) -> ChatRequest:
    if body.raw("thread"):
        raise invalid("thread", "is not supported: send the whole conversation", NO_THREADS)
    output = body.child("output_config")
    output.refuse_rest(["effort"], {"format": params.NO_FORMAT})
    if any(e.raw("keep") != "all" for e in body.child("context_management").children("edits")):
        raise unsupported("context_management", params.NO_TRUNCATION)
    choice = body.child("tool_choice")
    messages = _conversation(body)
    request = params.chat_request(
        body,
        messages,
        [_tool(tool) for tool in body.children("tools")],
        _tool_choice(choice),
        parallel=not choice.get("disable_parallel_tool_use", bool),
        max_tokens=body.integer("max_tokens", 1),
        stop=params.stop_strings(body, "stop_sequences"),
    )
    body.refuse_rest(_IGNORED, _FIXES)
    last = messages[-1]
    if last.get("tool_calls"):
        raise invalid("messages", "ends with a tool_use block, so add its tool_result")
    return replace(request, is_prefill=last["role"] == "assistant")


def _tool(tool: Fields) -> Json:
    params.require_function(tool, "custom")
    return params.tool_schema(tool, "input_schema")


def _tool_choice(choice: Fields) -> params.ToolChoice:
    match choice.choice("type", ("auto", "any", "tool", "none"), "auto"):
        case "any":
            return "required", None
        case "tool":
            return "required", choice.require("name", str)
        case "none":
            return "none", None
    return "auto", None


def _conversation(body: Fields) -> list[Message]:
    if not (turns := body.children("messages")):
        raise invalid("messages", "must hold at least one message")
    system = params.text(body, "system")
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        role = turn.choice("role", ("user", "assistant", "system"))
        if isinstance(turn.raw("content"), list):
            blocks = turn.children("content")
        else:
            blocks = [Fields({"type": "text", "text": turn.require("content", str)})]
        for message in [_assistant(blocks)] if role == "assistant" else _others(role, blocks):
            # The API joins turns of one role. That is how a prefill rejoins the reply to it.
            if not messages or messages[-1]["role"] != message["role"] or message["role"] == "tool":
                messages.append(message)
            elif role == "assistant":
                messages[-1] = params.joined(messages[-1], message)
            else:
                messages[-1]["content"] += "\n\n" + message["content"]
    if len(messages) > 1 and messages[-1] == params.assistant_message("", None, []):
        messages.pop()  # an empty prefill
    return messages


def _assistant(blocks: list[Fields]) -> Message:
    content, reasoning, calls = "", "", []
    for block in blocks:
        match block.require("type", str):
            case "thinking":
                reasoning += block.require("thinking", str)
            case "redacted_thinking":
                pass  # another model's, which only Anthropic can read
            case "tool_use":
                name, arguments = block.require("name", str), block.require("input", dict)
                calls.append(params.tool_call(block.require("id", str), name, arguments))
            case _:
                content += params.part_text(block)
    return params.assistant_message(content, reasoning, calls)


def _others(role: str, blocks: list[Fields]) -> list[Message]:
    """The tools' results in a turn, and then its text."""
    results = [_tool_result(block) for block in blocks if block.raw("type") == "tool_result"]
    text = "".join(params.part_text(b) for b in blocks if b.raw("type") != "tool_result")
    return [*results, {"role": role, "content": text}] if text or not results else results


def _tool_result(block: Fields) -> Message:
    content = params.text(block, "content")
    # Chat templates have no field for this flag.
    if block.get("is_error", bool) and content[:5].lower() != "error":
        content = f"Error: {content}"
    return params.tool_message(block.require("tool_use_id", str), content)


def _blocks(reply: ChatReply, shows_thinking: bool) -> list[Json]:
    blocks: list[Json] = []
    content, calls = reply.message["content"], reply.message.get("tool_calls", ())
    if shows_thinking and (reasoning := reply.message.get("reasoning_content")):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE})
    if content or not calls:
        blocks.append({"type": "text", "text": content})
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        blocks.append(
            {"type": "tool_use", "id": f"toolu_{call['id']}", "name": name, "input": arguments}
        )
    return blocks


def _events(message: Json) -> Iterator[Json]:
    usage, ending = message["usage"], {k: message[k] for k in ("stop_reason", "stop_sequence")}
    unfinished: Json = dict.fromkeys(ending) | {
        "content": [],
        "usage": usage | {"output_tokens": 0},
    }
    yield {"type": "message_start", "message": message | unfinished}
    for index, block in enumerate(message["content"]):
        empty, deltas = _in_pieces(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a block starts with empty, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        arguments = params.arguments_text(block["input"])
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    keys = "thinking", "signature"
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
