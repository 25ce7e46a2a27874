"""One bad value from the user's code costs its episode or its group, and the others go on."""

import asyncio
import itertools
import json

import pytest
from support.groups import run_groups

from headrace import RunError
from headrace.core.schedule import Outcome
from headrace.llm.data.chat import Chat


def with_one_bad_episode(config, reply="ok", reward=1):
    episodes = itertools.count()

    class Env:
        def reset(self, row):
            self.number = next(episodes)

        def step(self, message):
            return ("ok", self.number, False) if self.number else (reply, reward, False)

    _, (group,) = run_groups(config, env=Env, reward=[])
    assert group.outcome is Outcome.GRADIENT
    assert group.rewards[1:] == [2, 4, 6]
    return group


def test_a_reply_of_10_mb_ends_its_episode_and_is_neither_tokenised_nor_logged(config, monkeypatch):
    def encode(self, texts, encode=Chat.encode):
        assert max(map(len, texts)) < 100
        return encode(self, texts)

    monkeypatch.setattr(Chat, "encode", encode)
    group = with_one_bad_episode(config, "x" * 10_000_000)
    assert (group.rewards[0], group.record["finish_reasons"][0]) == (1, "length")
    assert len(json.dumps(group.record)) < 4_000


def test_a_lone_surrogate_is_replaced_and_a_nul_is_kept(config):
    group = with_one_bad_episode(config, "a\ud83d\0\ud83d\ude00")
    assert group.rewards[0] == 2
    assert group.record["messages"][0][1]["content"] == "a\ufffd\0😀"


@pytest.mark.parametrize(("reward", "cause"), [(1e308, "gave the reward"), (9e14, "add up to")])
def test_a_huge_reward_or_sum_over_turns_fails_its_episode(config, reward, cause):
    group = with_one_bad_episode(config, reward=reward)
    assert group.rewards[0] is None
    assert cause in group.error.message


@pytest.mark.parametrize("bad", [lambda: 1e308, lambda: 1 / 0], ids=["huge", "raises"])
def test_a_bad_advantage_fails_its_group_and_many_stop_the_run(config, bad):
    def advantage(rewards):
        return [bad() if reward == 5 else reward for reward in rewards]

    llm = {"reward": lambda completion, row: row["n"], "advantage": advantage}
    workload, groups = run_groups(config, 10, group_size=2, max_new_tokens=1, **llm)
    (failed,) = [group for group in groups if group.outcome is Outcome.FAILED]
    assert failed.rewards == [5, 5]
    with pytest.raises(RunError, match=r"llm\.advantage failed for"):
        list(map(workload.check, [failed] * 8))


async def later(value):
    await asyncio.sleep(0)
    return value


class AsyncEnv:
    closed = 0

    async def reset(self, row):
        return await later("?")

    async def step(self, message):
        return await later((None, 2, True))

    async def close(self):
        AsyncEnv.closed += await later(1)


def test_async_code_runs_inside_a_running_event_loop(config, monkeypatch):
    """Jupyter runs every cell like this."""

    async def reward(completion, row):
        return await later(0.5)

    def with_own_loop(completion, row):
        return asyncio.run(later(0.25))

    async def tool():
        return await later("done")

    async def cell(**llm):
        _, (group,) = run_groups(config, **llm)
        await asyncio.sleep(0)
        return group

    group = asyncio.run(cell(env=AsyncEnv, reward=[reward, with_own_loop]))
    assert (group.rewards, AsyncEnv.closed) == ([2.75] * 4, 4)

    # The tiny model cannot spell a call.
    call = {"type": "function", "function": {"name": "tool", "arguments": {}}}
    monkeypatch.setattr("headrace.llm.data.parser.find_calls", lambda text: [call])
    group = asyncio.run(cell(tools=[tool], reward=reward))
    assert {talk[1]["content"] for talk in group.record["messages"]} == {"done"}


def test_a_reward_in_trls_style_sees_the_same_special_tokens_as_any_other(config):
    """Tags such as <think> are special in some vocabularies, and rewards look for them."""
    llm = {"reward": lambda completions, **_: [text.count("<") for text in completions]}
    _, (group,) = run_groups(config, group_size=32, max_new_tokens=8, **llm)
    assert group.rewards == [text.count("<") for text in group.record["completions"]]
    assert any(group.rewards)
