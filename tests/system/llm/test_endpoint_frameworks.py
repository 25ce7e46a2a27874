"""The Agents SDK and LangChain on the endpoint. They take seconds to import."""

import asyncio

import agents
import openai
import pydantic
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from headrace.llm.endpoint.server import EndpointServer
from headrace.llm.endpoint.types import ContextLengthError
from scripted import ANSWER, CALLING, ONLY_CALLING, QUESTION, Scripted, reply, result

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    QUESTION,
    CALLING.message,
    result("aaaaaaaa1", "20"),
    result("aaaaaaaa2", "20"),
    ONLY_CALLING.message,
    result("bbbbbbbb1", "20"),
]
RESPONSES = {"use_responses_api": True}
LANGCHAIN_MODELS = {
    "chat": (ChatOpenAI, {"stream_usage": True}),
    "responses": (ChatOpenAI, RESPONSES),
    "responses with a summary": (ChatOpenAI, {"reasoning": {"effort": "low", "summary": "auto"}}),
    "responses by id": (ChatOpenAI, {"use_previous_response_id": True}),
    "responses as v1 blocks": (ChatOpenAI, RESPONSES | {"output_version": "v1"}),
    "unstored responses": (
        ChatOpenAI,
        RESPONSES | {"store": False, "include": ["reasoning.encrypted_content"]},
    ),
    "messages": (ChatAnthropic, {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
}


def weather(city: str) -> str:
    """Look up the weather."""
    return "20"


@pytest.fixture(scope="module")
def server():
    server = EndpointServer("tiny")
    yield server
    server.close()


@pytest.fixture
def session():
    return Scripted(CALLING, ONLY_CALLING, ANSWER)


@pytest.fixture
def address(server, session, monkeypatch):
    agents.set_tracing_disabled(True)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    return {"base_url": server.base_url, "api_key": server.open(session)}


def without_reasoning(messages):
    return [{k: v for k, v in message.items() if k != "reasoning_content"} for message in messages]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["responses", "responses by id", "chat"])
def test_the_agents_sdk_keeps_the_conversation(address, session, api, streamed):
    async def run():
        async with openai.AsyncOpenAI(**address) as client:
            kind = (
                agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
            )
            tools = [agents.function_tool(weather)]
            agent = agents.Agent(
                "a", instructions="Be brief.", tools=tools, model=kind("m", client)
            )
            options = {"auto_previous_response_id": api == "responses by id"}
            if not streamed:
                return await agents.Runner.run(agent, QUESTION["content"], **options)
            running = agents.Runner.run_streamed(agent, QUESTION["content"], **options)
            assert [event async for event in running.stream_events()]
            return running

    assert asyncio.run(run()).final_output == ANSWER.message["content"]
    kept = without_reasoning if api == "chat" else list
    assert kept(session.requests[-1].messages) == kept(CONVERSATION)


def test_the_agents_sdk_takes_a_reply_that_the_runs_limit_cut(address, session):
    session.replies = [reply("It is", "length")]

    async def run():
        async with openai.AsyncOpenAI(**address) as client:
            agent = agents.Agent("a", model=agents.OpenAIResponsesModel("m", client))
            return await agents.Runner.run(agent, "?")

    assert asyncio.run(run()).final_output == "It is"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", LANGCHAIN_MODELS)
def test_langchain_keeps_the_conversation(address, session, name, streamed):
    kind, options = LANGCHAIN_MODELS[name]
    model = kind(model="tiny", streaming=streamed, **address, **options)
    agent = create_agent(model, [weather], system_prompt="Be brief.", name="a")
    *_, last = agent.invoke({"messages": [QUESTION]})["messages"]
    assert (last.text, last.usage_metadata["total_tokens"]) == (ANSWER.message["content"], 18)
    kept = without_reasoning if name == "chat" else list
    assert kept(session.requests[-1].messages) == kept(CONVERSATION)


@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
def test_langchain_recognises_a_full_context(address, session, name):
    session.replies = [ContextLengthError(600, 512, "shorten it")]
    kind, options = LANGCHAIN_MODELS[name]
    with pytest.raises(ContextOverflowError):
        list(kind(model="tiny", **address, **options).stream("?"))


def test_the_advice_for_structured_output_works(address, session):
    session.replies = [ONLY_CALLING]
    schema = pydantic.create_model("weather", city=(str, ...))
    model = ChatOpenAI(model="tiny", **address)
    with pytest.raises(openai.BadRequestError, match='method="function_calling"'):
        model.with_structured_output(schema).invoke("?")
    assert (
        model.with_structured_output(schema, method="function_calling").invoke("?").city == "Oslo"
    )
    assert session.requests[0].required_tool == "weather"
