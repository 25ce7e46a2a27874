"""An agent's episode: its result, its limits, and its key."""

import threading
import time

import openai
import pytest

import sdk_agents
import templates
from headrace.core import clock
from headrace.diagnose.failure import Cause
from scripted_model import Model

BROKEN = '<tool_call>\n{"name": "add", "arguments": {"a": 1,\n</tool_call>'
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def ask(endpoint, text="?", key=None, **options):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=key or endpoint.api_key)
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="m", messages=messages, **options).choices[0]


def returning(result):
    return lambda row, endpoint: ask(endpoint) and result


def length(completion, row):
    return len(completion)


@pytest.mark.parametrize(
    ("result", "scores"),
    [(None, {"length": 5}), ("hi", {"length": 2}), ({"score": 3}, {"agent": 3, "length": 5})],
)
def test_the_reward_scores_the_agents_answer_or_else_its_last_reply(result, scores):
    episode = Model("hello").play(returning(result), reward=length)
    assert {name: given.score for name, given in episode.scores.items()} == scores


def test_an_answer_with_nothing_to_score_it_fails():
    assert "set llm.reward" in str(Model("hello").play(returning("hi")).scores["agent"])


def test_a_failure_is_reported_with_the_agents_own_traceback():
    def careless(row, endpoint):
        return int(ask(endpoint).message.content)

    model = Model("hello")
    assert model.play(careless).scores["agent"].type == "ValueError"
    assert "in careless" in model.group.incidents["agent_error"]


def test_a_full_context_raises_the_sdks_error_and_the_agent_may_recover():
    def agent(row, endpoint):
        with pytest.raises(openai.BadRequestError, match=r"llm\.max_episode_tokens") as refusal:
            ask(endpoint, "long " * 100)
        ask(endpoint, "short")
        return refusal.value.code == "context_length_exceeded"

    episode = Model("hello").play(agent, max_episode_tokens=300)
    assert (episode.scores["agent"].score, episode.finish_reason) == (1, "stop")


def test_an_agent_that_never_stops_is_refused_after_its_last_turn():
    def endless(row, endpoint):
        while True:
            ask(endpoint)

    episode = Model("hello").play(endless, max_turns=3)
    assert (len(episode.turns), episode.finish_reason) == (3, "length")
    assert "llm.max_turns" in str(episode.scores["agent"])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"episode_timeout_s": 2}, "llm.episode_timeout_s"),
        ({"rollout": {"call_timeout_s": 2}}, "rollout.call_timeout_s"),
    ],
)
def test_a_hung_agent_is_stopped_at_either_limit(settings, named):
    released = threading.Event()

    def hangs(row, endpoint):
        released.wait()

    cause = Model("hello").play(hangs, **settings).scores["agent"]
    released.set()
    assert cause.type == "TimeoutError"
    assert named in cause.message
    assert "hangs" in cause.traceback


def test_waiting_for_the_model_is_no_hang_and_is_not_the_agents_time(monkeypatch):
    model, now = Model("hello", seconds=0.6), clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + 1000 * len(model.requests))
    episode = model.play(returning(1), rollout={"call_timeout_s": 600})
    assert not isinstance(episode.scores["agent"], Cause)
    ((own, waited),) = model.group.agent_times
    assert own < 600 < waited


def test_a_key_reaches_only_its_own_episode_and_dies_with_it():
    keys, started = [], threading.Barrier(2)

    def agent(row, endpoint):
        keys.append(endpoint.api_key)
        ask(endpoint, endpoint.api_key[-8:])
        if started.wait() == 0:
            return 1
        (other,) = set(keys) - {endpoint.api_key}
        client = openai.OpenAI(base_url=endpoint.base_url, api_key=other)
        with pytest.raises(openai.AuthenticationError):  # noqa: PT012
            while client.models.list():
                time.sleep(0.01)
        with pytest.raises(openai.AuthenticationError):
            ask(endpoint, key=other)
        return 1

    model = Model("hello")
    model.play(agent, episodes=2)
    assert [episode.scores["agent"].score for episode in model.episodes] == [1, 1]
    assert {e.messages[0]["content"] for e in model.episodes} == {key[-8:] for key in keys}
    assert [len(episode.turns) for episode in model.episodes] == [1, 1]


def test_a_malformed_call_gets_an_error_and_one_more_try():
    def agent(row, endpoint):
        return len(ask(endpoint, tools=sdk_agents.TOOLS).message.tool_calls or [])

    model = Model(BROKEN, CALL)
    episode = model.play(agent)
    assert episode.scores["agent"].score == 1
    assert [turn.is_malformed for turn in episode.turns] == [True, False]
    assert "Error" in model.tokenizer.decode(episode.turns[1].context)

    episode = Model(BROKEN).play(agent)
    assert (episode.scores["agent"].score, episode.last_text) == (0, BROKEN)


def test_the_agents_stop_strings_and_a_lower_token_limit_are_honoured():
    def agent(row, endpoint):
        stopped, cut = ask(endpoint, stop=["Observation"]), ask(endpoint, max_tokens=3)
        return repr([(choice.message.content, choice.finish_reason) for choice in (stopped, cut)])

    episode = Model("Act. Observation: made up").play(agent, reward=length)
    assert episode.last_text == repr([("Act. ", "stop"), ("Act", "length")])


def test_system_text_that_is_added_for_tools_is_shown():
    model = Model("hello", template=templates.NO_TOOLS)
    episode = model.play(lambda row, endpoint: bool(ask(endpoint, tools=sdk_agents.TOOLS)))
    _, _, added = model.group.incidents["added_text"].partition("\n")
    assert '"add"' in added
    assert added in model.tokenizer.decode(episode.turns[0].context)
