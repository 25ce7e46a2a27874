"""Replaying steps under other settings of the learner, and from learners in actors."""

import math
import shutil

import pytest

import tiny
from headrace import InputError, RunError, Trainer
from headrace.checkpoint.kept_steps import kept_steps
from headrace.llm.algorithms.losses import ppo
from replaying import logged_norm, notes, replay
from tiny_tasks import Endless

SEVERAL_UPDATES = {"minibatches": 2, "updates_per_batch": 2, "micro_batch_tokens": 24}


def assert_reproduced(run, step):
    found = replay(run, step)
    assert found["grad_norm"] == pytest.approx(logged_norm(run, step), rel=1e-4)
    assert math.fsum(group["share"] for group in found["groups"]) == pytest.approx(1, abs=1e-4)
    return found


def test_several_updates_on_stale_episodes(config, tmp_path):
    llm = SEVERAL_UPDATES | {"env": Endless, "max_turns": 2, "old_logprobs": "sampler"}
    rollout = {"max_staleness": 1}
    tiny.fit(config(steps=3, llm=llm, rollout=rollout, learner={"replay_steps": 3}), tmp_path)
    assert assert_reproduced(tmp_path, 3)["update"]["of"] == 4


def test_only_an_adapter_is_kept_and_its_base_model_may_move(model_folder, data, tmp_path):
    model, run = shutil.copytree(model_folder(), tmp_path / "before"), tmp_path / "run"
    llm = {"lora_rank": 2, "kl_coef": 0.5, "top_p": 0.9, "temperature": 0.8}
    tiny.fit(tiny.make_config(model, data, steps=3, llm=llm, learner={"replay_steps": 3}), run)
    assert not (run / "replay/step-3/model").exists()
    model.rename(tmp_path / "after")
    with pytest.raises(InputError, match=r"set llm.model in .* to where that model is now"):
        replay(run, 3)
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("before", "after"))
    assert_reproduced(run, 3)


def test_tokens_that_spell_a_secret_are_not_kept(config, tmp_path):
    llm = {"env": Endless, "env_config": {"reply": "password=hunter2hunter2"}, "max_turns": 2}
    tiny.fit(config(steps=1, llm=llm, learner={"replay_steps": 1}), tmp_path)
    assert "one of the run's secrets" in notes(tmp_path, "step_not_kept")[0]
    assert not (tmp_path / "replay").exists()


def test_sharded_learners_keep_their_steps_up_to_the_one_that_ends_the_run(config, tmp_path):
    marker, run = tmp_path / "diverged", tmp_path / "run"

    def loss(inputs):
        return ppo(inputs)[0] * (math.nan if marker.exists() else 1)

    learner = {"workers": 2, "replay_steps": 1}
    with Trainer(config(llm=SEVERAL_UPDATES | {"loss": loss}, learner=learner), run) as trainer:
        trainer.step()
        marker.touch()
        with pytest.raises(RunError, match="not finite in 10 updates in a row"):
            trainer.fit()
    assert kept_steps(run) == [1, 2, 3, 4]
    assert_reproduced(run, 1)
    found = replay(run, 4)
    assert (found["grad_norm"], found["reproduced"], found["update"]["number"]) == (None, True, 1)
