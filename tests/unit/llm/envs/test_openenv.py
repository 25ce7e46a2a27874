import sys
from contextlib import ExitStack, closing

import pytest
from pydantic import create_model

from fake_openenv import Action, CallTool, FakeOpenEnv, Move, Say
from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.envs.openenv import is_full
from headrace.llm.envs.openenv_text import ActionFormat, observation_text
from headrace.llm.envs.server import EVERY, EnvRequest, EnvServer, plan_episodes


def connect(url, **settings):
    llm = LLMConfig(model="m", env=f"openenv:{url}", **settings)
    return EnvServer(plan_episodes(llm, for_other_processes=False))


@pytest.fixture
def start():
    def start(action=Say, **settings):
        remote = stack.enter_context(closing(FakeOpenEnv(action)))
        envs = connect(remote.url, **settings)
        stack.callback(envs, EnvRequest(EVERY))
        return remote, envs

    with ExitStack() as stack:
        yield start


def say(envs, text):
    return envs(EnvRequest(0, message={"role": "assistant", "content": text}))


def text_of(result):
    (message,) = result.messages
    return message["content"]


def test_an_episode_of_text(start):
    remote, envs = start(env_config={"level": 1, "size": 2})
    opening = envs(EnvRequest(0, {"prompt": "Play.", "level": 3}, seed=5))
    assert text_of(opening) == "Play.\n\nbegin\n\nReply with only your message: Some digits"
    assert remote.resets == [{"seed": 5, "level": 3, "size": 2}]
    first, second = say(envs, "<think>9</think> 12"), say(envs, "4")
    assert remote.actions == [{"message": "12"}, {"message": "4"}]
    assert (text_of(first), first.reward.score, first.done) == ("again", 2, False)
    assert second.done


def test_an_invalid_action_gets_the_error_back_and_is_counted(start):
    _, envs = start(Move)
    assert '"enum": ["up", "down"]' in text_of(envs(EnvRequest(0, {"seed": 1})))
    assert text_of(say(envs, "up")) == "Error: the reply has no JSON object"
    refused = say(envs, '{"direction": "left", "steps": 1}')
    assert text_of(refused) == "Error: direction: Input should be 'up' or 'down'"
    assert (refused.reward.score, refused.done) == (0, False)
    moved = say(envs, 'So:\n```json\n{"direction": "up", "steps": 1}\n```')
    assert (moved.reward.score, moved.reward.numbers) == (1, {"invalid_actions": 2})


def test_the_environments_own_refusal_reaches_the_model(start):
    _, envs = start()
    envs(EnvRequest(0, {"seed": 1}))
    assert text_of(say(envs, "illegal")) == "Error: that is illegal"


def test_tools_are_listed_and_called(start):
    remote, envs = start(CallTool)
    listed = '{"name": "add", "description": "Add.", "inputSchema": {"type": "object"}}'
    assert text_of(envs(EnvRequest(0, {"seed": 1}))).endswith(listed)
    result = say(envs, '<tool_call>{"name": "add", "arguments": {"a": 3}}</tool_call>')
    assert remote.actions == [{"type": "call_tool", "tool_name": "add", "arguments": {"a": 3}}]
    assert text_of(result) == "tool_name: add\nresult: 3"


def test_a_full_server_is_told_from_a_dead_one(start):
    remote, envs = start()
    envs(EnvRequest(0, {"seed": 1}))
    assert is_full(envs(EnvRequest(1, {"seed": 1})))
    remote.close()
    for cause in say(envs, "1"), envs(EnvRequest(2, {"seed": 1})):
        assert not is_full(cause)
        assert f"lost the OpenEnv server at {remote.url}" in cause.message
    with pytest.raises(InputError, match=f"no OpenEnv server answers at {remote.url}"):
        connect(remote.url)


@pytest.mark.parametrize("url", ["echo_env", "127.0.0.1:8000", "http://me:pw@127.0.0.1:8000"])
def test_only_a_plain_url_is_taken(url):
    with pytest.raises(InputError, match="give a running server's URL"):
        connect(url)


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "websockets", None)
    with pytest.raises(InputError, match=r"install headrace\[openenv\]"):
        connect("http://127.0.0.1:8000")


@pytest.mark.parametrize(
    ("fields", "reply", "action"),
    [
        ({"code": (str, ...)}, "Try:\n```python\nprint({})\n```", {"code": "print({})"}),
        ({"answer": (str, ...)}, '{"a": 1}', {"answer": '{"a": 1}'}),
        ({"answer": (str | None, None)}, "7", {"answer": "7"}),
        ({"text": (str, ...), "n": (int, 0)}, '{"text": "a", "n": 2}', {"text": "a", "n": 2}),
        ({"column": (int, ...)}, "3", {"column": 3}),
        ({"column": (int, ...)}, '{x} {"column": 1} or {"column": {}}', {"column": {}}),
        ({"a": (int, ...), "b": (int, ...)}, '{"a":' * 2000, None),
    ],
)
def test_a_reply_becomes_an_action(fields, reply, action):
    schema = create_model("Own", __base__=Action, **fields).model_json_schema()
    assert ActionFormat(schema).parse(reply) == action


def test_metadata_is_shown_only_where_there_is_nothing_else():
    metadata = {"metadata": {"task": "Add."}}
    assert observation_text(metadata) == "Add."
    assert observation_text({"x": 0, "legal": [1], "error": ""} | metadata) == "x: 0\nlegal: [1]"
