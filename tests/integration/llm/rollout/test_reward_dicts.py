"""What a reward's dict leaves in a group's record, and in the metrics."""

import itertools
import json
import math

import pytest
from support.groups import in_turn, run_groups

from headrace.diagnose import redact
from headrace.llm.metrics import reward_metrics


def test_a_dict_is_recorded_and_becomes_metrics(config):
    judge = in_turn(
        {"score": 1, "correct": True, "rows": 4, "pred": "x"},
        {"score": 0.5, "correct": False, "reason": "wrong table", "rows": 2, "time": math.nan},
        0,
        KeyError("table"),
    )
    _, (group,) = run_groups(config, reward=judge)
    assert group.rewards == [1, 0.5, 0, None]
    assert group.record["correct"] == [True, False, None, None]
    assert group.record["reasons"] == [None, "wrong table", None, "KeyError: 'table'"]
    assert group.record["reward_numbers"] == {"judge/rows": [4, 2, None, None]}
    assert group.record["lengths"] == [trajectory.length for trajectory in group.payload]
    training = reward_metrics([group], "reward/", "rewards/")
    assert (training["reward/correct"], training["rewards/judge/rows"]) == (0.5, 3)
    held_out = reward_metrics([group], "eval/reward_", "eval/rewards/")
    assert held_out["eval/rewards/judge/rows"] == 3
    assert not any("correct" in name for name in held_out)


def test_a_number_adds_only_lengths(config):
    _, (group,) = run_groups(config, reward=in_turn(0, 1))
    assert list(group.record) == ["prompt", "completions", "finish_reasons", "lengths", "openings"]
    assert "reward/correct" not in reward_metrics([group], "reward/", "rewards/")


def test_the_first_listed_reward_says_what_is_correct_whenever_it_runs(config):
    async def measure(completion, row):
        return {"score": 1, "correct": False, "reason": "no"}

    def lenient(completions, **_):
        return [{"score": 2, "correct": True, "reason": "yes"}, None, 3, {"score": 4}]

    rewards = [measure, lenient, lambda completion, row: {"score": 1, "correct": True}]
    _, (group,) = run_groups(config, reward=rewards, reward_weights=[0, 1, 1])
    assert group.rewards == [3, 1, 4, 5]
    assert group.record["correct"] == [False] * 4
    assert group.record["reasons"][:2] == ["measure: no; lenient: yes", "no"]
    assert group.record["reward_parts"]["measure"] == [1] * 4


def test_a_reward_that_fails_does_not_hide_what_another_found(config):
    rewards = [in_turn(OSError("down")), in_turn({"score": 1, "correct": True, "n": 2})]
    _, (group,) = run_groups(config, reward=rewards)
    assert group.record["correct"] == [True] * 4
    assert group.record["reasons"] == ["OSError: down"] * 4
    metrics = reward_metrics([group], "reward/", "rewards/")
    assert (metrics["reward/failed"], metrics["rewards/judge_/n"]) == (4, 2)
    assert math.isnan(metrics["reward/mean"])


def test_an_environments_scores_add_up_and_its_latest_word_counts(config):
    class Env:
        def reset(self, row):
            self.results = [
                {"score": 2, "correct": True, "passed": 3},
                {"score": 1, "correct": False, "reason": "a typo", "passed": 1, "typos": 1},
            ]

        def step(self, message):
            return "ok", self.results.pop(), False

    _, (group,) = run_groups(config, env=Env, reward=[], group_size=2)
    assert (group.rewards, group.record["correct"]) == ([3, 3], [True, True])
    assert group.record["reward_numbers"] == {"env/passed": [3, 3], "env/typos": [1, 1]}


def test_keys_and_reasons_are_limited(config, monkeypatch):
    calls, notices = itertools.count(), []
    monkeypatch.setattr("headrace.watchdog.heartbeat.notify", notices.append)

    def noisy(completion, row):
        return {"score": 1, "steady": 1, f"{next(calls)}\n{'k' * 999}": 1, "reason": "x" * 600}

    _, groups = run_groups(config, 3, reward=noisy, group_size=24, max_new_tokens=1)
    names = [name for name in reward_metrics(groups, "reward/", "") if name.startswith("noisy/")]
    assert len(names) == 64
    assert all(len(name) <= 70 and name.isprintable() for name in names)
    assert groups[-1].record["reward_numbers"]["noisy/steady"] == [1] * 24
    assert len(groups[0].record["reasons"][0]) <= 500
    assert len(notices) == 1


@pytest.mark.parametrize("padding", [0, 235])
def test_secrets_are_hidden_even_where_a_reason_is_cut(config, monkeypatch, padding):
    monkeypatch.setattr(redact, "_remembered", ("correct-horse-battery",))
    monkeypatch.setenv("JUDGE_TOKEN", "horse-and-staple")
    text = "." * padding + "correct-horse-battery horse-and-staple" + "." * 999
    _, (group,) = run_groups(config, reward=in_turn({"score": 1, "reason": text, text: 1}))
    assert "horse" not in json.dumps(group.record)
    assert "correct-h" not in json.dumps(group.record)
