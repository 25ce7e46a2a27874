"""A support agent on the OpenAI SDK, for the `agent` recipe. It imports nothing from Headrace."""

import json
from typing import Any

import openai

TOOLS: Any = [
    {
        "type": "function",
        "function": {
            "name": "find",
            "description": "Says where an order or a truck is.",
            "parameters": {"type": "object", "properties": {"id": {"type": "string"}}},
        },
    }
]


def _call(id_: str, item: str) -> dict[str, Any]:
    function = {"name": "find", "arguments": json.dumps({"id": item})}
    call = {"id": id_, "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


# A model this small needs to see the tool in use once.
EXAMPLE = [
    {"role": "user", "content": "Where is order A17?"},
    _call("call_1", "A17"),
    {"role": "tool", "tool_call_id": "call_1", "content": "On truck T52"},
    _call("call_2", "T52"),
    {"role": "tool", "tool_call_id": "call_2", "content": "In Boston"},
    {"role": "assistant", "content": "It is in Boston."},
]


async def run(row: dict[str, Any], endpoint: Any) -> dict[str, Any]:
    """Answer one customer. The order is on a truck, so the answer takes two look-ups."""
    places = {row["order"]: f"On truck {row['truck']}", row["truck"]: f"In {row['city']}"}
    messages: Any = [*EXAMPLE, {"role": "user", "content": f"Where is order {row['order']}?"}]
    found = set()
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(3):
            response = await client.chat.completions.create(
                model=endpoint.model, messages=messages, tools=TOOLS
            )
            message: Any = response.choices[0].message
            messages.append(message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                item = str(json.loads(call.function.arguments).get("id"))
                found |= {item} & places.keys()
                result = places.get(item, "Not found")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    correct = len(found) == 2 and not message.tool_calls and row["city"] in (message.content or "")
    # Each useful look-up earns a little, or no early episode would score at all.
    return {"score": correct + len(found) / 4, "correct": correct}
