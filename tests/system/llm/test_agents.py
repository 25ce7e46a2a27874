"""Agents on the real SDKs, trained through the installed command."""

import json
import sys
from pathlib import Path

import pytest

import scripted_model
import sdk_agents
import tiny

AGENTS = Path(sdk_agents.__file__)
EVERY_SDK = """
import asyncio, inspect, sdk_agents
import httpx  # openai reads it from sys.modules, where another thread may have half imported it

def run(row, endpoint):
    result = getattr(sdk_agents, row["sdk"])(row, endpoint)
    return asyncio.run(result) if inspect.iscoroutine(result) else result

def score(completion, row):
    return sum(completion.encode()) % 7
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model.save_model(tmp_path_factory.mktemp("model"))


def train(folder, model, rows, *overrides, **llm):
    (folder / "agent.py").write_text(EVERY_SDK)
    (folder / "sdk_agents.py").write_text(AGENTS.read_text())
    settings = {"reward": "agent.py:score", "group_size": 2, "groups_per_step": len(rows)} | llm
    config = tiny.make_config(
        model, tiny.write_rows(folder / "rows.jsonl", rows), steps=2, llm=settings
    )
    result = tiny.run_command(folder, config, *overrides)
    assert result.returncode == 0, result.stderr
    metrics = tiny.read_rows(folder / "run/metrics.jsonl")
    assert [line["reward/failed"] for line in metrics] == [0, 0], result.stderr
    assert all(line["completion/turns_mean"] == 2 for line in metrics)
    return metrics, result.stderr


ROWS = [{"prompt": "Add 1 and 2.", "sdk": agent.__name__} for agent in sdk_agents.FUNCTIONS]


def test_every_sdk_is_trained_on_exactly_what_was_sampled(tmp_path, model):
    metrics, said = train(tmp_path, model, ROWS, "rollout.max_staleness=0", agent="agent.py:run")
    assert all(0 < line["policy/logprob_gap"] < 1e-3 for line in metrics)
    assert all(line["policy/grad_norm"] > 0 for line in metrics)
    assert said.count("the run's sampling settings are used") == 1


def test_a_program_is_trained_on_ray_while_the_weights_change(tmp_path, model):
    command = [sys.executable, "sdk_agents.py"]
    metrics, _ = train(tmp_path, model, ROWS[:1], "rollout.workers=1", agent_command=command)
    assert metrics[0]["policy/logprob_gap"] < 1e-3
    assert metrics[1]["async/staleness_max"] <= 1
    assert "sk-headrace" not in json.dumps(tiny.read_rows(tmp_path / "run/groups.jsonl"))
