"""A Tune trial that fails and is started again."""

from pathlib import Path

import tiny
from headrace import Config, load_policy, trainable
from headrace.runtime.launch import ray_session

DIES_ONCE = """
import os, pathlib
from gymnasium.envs.classic_control import CartPoleEnv

class Env(CartPoleEnv):
    def step(self, action):
        here = pathlib.Path({folder!r})
        if any(here.glob("saved/*/step-2")) and not (here / "died").exists():
            (here / "died").touch()
            os._exit(1)
        return super().step(action)
"""


def test_a_retry_goes_on_from_the_last_checkpoint(tmp_path):
    from ray import tune

    (tmp_path / "envs.py").write_text(DIES_ONCE.format(folder=str(tmp_path)))
    config = Config(
        steps=9,
        stop_at={"step": 4},
        gym={"env": f"{tmp_path}/envs.py:Env", "batch_size": 128, "minibatch_size": 64},
        rollout={"workers": 0, "max_staleness": 0},
        checkpoint={"every": 2, "dir": str(tmp_path / "saved")},
        checks={"skip": "env"},
    )
    retry = tune.FailureConfig(max_failures=1)
    run = tune.RunConfig(storage_path=str(tmp_path), failure_config=retry, verbose=0)
    with ray_session():
        (result,) = tune.Tuner(trainable(config), run_config=run).fit()

    assert (tmp_path / "died").exists()
    assert result.error is None
    reported = [line["step"] for line in tiny.read_rows(Path(result.path, "result.json"))]
    assert reported.count(1) == 1
    steps = [line["step"] for line in tiny.read_rows(Path(result.path, "run/metrics.jsonl"))]
    assert steps == [1, 2, 3, 4]
    assert load_policy(result.checkpoint.path).act([0, 0, 0, 0]) in (0, 1)
