"""Registered ids, curricula, games and memory, on Ray's workers."""

import subprocess
import sys
import threading

import pytest

import tiny
import toy_envs
import toy_games
from headrace import InputError, Trainer
from headrace.runtime.local_socket import SocketClient
from injection import ray_with_faults
from toy_runs import settings_for, train

SCRIPT = """
import random, sys
import gymnasium, headrace

class Coin(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 7 + random.random(), True, False, {}

def make():
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Coin-v0"))

clip = lambda env: gymnasium.wrappers.ClipReward(env, 0, 1)
gymnasium.register("Coin-v0", "__main__:Coin")
for name, steps in [("a", 1), ("b", 1), ("b", 2)]:
    config = headrace.Config(
        steps=steps,
        gym={"env": make, "batch_size": 64, "wrappers": [clip]},
        rollout={"max_staleness": 0},
        eval={"every": 1},
    )
    with headrace.Trainer(config, f"{sys.argv[1]}/{name}", resume=True) as trainer:
        metrics = trainer.fit()
    print(metrics["reward/mean"], metrics["info/episode/r"], metrics["eval/info/episode/r"])
"""


def test_an_id_from_the_users_script_in_a_factory(tmp_path):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, again, resumed = (list(map(float, line.split())) for line in done.stdout.splitlines())
    assert first == again != resumed
    assert resumed == pytest.approx([1, 7.5, 7.5], abs=0.4)


class TestOnOneRay:
    @pytest.fixture(scope="class", autouse=True)
    def ray(self):
        with ray_with_faults(num_cpus=2) as ray:
            yield ray

    def test_a_replaced_worker_keeps_the_curriculum(self, tmp_path, monkeypatch):
        def request(client, what):
            sent.append((what and what[1], bool(result := original(client, what))))
            return result

        sent, original = [], SocketClient.request
        monkeypatch.setattr(SocketClient, "request", request)
        rollout = {"workers": 2, "max_staleness": 0}
        with Trainer(settings_for(9, env=toy_envs.Leveled, rollout=rollout), tmp_path) as trainer:
            assert trainer.call_envs("raise_level", 2) == [2] * 8
            assert trainer.step()["reward/mean"] == 2
            with pytest.raises(InputError, match="cannot send its arguments"):
                trainer.call_envs("raise_level", threading.Lock())
            with pytest.raises(InputError, match="no attribute 'missing'"):
                trainer.call_envs("missing")
            before = set(trainer.call_envs("process"))
            tiny.actor_named(tmp_path, "rollout-1").kill()
            assert trainer.call_envs("raise_level") == [3] * 8
            assert len(before & set(trainer.call_envs("process"))) == 1
            metrics = trainer.fit()
        assert (metrics["reward/mean"], metrics["restarts"]) == (3, 1)
        assert {("load_weights", True), ("submit", True), (None, True)} <= set(sent)

    def test_a_recurrent_policy_plays_itself_on_a_worker_with_stale_weights(self, tmp_path):
        settings = settings_for(
            10,
            env=toy_games.HighCard,
            recurrent="lstm",  # which makes the weights too large to travel inside a call
            rollout={"workers": 1},
            evaluation={"episodes": 100},
        )
        metrics, _ = train(settings, tmp_path)
        assert metrics["eval/win_rate"] > 0.75

    def test_two_learners_train_a_recurrent_policy_as_one_does(self, tmp_path):
        def norms(learners):
            settings = settings_for(
                2, env=toy_envs.Recall, recurrent="gru", rollout={"max_staleness": 0}
            )
            settings.learner.workers = learners
            train(settings, out := tmp_path / str(learners))
            return [line["policy/grad_norm"] for line in tiny.read_rows(out / "metrics.jsonl")[1:]]

        assert norms(2) == pytest.approx(norms(0), rel=1e-2)
