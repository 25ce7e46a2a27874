"""A short run of each workload on real actors."""

import pytest

import tiny
from headrace import Config, Trainer


def test_a_language_model_trains_on_an_actors_completions(config, tmp_path):
    with Trainer(config(steps=4, rollout={"workers": 1, "max_staleness": 0}), tmp_path) as trainer:
        trainer.fit()
    metrics = tiny.read_rows(tmp_path / "metrics.jsonl")
    assert max(line["policy/logprob_gap"] for line in metrics) < 1e-3
    assert any(line["policy/grad_norm"] > 0 for line in metrics)
    assert sorted(g["id"] for g in tiny.read_rows(tmp_path / "groups.jsonl")) == list(range(16))


def test_an_agent_survives_the_deaths_of_a_rollout_worker_and_of_its_learner(tmp_path):
    config = Config(
        steps=8,
        gym={"env": "CartPole-v1", "batch_size": 64},
        rollout={"workers": 1, "max_staleness": 0},
        learner={"workers": 1},
        checkpoint={"every": 2},
    )
    with Trainer(config, tmp_path) as trainer:
        trainer.step()
        tiny.actor_named(tmp_path, "rollout-0").kill()
        assert [trainer.step()["step"] for _ in range(2)] == [2, 3]
        tiny.actor_named(tmp_path, "learner-0").kill()
        assert trainer.fit()["restarts"] == 2
    assert [line["step"] for line in tiny.read_rows(tmp_path / "metrics.jsonl")] == [*range(1, 9)]
    assert [group["id"] for group in tiny.read_rows(tmp_path / "groups.jsonl")] == [*range(8)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_notice_after_the_last_poll_is_still_shown(config, tmp_path, monkeypatch, workers):
    def many_keys(completion, row):
        return {"score": len(completion)} | {f"key{n}": n for n in range(70)}

    monkeypatch.setattr("headrace.loop.monitor._POLL_S", 60)
    tiny.fit(config(steps=1, llm={"reward": many_keys}, rollout={"workers": workers}), tmp_path)
    assert sum("more than 64 keys" in said for said in tiny.incidents(tmp_path, "stall")) == 1
