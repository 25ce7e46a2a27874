"""PPO on a GPU, with no workers."""

import pytest
import torch
from gymnasium import spaces

import toy_envs
from headrace import Config, Trainer, load_policy
from toy_nets import Recurrent

pytestmark = pytest.mark.gpu


def masked_job():
    """RLlib's example where Ray is installed, and otherwise one of ours that is as strict."""
    try:
        toy_envs.rllib_example(100, 5)
    except ImportError:
        return {"env": toy_envs.Picky, "env_config": {"where": "observations"}}
    return {"env": toy_envs.rllib_example, "env_config": {"actions": 100, "size": 5}}


def test_the_masked_job_with_a_gpu_learner(tmp_path):
    config = Config(
        gym=masked_job() | {"activation": "relu", "batch_mode": "complete_episodes"},
        rollout={"workers": 0, "max_staleness": 0},
        learner={"gpus_per_worker": 1},
        eval={"every": 1},
        checkpoint={"every": 5},
    )
    torch.cuda.reset_peak_memory_stats()
    with Trainer(config, tmp_path) as trainer:
        assert trainer.fit()["policy/logprob_gap"] < 1e-3
    assert torch.cuda.max_memory_allocated() > 0
    assert (tmp_path / "checkpoints/step-20").is_dir()


def test_a_users_lstm_trains_on_the_gpu(tmp_path):
    config = Config(
        gym={"env": "CartPole-v1", "model": Recurrent},
        rollout={"workers": 0},
        learner={"gpus_per_worker": 1},
    )
    with Trainer(config, tmp_path) as trainer:
        assert trainer.step()["policy/grad_norm"] > 0


@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_the_built_in_memory_learns_on_the_gpu(tmp_path, recurrent):
    config = Config(
        gym={"env": toy_envs.Recall, "recurrent": recurrent},
        rollout={"workers": 0, "gpus_per_worker": 1, "max_staleness": 0},
        learner={"gpus_per_worker": 1, "lr": 5e-3},
    )
    with Trainer(config, tmp_path) as trainer:
        metrics = trainer.fit()
    assert metrics["info/is_success"] > 0.9
    assert metrics["policy/logprob_gap"] < 1e-2  # cuDNN's recurrent layers may use TF32


@pytest.mark.parametrize("acted", [spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))], ids=str)
def test_sampling_and_learning_from_images_on_the_gpu(tmp_path, acted):
    observed = spaces.Dict(image=spaces.Box(0, 255, (40, 40, 3), "uint8"), side=spaces.Discrete(2))
    arguments = {"observation_space": observed, "action_space": acted}
    config = Config(
        gym={"env": toy_envs.Echo, "env_config": arguments, "normalize_rewards": True},
        rollout={"workers": 0, "gpus_per_worker": 1},
        learner={"gpus_per_worker": 1},
    )
    with Trainer(config, tmp_path) as trainer:
        trainer.fit()
    env = toy_envs.Echo(observed, acted)
    assert env.step(load_policy(tmp_path).act(env.reset(seed=0)[0]))[1] > 0.8
