"""What a failing run saves and says, with every worker in this process."""

import json

import pytest
import torch
from safetensors.torch import load_file

from headrace import Config, InputError, RunError, Trainer
from headrace.gym.ppo.learner import PPOLearner
from headrace.gym.ppo.numpy_loss import NumpyLoss
from headrace.gym.workload import GymWorkload

CARTPOLE = {
    "gym": {"env": "CartPole-v1", "batch_size": 64, "normalize_rewards": True},
    "rollout": {"workers": 0},
}


def fail_in_second_step(config, out, patch):
    with Trainer(config, out) as trainer:
        trainer.step()
        patch()
        with pytest.raises(RunError) as raised:
            trainer.step()
    return raised.value.failure


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("workload", ["gym", "llm"])
def test_a_failure_in_the_backward_pass_keeps_the_previous_step(
    config, tmp_path, monkeypatch, workload
):
    def fail(*_, **__):
        raise RuntimeError("the backward pass failed")

    settings = Config(**CARTPOLE) if workload == "gym" else config(rollout={"max_staleness": 0})
    with Trainer(settings, tmp_path / "healthy") as trainer:
        trainer.step()
        expected = trainer.save()
    owner = NumpyLoss if workload == "gym" else torch.Tensor
    fail_in_second_step(
        settings, tmp_path / "run", lambda: monkeypatch.setattr(owner, "backward", fail)
    )
    names = [path.relative_to(expected) for path in expected.rglob("*.safetensors")]
    assert len(names) == 2  # the weights, and the optimizer's state
    for name in names:
        saved = load_file(tmp_path / "run/checkpoints/step-1" / name)
        torch.testing.assert_close(saved, load_file(expected / name), atol=0, rtol=0)


def test_weights_between_two_versions_are_not_saved(tmp_path, monkeypatch):
    def fail_after_training(learner, lr):
        train(learner, lr)
        out_of_memory()

    train = PPOLearner.train
    failure = fail_in_second_step(
        Config(**CARTPOLE),
        tmp_path,
        lambda: monkeypatch.setattr(PPOLearner, "train", fail_after_training),
    )
    assert failure.kind == "gpu_memory"
    assert list(tmp_path.glob("checkpoints/*")) == []


def test_an_emergency_save_that_fails_is_reported_and_hides_nothing(tmp_path, monkeypatch, capfd):
    def disk_is_full(*_, **__):
        raise OSError(28, "No space left on device")

    def patch():
        monkeypatch.setattr(GymWorkload, "task", lambda *_: 1 / 0)
        monkeypatch.setattr(PPOLearner, "model_files", disk_is_full)

    failure = fail_in_second_step(Config(**CARTPOLE), tmp_path, patch)
    (note,) = (line for line in capfd.readouterr().err.splitlines() if "not be saved" in line)
    assert "No space left on device" in note
    assert failure.cause.type == "ZeroDivisionError"
    assert (
        json.loads((tmp_path / "failure.json").read_text())["cause"]["type"] == "ZeroDivisionError"
    )


@pytest.mark.parametrize("error", [InputError("a row is bad"), KeyboardInterrupt()], ids=repr)
def test_an_error_while_groups_are_admitted_reaches_the_caller_as_it_is(
    tmp_path, monkeypatch, error
):
    def refuse(*_):
        raise error

    with Trainer(Config(**CARTPOLE), tmp_path) as trainer:
        trainer.step()
        monkeypatch.setattr(GymWorkload, "task", refuse)
        with pytest.raises(type(error)) as raised:
            trainer.step()
    assert raised.value is error
    assert (tmp_path / "checkpoints/step-2").is_dir()
