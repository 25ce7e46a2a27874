"""Thirteen known ways in which training an agent over HTTP goes silently wrong, in order."""

import asyncio
from itertools import pairwise

import httpx
import openai
import pytest

import sdk_agents
import templates
from headrace.config.llm import LLMConfig
from headrace.llm.algorithms import load_algorithm
from headrace.llm.data.chat import Chat
from headrace.llm.learner.batches import train_samples
from headrace.llm.model.packing import pack
from scripted_model import Model

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def client(endpoint, **options):
    return openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, **options)


def user(text):
    return {"role": "user", "content": text}


def talk(turns, **options):
    """An agent that sends this many messages, and echoes each reply as the SDK gave it."""

    def agent(row, endpoint):
        create, messages = client(endpoint).chat.completions.create, []
        for number in range(turns):
            messages.append(user(f"question {number}"))
            messages.append(create(model="m", messages=messages, **options).choices[0].message)
        return 1

    return agent


def ids(turn):
    return turn.context + turn.completion.tokens


def is_one_sequence(episode):
    pairs = list(pairwise(episode.turns))
    return bool(pairs) and all(two.context[: len(ids(one))] == ids(one) for one, two in pairs)


def test_1_sampled_ids_are_kept_where_encoding_their_text_gives_others():
    model = Model(["a", "b"])
    episode = model.play(talk(3))
    assert model.tokens("ab") != model.tokens("a", "b") == episode.turns[0].completion.tokens[:-1]
    assert is_one_sequence(episode)


def test_2_a_template_that_strips_reasoning_is_obeyed_and_announced():
    model = Model("secret\n</think>\n\nanswer", template=templates.QWEN_TAGS)
    episode = model.play(talk(2))
    first, second = (model.tokenizer.decode(ids(turn)) for turn in episode.turns)
    assert (first.count("secret"), second.count("secret"), second.count("answer")) == (1, 1, 2)
    assert not is_one_sequence(episode)
    assert "drops the reasoning" in model.chat.history_note()
    assert templates.chat(templates.HERMES).history_note() is None


@pytest.mark.parametrize("limit", [200, 3], ids=["ended", "cut off"])
def test_3_each_context_has_all_of_the_templates_separators(limit):
    model = Model("hello")
    episode = model.play(talk(3), max_new_tokens=limit)
    expected = model.tokenizer.apply_chat_template(
        episode.messages[:-1], add_generation_prompt=True, tokenize=False
    )
    assert model.tokenizer.decode(episode.turns[-1].context) == expected
    assert is_one_sequence(episode)


def test_4_equal_messages_are_not_taken_for_equal_tokens():
    def agent(row, endpoint):
        create = client(endpoint).chat.completions.create
        reply, same = (create(model="m", messages=[user("?")]).choices[0].message for _ in range(2))
        create(model="m", messages=[user("?"), reply, user("!")], tools=sdk_agents.TOOLS)
        return reply == same

    model = Model(["a", "b"], ["ab"])
    episode = model.play(agent)
    one, other, with_tools = episode.turns
    assert episode.scores["agent"].score == 1
    assert ids(one) != ids(other)
    assert model.tokenizer.decode(with_tools.context).startswith("<|im_start|>tools")


def test_5_a_streamed_tool_call_keeps_its_ids():
    def agent(row, endpoint):
        messages, stream = [user("1+2?")], client(endpoint).chat.completions.stream
        for _ in range(2):
            with stream(model="m", messages=messages, tools=sdk_agents.TOOLS) as events:
                messages.append(message := events.get_final_completion().choices[0].message)
            for call in message.tool_calls or []:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "3"})
        return 1

    model = Model(["a", "b", CALL], "3")
    episode = model.play(agent)
    assert episode.turns[0].completion.tokens[:-1] == model.tokens("a", "b", CALL)
    assert [message["role"] for message in episode.messages[1:3]] == ["assistant", "tool"]
    assert is_one_sequence(episode)


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_6_a_client_that_asks_for_events_gets_events(route):
    replies = []

    def agent(row, endpoint):
        asked = {"input": "?"} if route == "responses" else {"messages": [user("?")]}
        body = asked | {"model": "m", "stream": True}
        body |= {"max_tokens": 9} if route == "messages" else {}
        key = {"authorization": f"Bearer {endpoint.api_key}"}
        replies.append(httpx.post(f"{endpoint.base_url}/{route}", json=body, headers=key))
        return 1

    assert len(Model("hello").play(agent).turns) == 1
    assert replies[0].headers["content-type"].startswith("text/event-stream")
    assert "hello" in replies[0].text


def test_7_a_retried_request_is_sampled_and_trained_once():
    def agent(row, endpoint):
        impatient = client(endpoint, timeout=0.3, max_retries=20)
        reply = impatient.chat.completions.with_raw_response.create(model="m", messages=[user("?")])
        return reply.retries_taken

    model = Model("first", "second", seconds=1)
    episode = model.play(agent)
    assert episode.scores["agent"].score >= 1
    assert (len(model.requests), [turn.text for turn in episode.turns]) == (1, ["first"])


def test_7_a_reply_that_the_agent_never_saw_is_not_trained():
    def agent(row, endpoint):
        impatient = client(endpoint, timeout=0.3, max_retries=0)
        with pytest.raises(openai.APITimeoutError):
            impatient.chat.completions.create(model="m", messages=[user("one")])
        client(endpoint).chat.completions.create(model="m", messages=[user("two")])
        return 1

    episode = Model("lost", "seen", seconds=1).play(agent)
    assert [turn.text for turn in episode.turns] == ["seen"]


def test_8_langchains_structured_output_is_captured():
    from langchain_openai import ChatOpenAI
    from pydantic import BaseModel

    class Sum(BaseModel):
        total: int

    def agent(row, endpoint):
        model = ChatOpenAI(model="m", base_url=endpoint.base_url, api_key=endpoint.api_key)
        return model.with_structured_output(Sum, method="function_calling").invoke("1+2?").total

    model = Model(' {"total": 3}}\n</tool_call>')
    episode = model.play(agent)
    assert episode.scores["agent"].score == 3
    (turn,) = episode.turns
    assert model.tokenizer.decode(turn.context).endswith('{"name": "Sum", "arguments":')


def test_8_an_episode_with_no_call_fails_and_is_not_scored():
    episode = Model("unused").play(lambda row, endpoint: 1.0)
    assert "the agent never called the model" in str(episode.scores["agent"])


def test_9_an_episode_weighs_the_same_however_many_calls_it_made():
    short, long = (Model("hello").play(talk(turns)) for turns in (1, 12))
    short.advantage, long.advantage = 1.0, -1.0
    algorithm = load_algorithm(LLMConfig(model="m", data="d", agent="agent.py:run"))
    (samples,) = train_samples([[short, long]], algorithm, 32)
    weights = [sample.loss_weight * len(sample.turn.completion.tokens) for sample in samples]
    assert len(samples) == 13
    assert (weights[0], sum(weights[1:])) == pytest.approx((0.5, 0.5))


def test_10_side_parallel_and_compacted_calls_are_branches_of_one_tree():
    system = {"role": "system", "content": "A long system prompt. " * 20}

    async def agent(row, endpoint):
        sdk = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)

        async def ask(*messages):
            reply = await sdk.chat.completions.create(model="m", messages=[system, *messages])
            return reply.choices[0].message

        reply = await ask(user("task"))
        await asyncio.gather(ask(user("a title")), ask(user("a summary")))
        await ask(user("task"), reply, user("go on"))
        return 1

    model = Model("hello")
    episode = model.play(agent)
    assert [m["content"] for m in episode.messages[1:]] == ["task", "hello", "go on", "hello"]
    assert sorted(call[0]["content"] for call in episode.side_calls) == ["a summary", "a title"]
    assert len(episode.turns) == 4
    assert len(pack([ids(turn) for turn in episode.turns])) < 2 * len(system["content"])


def test_11_the_runs_sampling_wins_with_one_note():
    model = Model("hello")
    model.play(talk(2, temperature=0, top_p=0.1, max_tokens=999), temperature=0.7)
    assert {(r.temperature, r.top_p, r.max_new_tokens) for r in model.requests} == {(0.7, 1, 200)}
    (note,) = model.group.incidents.values()
    assert "temperature=0, top_p=0.1, max_tokens=999" in note
    assert "llm.temperature=0.7" in note


@pytest.mark.parametrize(
    "template", [templates.HERMES, templates.QWEN_TAGS], ids=["kept", "stripped"]
)
def test_12_each_turn_tokenises_only_what_is_new(template, monkeypatch):
    sizes, encode = [], Chat.encode
    monkeypatch.setattr(
        Chat, "encode", lambda chat, texts: sizes.extend(map(len, texts)) or encode(chat, texts)
    )
    model = Model("hm\n</think>\n\nhello", template=template)
    episode = model.play(talk(30))
    assert len(episode.turns) == 30
    assert sum(sizes) < 3 * len(model.tokenizer.decode(episode.turns[-1].context))


@pytest.mark.parametrize("agent", sdk_agents.FUNCTIONS, ids=lambda agent: agent.__name__)
def test_13_arguments_that_a_client_writes_again_still_extend_the_sequence(agent):
    model = Model('<tool_call>{"arguments":{"a":1,"b":2},"name":"add"}</tool_call>', "It is 3.")
    episode = model.play(agent, reward=lambda completion, row: completion == "It is 3.")
    assert episode.scores["lambda"].score == 1
    assert "tool\n3<|im_end|>" in model.tokenizer.decode(episode.turns[1].context)
    assert is_one_sequence(episode)
