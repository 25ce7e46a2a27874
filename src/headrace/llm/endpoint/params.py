"""The parts of a request that every API has: text, tools, calls, stop strings and sampling."""

import base64
import hashlib
import json
import re
from typing import Any, Literal

from headrace.llm.data.messages import normalised
from headrace.llm.endpoint.fields import Fields, invalid, parse_object, unsupported
from headrace.llm.endpoint.types import ChatRequest
from headrace.llm.limits import excerpt
from headrace.llm.types import Message

MOST_STOP_STRINGS = 32
LONGEST_STOP_STRING = 256
TEXT_ONLY = "the model reads and writes only text"
OWN_TOOLS = "no tool runs on the server, so offer a function that your own code runs"
NO_LOGPROBS = "logprobs are not returned, so leave it out"
NO_TRUNCATION = "the server never shortens a conversation, so shorten it in your own code"
NO_FORMAT = (
    "constrained decoding would change the distribution that is sampled. Offer a tool with that "
    'schema and force it with tool_choice (in LangChain, method="function_calling" or '
    "ToolStrategy), or ask for JSON in the prompt"
)
IGNORED_BY_OPENAI_APIS = (
    "model",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
)

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TOOL_NAME = re.compile(r"[\w.:-]{1,128}")
_CALL_ID = re.compile(r"(?:call_|toolu_)?([A-Za-z0-9]{9})")
_PENALTIES = {  # the lowest, the neutral and the highest value
    "frequency_penalty": (-2, 0, 2),
    "presence_penalty": (-2, 0, 2),
    "repetition_penalty": (0, 1, 2),
}

ToolChoice = tuple[Literal["auto", "none", "required"], str | None]
"""Whether a tool must be called, and which."""


def text(holder: Fields, name: str) -> str:
    """A field that is a string, or a list of parts that are all text."""
    if isinstance(holder.raw(name), list):
        return "".join(map(part_text, holder.children(name)))
    return holder.get(name, str) or ""


def required_text(holder: Fields, name: str) -> str:
    return text(holder, name) if isinstance(holder.raw(name), list) else holder.require(name, str)


def part_text(part: Fields) -> str:
    kind = part.require("type", str)
    if kind not in _TEXT_KEYS:
        raise unsupported(part.path, f"its type is {excerpt(kind)}, and {TEXT_ONLY}")
    return part.require(_TEXT_KEYS[kind], str)


def call_id(given: str) -> str:
    """Map a client's id to 9 letters and digits, which every chat template accepts."""
    if ours := _CALL_ID.fullmatch(given):
        return ours[1]
    return base64.b32encode(hashlib.sha256(given.encode()).digest())[:9].decode()


def tool_call(given_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"type": "function", "function": function, "id": call_id(given_id)}


def parsed_arguments(call: Fields) -> dict[str, Any]:
    return parse_object(call.get("arguments", str) or "{}", call.param("arguments"))


def arguments_text(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def assistant_message(content: str, reasoning: str | None, calls: list[dict[str, Any]]) -> Message:
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {k: v for k, v in extras.items() if v}


def joined(first: Message, second: Message) -> Message:
    """One assistant message from two that follow one another."""
    return assistant_message(
        first["content"] + second["content"],
        first.get("reasoning_content", "") + second.get("reasoning_content", ""),
        first.get("tool_calls", []) + second.get("tool_calls", []),
    )


def tool_message(given_id: str, content: str) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call_id(given_id)}


def require_function(tool: Fields, kind: str = "function") -> None:
    if (given := tool.get("type", str) or kind) != kind:
        raise unsupported(tool.path, f"its type is {excerpt(given)}, and {OWN_TOOLS}")


def tool_schema(function: Fields, schema_key: str = "parameters") -> dict[str, Any]:
    name = function.require("name", str)
    if not _TOOL_NAME.fullmatch(name):
        problem = f"must be 1 to 128 letters, digits or any of _-.:, not {excerpt(name)}"
        raise invalid(function.param("name"), problem)
    given = {
        "name": name,
        "description": function.get("description", str),
        "parameters": function.get(schema_key, dict),
    }
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


def openai_tool_choice(body: Fields) -> ToolChoice:
    if not isinstance(body.raw("tool_choice"), dict):
        mode = body.choice("tool_choice", ("auto", "none", "required"), "auto")
        return "required" if mode == "required" else "none" if mode == "none" else "auto", None
    choice = body.child("tool_choice")
    if choice.require("type", str) != "function":
        raise unsupported("tool_choice.type", "name one function, or send only the allowed tools")
    # Chat Completions nests the name, and Responses does not.
    named = choice.child("function") if choice.raw("function") else choice
    return "required", named.require("name", str)


def stop_strings(body: Fields, name: str) -> tuple[str, ...]:
    given = body.raw(name)
    strings = [given] if isinstance(given, str) else body.get(name, list) or []
    if len(strings) > MOST_STOP_STRINGS:
        raise invalid(name, f"has {len(strings):,} strings, and the limit is {MOST_STOP_STRINGS}")
    for string in strings:
        if not isinstance(string, str) or len(string) > LONGEST_STOP_STRING:
            wanted = f"strings of at most {LONGEST_STOP_STRING} characters"
            raise invalid(name, f"must hold {wanted}, not {excerpt(string)}")
    return tuple(filter(None, strings))


def chat_request(
    body: Fields,
    messages: list[Message],
    tools: list[dict[str, Any]],
    choice: ToolChoice,
    *,
    parallel: bool,
    max_tokens: int | None,
    stop: tuple[str, ...] = (),
) -> ChatRequest:
    """Check the parts of a request against one another, and add its sampling values."""
    names = {tool["function"]["name"] for tool in tools}
    mode, required_tool = choice
    if len(names) < len(tools):
        raise invalid("tools", "has two tools of one name")
    if required_tool is not None and required_tool not in names:
        raise invalid("tool_choice", f"names {excerpt(required_tool)}, which is not in tools")
    if mode == "required" and not tools:
        raise invalid("tool_choice", "requires a call, but the request has no tools")
    return ChatRequest(
        normalised(messages),
        tools,
        tool_choice=mode,
        required_tool=required_tool,
        parallel_tool_calls=parallel,
        max_tokens=max_tokens,
        stop=stop,
        sampling=_sampling(body),
    )


def _sampling(body: Fields) -> dict[str, float]:
    top_k = body.integer("top_k", -1)
    given = {
        "temperature": body.number("temperature", 0, 2),
        "top_p": body.number("top_p", 0, 1),
        "top_k": 0 if top_k == -1 else top_k,  # vLLM's clients turn it off with either
        "seed": body.integer("seed"),
    }
    for name, (low, neutral, high) in _PENALTIES.items():
        if (penalty := body.number(name, low, high)) != neutral:
            given[name] = penalty
    return {name: value for name, value in given.items() if value is not None}
