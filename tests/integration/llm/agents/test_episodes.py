"""An agent's episode: its result, its limits, and its key."""

import threading
import time

import httpx
import openai
import pytest

import sdk_agents
import templates
from headrace.core import clock
from headrace.diagnose.failure import Cause
from headrace.llm.types import RewardResult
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
    assert "in careless" in "".join(model.group.incidents.values())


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


def test_another_episodes_key_a_dead_key_and_no_key_are_refused():
    endpoints, both = [], threading.Barrier(2)

    def status(endpoint, key):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return httpx.get(f"{endpoint.base_url}/models", headers=headers).status_code

    def agent(row, endpoint):
        endpoints.append(endpoint)
        ask(endpoint)
        both.wait()
        (other,) = set(endpoints) - {endpoint}
        keys = endpoint.api_key, other.api_key, None
        assert [status(endpoint, key) for key in keys] == [200, 401, 401]
        if both.wait():  # one of the two waits for the other to end
            while (dead := status(other, other.api_key)) == 200:
                time.sleep(0.01)
            assert dead == 401
        return 1

    model = Model("hello")
    model.play(agent, episodes=2)
    assert [episode.scores["agent"] for episode in model.episodes] == [RewardResult(1)] * 2


def test_anthropics_tool_runner_needs_no_change():
    import anthropic

    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        """Adds two numbers."""
        return str(a + b)

    def agent(row, endpoint):
        client = anthropic.Anthropic(base_url=endpoint.base_url, api_key=endpoint.api_key)
        runner = client.beta.messages.tool_runner(
            model=endpoint.model,
            max_tokens=1024,
            tools=[add],
            messages=[{"role": "user", "content": "1+2?"}],
        )
        return runner.until_done().content[0].text == "It is 3."

    episode = Model(CALL, "It is 3.").play(agent)
    assert episode.scores["agent"] == RewardResult(1)
    assert [message["content"] for message in episode.messages] == ["1+2?", "", "3", "It is 3."]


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
