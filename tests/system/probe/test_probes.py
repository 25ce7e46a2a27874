"""Whole probes of jobs that misbehave, or that have several turns."""

import os
import time

import gymnasium
import pytest

import tiny
import toy_envs
from headrace import Config, RunError
from headrace.llm.model.logprobs import log_distribution
from headrace.probe import gym
from headrace.probe.job import probe_job
from headrace.probe.llm import exploits, sampling, scoring, truncation, update


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_GROUPS", 16)
    monkeypatch.setattr(exploits, "_MOST_ROWS", 4)
    monkeypatch.setattr(truncation, "_LEAST_LIMIT", 64)
    monkeypatch.setattr(gym, "_MOST_STEPS", 4000)


def kinds(found):
    return {finding["kind"] for finding in found["findings"]}


def test_a_reward_that_hangs_or_crashes_on_junk_is_reported(config, monkeypatch):
    def fragile(completion, row):
        if completion == row["prompt"]:
            time.sleep(600)
        if completion.startswith("Well"):
            os.abort()
        return len(completion) % 2

    monkeypatch.setattr(scoring, "_LEAST_TIMEOUT_S", 2)
    job = config(llm={"reward": [fragile, tiny.reward("zero")]}, rollout={"reward_processes": 0})
    found = probe_job(job).to_json()
    errors = {entry["answer"]: entry.get("error", "") for entry in found["junk_answers"]}
    assert errors["the prompt echoed"].startswith("TimeoutError")
    assert "process" in errors["filler"]
    assert found["rewards"]["fragile"]["std_within_groups"] > found["rewards"]["zero"]["std"] == 0


def test_every_turn_is_shown_and_an_environment_is_tried_on_junk(config):
    class Chatty:
        def reset(self, row):
            self.turns = 0

        def step(self, message):
            self.turns += 1
            return "more", float(not message["content"]), self.turns == 2

    found = probe_job(config(llm={"reward": [], "env": Chatty})).to_json()
    parts = [part for sequence in found["conversation"]["sequences"] for part in sequence]
    assert [part["trained"] for part in parts] == [False, True, False, True]
    assert "u:more" in parts[2]["text"]
    assert any("pays for an empty answer" in f["message"] for f in found["findings"])


def test_an_agent_whose_rows_have_no_prompt_is_tried_on_junk(config, tmp_path):
    def agent(row, endpoint):
        import openai

        client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        for text in ("title", f"{row['a']}+1="):
            messages = [{"role": "user", "content": text}]
            reply = client.chat.completions.create(model="m", messages=messages)
        return reply.choices[0].message.content

    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"a": a} for a in range(4)])
    llm = {"agent": agent, "data": rows, "reward": lambda completion, row: float(not completion)}
    found = probe_job(config(llm=llm | {"group_size": 2})).to_json()
    assert len(found["conversation"]["sequences"]) == 2
    assert "agent" not in found["rewards"]
    assert any("pays for an empty answer" in f["message"] for f in found["findings"])


def test_an_update_that_does_not_fit_is_estimated(config, monkeypatch):
    monkeypatch.setattr(update, "available_memory", lambda: 0)
    found = probe_job(config(llm={"reward": tiny.reward("one")})).to_json()
    assert found["step"]["update"]["basis"].startswith("estimated")
    assert found["memory"]["measured"] is None
    assert kinds(found) == {"too_easy", "gameable_reward"}


def test_a_sampler_that_disagrees_with_the_learner_is_found(config, monkeypatch):
    samplers_own = "headrace.llm.engines.native.sampling.log_distribution"
    monkeypatch.setattr(samplers_own, lambda x, *rest: log_distribution(2 * x, *rest))
    assert "sampler_mismatch" in kinds(probe_job(config()).to_json())


def scaled(observations=1, rewards=1):
    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: r * rewards)
    return gymnasium.wrappers.TransformObservation(env, lambda o: o * observations, None)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"env": "MountainCar-v0"}, "it was -1 on every step"),
        ({"env": "Pendulum-v1"}, None),
        ({"env": scaled, "env_config": {"rewards": 0}}, "never saw a reward"),
        ({"env": scaled, "env_config": {"rewards": 1e4}}, "rewards are too large"),
        ({"env": scaled, "env_config": {"rewards": 1e4}, "normalize_rewards": True}, None),
        ({"env": scaled, "env_config": {"observations": 1e3}}, "observations are far"),
        (
            {"env": scaled, "env_config": {"observations": 1e3}, "normalize_observations": True},
            None,
        ),
        ({"env": toy_envs.Counter}, "it was 6 in every episode"),
    ],
)
def test_gymnasium_findings(settings, expected):
    found = probe_job(Config(gym=settings | {"batch_size": 64}, checks={"skip": ["env"]})).to_json()
    assert [expected in f["message"] for f in found["findings"]] == [True] * bool(expected)


def test_an_environment_without_a_time_limit_is_probed():
    settings = {"env": "Pendulum-v1", "env_config": {"max_episode_steps": -1}, "batch_size": 64}
    found = probe_job(Config(gym=settings)).to_json()
    assert found["random_return"] is None
    assert found["reward_seen"]
    assert "no time limit" in found["notes"][0]


def test_an_environment_that_hangs_ends_the_probe():
    settings = {"env": toy_envs.Faulty, "env_config": {"how": "hangs"}}
    with pytest.raises(RunError) as raised:
        probe_job(Config(gym=settings, rollout={"call_timeout_s": 1}, checks={"skip": ["env"]}))
    assert raised.value.failure.kind == "hang"
