"""The judge, and users' rewards that call a server, in a rollout worker."""

import asyncio
import os
from contextlib import closing

import pytest

from groups import run_groups
from headrace import InputError
from headrace.llm.rewards.judge import Judge
from headrace.llm.rewards.judge_client import try_judge
from headrace.workloads import workload_of
from mock_judge import KEY, MockJudge, digits
from scoring import sample


def with_rollout(config, **rollout):
    return lambda **settings: config(**settings, rollout=rollout)


@pytest.mark.parametrize(("mode", "requests"), [("grade", 4), ("rank", 1)])
def test_the_judge_scores_each_completion(config, mode, requests):
    with MockJudge() as server:
        judge = server.settings | {"mode": mode}
        _, (group,) = run_groups(config, reward="judge", judge=judge, max_new_tokens=8)
    counts = list(map(digits, group.record["completions"]))
    assert len(set(counts)) > 1
    assert group.rewards == [count / 10 for count in counts]
    assert group.record["reasons"] == [f"{count} digits" for count in counts]
    assert server.statuses == [200] * requests


def test_an_evaluation_grades_even_where_training_ranks(config, data):
    with MockJudge() as server:
        llm = {"reward": "judge", "judge": server.settings | {"mode": "rank"}}
        workload = workload_of(config(llm=llm, eval={"data": data, "samples": 3}))
        with closing(workload.rollout_factory()()) as worker:
            worker.submit({0: workload.eval_tasks(1)[0]})
            while worker.busy:
                worker.advance()
    assert server.statuses == [200] * 3


def test_a_reply_that_cannot_be_read_is_a_failed_reward(config):
    with MockJudge(reply=lambda _: f"Lovely, {KEY}.") as server:
        _, (group,) = run_groups(config, reward="judge", judge=server.settings)
    assert (group.rewards, len(server.statuses)) == ([None] * 4, 4)
    assert group.error.message == "the judge's reply has no score: 'Lovely, [redacted].'"


def test_preflight_names_what_is_wrong(config, monkeypatch):
    def check(**changes):
        return try_judge(Judge(**server.settings | changes), sample("42"))

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with MockJudge() as server:
        assert check().found == "the judge gave 0.2 for a made-up completion"
        for setting, value in [("api_key", ""), ("model", "x"), ("base_url", server.base_url[:-3])]:
            result = check(**{setting: value})
            assert (result.status, f"llm.judge.{setting}" in result.fix) == ("fail", True)
        assert (server.statuses, server.keys[1]) == ([200, 401, 404, 404], None)
        server.per_second = 0
        assert check().status == "warn"
        llm = {"reward": "judge", "judge": server.settings | {"model": "x"}}
        with pytest.raises(InputError, match="answered 404"):
            workload_of(config(llm=llm, checks={"skip": []}))
    assert (check().status, "no reply from" in check().found) == ("fail", True)
    with pytest.raises(InputError, match=r"needs llm\.judge\.model and llm\.judge\.rubric"):
        workload_of(config(llm={"reward": "judge", "judge": {"base_url": server.base_url}}))


def test_only_the_call_that_failed_is_repeated(config):
    calls = []

    def called(name):
        calls.append(name)
        if name != "cheap" and calls.count(name) == 1:
            raise ConnectionResetError
        return 1

    async def awaited(completion, row):
        return called("async")

    rewards = [
        lambda completion, row: called("cheap"),
        lambda completion, row: called("plain"),
        awaited,
        lambda completions: [called("trl")] * len(completions),
    ]
    _, (group,) = run_groups(with_rollout(config, reward_processes=0), reward=rewards)
    assert group.rewards == [4] * 4
    assert [calls.count(name) for name in ("cheap", "plain", "async", "trl")] == [4, 5, 5, 2]


def test_async_calls_of_several_groups_fill_the_limit_in_one_process(config):
    running = []

    async def score(completion, row):
        running.append(None)
        most = len(running)
        while len(running) < 6 and not hasattr(score, "was_full"):
            await asyncio.sleep(0.01)
        score.was_full = True
        await asyncio.sleep(0.05)
        running.pop()
        return most

    config = with_rollout(config, reward_processes=1)
    _, groups = run_groups(config, 3, reward=score, rate_limit={"max_concurrency": 6})
    assert max(reward for group in groups for reward in group.rewards) == 6


def test_a_limited_call_that_crashes_or_hangs_costs_only_itself(config, tmp_path):
    async def score(completion, row):
        (tmp_path / f"call-{(number := len(list(tmp_path.glob('call-*'))))}").touch()
        if number == 0:
            os._exit(3)
        await asyncio.sleep(999 if number == 1 else 0)
        return 1

    config = with_rollout(config, reward_processes=1, call_timeout_s=1)
    _, (group,) = run_groups(config, reward=score, rate_limit={"max_concurrency": 1})
    assert group.rewards == [None, None, 1, 1]
    assert "status 3" in group.record["reasons"][0]
    assert "did not return in 1 s" in group.record["reasons"][1]
