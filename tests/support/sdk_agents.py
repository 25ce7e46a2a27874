"""Agents as each SDK's own manual writes them. Each calls the model at least twice.

Run as a program, this is an agent for `llm.agent_command`.
"""

import json
import sys


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]


def chat(client, model, prompt):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(2):
        response = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        messages.append(message := response.choices[0].message)
        for call in message.tool_calls or []:
            result = str(add(**json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not message.tool_calls:
            messages.append({"role": "user", "content": "Are you sure?"})
    return message.content


def openai_chat(row, endpoint):
    import openai

    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    return chat(client, endpoint.model, row["prompt"])


async def openai_responses(row, endpoint):
    import openai

    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    tools = [{"type": "function", "name": "add", "parameters": PARAMETERS}]
    first = await client.responses.create(model=endpoint.model, input=row["prompt"], tools=tools)
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": str(add(**json.loads(item.arguments))),
        }
        for item in first.output
        if item.type == "function_call"
    ]
    second = await client.responses.create(
        model=endpoint.model,
        input=results or "Are you sure?",
        tools=tools,
        previous_response_id=first.id,
    )
    return second.output_text


def anthropic_messages(row, endpoint):
    import anthropic

    client = anthropic.Anthropic(base_url=endpoint.base_url, api_key=endpoint.api_key)
    tools = [{"name": "add", "input_schema": PARAMETERS}]
    messages = [{"role": "user", "content": row["prompt"]}]
    for _ in range(2):
        with client.messages.stream(
            model=endpoint.model, max_tokens=1024, tools=tools, messages=messages
        ) as stream:
            response = stream.get_final_message()
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": str(add(**block.input))}
            for block in response.content
            if block.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": response.content})
        messages.append({"role": "user", "content": results or "Are you sure?"})
    return "".join(block.text for block in response.content if block.type == "text")


async def agents_sdk(row, endpoint):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    agent = agents.Agent(
        name="Adder",
        instructions="Add.",
        model=endpoint.model,
        tools=[agents.function_tool(add)],
    )
    config = agents.RunConfig(model_provider=agents.MultiProvider(openai_client=client))
    result = await agents.Runner.run(agent, row["prompt"], run_config=config)
    question = {"role": "user", "content": "Are you sure?"}
    history = [*result.to_input_list(), question]
    return (await agents.Runner.run(agent, history, run_config=config)).final_output


def langchain_agent(row, endpoint):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=endpoint.model, base_url=endpoint.base_url, api_key=endpoint.api_key)
    agent = create_agent(model, tools=[add])
    messages = agent.invoke({"messages": [{"role": "user", "content": row["prompt"]}]})["messages"]
    question = {"role": "user", "content": "Are you sure?"}
    return agent.invoke({"messages": [*messages, question]})["messages"][-1].content


FUNCTIONS = [openai_chat, openai_responses, anthropic_messages, agents_sdk, langchain_agent]

if __name__ == "__main__":
    import openai

    print(json.dumps(chat(openai.OpenAI(), "gpt-5", json.load(sys.stdin)["prompt"])))
