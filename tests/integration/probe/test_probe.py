"""Whole probes of tiny jobs, in this process."""

import json

import pytest
from typer.testing import CliRunner

import tiny
import toy_envs
from headrace import Config
from headrace.cli import app
from headrace.config.root import to_toml
from headrace.probe import gym
from headrace.probe.job import probe_job
from headrace.probe.layout import in_this_process
from headrace.probe.llm import exploits, sampling, truncation


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_GROUPS", 16)
    monkeypatch.setattr(exploits, "_MOST_ROWS", 4)
    monkeypatch.setattr(truncation, "_LEAST_LIMIT", 64)
    monkeypatch.setattr(gym, "_STEPS", 2000)
    monkeypatch.setattr(gym, "_MOST_STEPS", 4000)


def test_the_command_prints_only_json_and_leaves_nothing(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = config(llm={"reward": tiny.reward("zero"), "max_new_tokens": 2})
    (tmp_path / "job.toml").write_text(to_toml(job))
    result = CliRunner().invoke(app, ["probe", "job.toml", "--json"], catch_exceptions=False)
    found = json.loads(result.stdout)
    assert "sampled 16 groups" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["job.toml"]
    # The completions earn nothing even if they may end, so the limit is not the cause.
    assert [(f["kind"], f["step"]) for f in found["findings"]] == [
        ("too_hard", 0),
        ("truncated", 0),
    ]
    assert found["worth_it"] is False
    assert found["pass@8"]["mean"] == found["groups_with_gradient"]["mean"] == 0
    assert found["truncation"]["enough_tokens"] > 2
    assert found["step"]["update"]["basis"].startswith("measured")
    assert found["run_seconds"] == pytest.approx(job.steps * found["step"]["seconds"])
    ((prompt, reply),) = found["conversation"]["sequences"]
    assert prompt["text"].startswith("<s>u:")
    assert (prompt["trained"], reply["trained"]) == (False, True)
    assert found["conversation"]["text"] == f"{prompt['text']}[[[{reply['text']}]]]"


def test_a_random_policy_keeps_to_the_masks():
    job = Config(gym={"env": toy_envs.Picky, "env_config": {"where": "position"}, "batch_size": 64})
    found = probe_job(job).to_json()
    assert found["worth_it"] is True
    assert found["random_return"]["mean"] == pytest.approx(2, abs=0.2)  # 4 steps that pay 0.5
    assert list(found["observations"]) == ["observation['position']"]


def test_a_job_for_eight_gpus_is_fitted_to_a_machine_without_any(monkeypatch):
    monkeypatch.setattr("headrace.diagnose.node_info._ask_torch", lambda *_: 0)
    config, notes = in_this_process(Config.load("gsm8k-8gpu", ["llm.data=train.jsonl"]))
    assert (config.llm.engine, config.has_actors) == ("native", False)
    assert config.rollout.gpus_per_worker == config.learner.gpus_per_worker == 0
    assert "in place of vLLM" in notes[0]
    assert "laid out for 8 GPUs, and this machine has none" in notes[1]


def test_an_engine_for_four_gpus_is_fitted_to_one(monkeypatch):
    monkeypatch.setattr("headrace.diagnose.node_info._ask_torch", lambda *_: 1)
    monkeypatch.setattr("headrace.probe.layout.check_engine", lambda *_: [])
    wide = ["rollout.gpus_per_worker=4", "llm.engine_args.tensor_parallel_size=4"]
    config, (note,) = in_this_process(Config.load("gsm8k-8gpu", ["llm.data=train.jsonl", *wide]))
    assert (config.llm.engine, config.llm.engine_args.processes) == ("vllm", 1)
    assert config.rollout.gpus_per_worker == config.learner.gpus_per_worker == 1
    assert "probed on 1 GPU" in note


def test_a_limit_that_hides_right_answers_is_named_first(config, tmp_path):
    (tmp_path / "long.py").write_text(
        "def score(completion, row, token_ids):\n    return len(token_ids) > 2\n"
    )
    job = config(llm={"reward": f"{tmp_path}/long.py:score", "max_new_tokens": 2})
    (path := tmp_path / "job.toml").write_text(to_toml(job))
    result = CliRunner().invoke(app, ["probe", str(path), "--json"], catch_exceptions=False)
    first, *others = (finding["kind"] for finding in json.loads(result.stdout)["findings"])
    assert (first, "too_hard" in others) == ("truncated", True)
