"""Whole Gymnasium runs, in this process."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import tiny
import toy_envs
from headrace import Config, InputError, Trainer, load_policy
from toy_nets import Recurrent
from toy_runs import settings_for, train


class Speaks(toy_envs.Counter):
    action_space = spaces.Dict(a=spaces.Text(3))


TOYS = Path(toy_envs.__file__)
BOX, TWO = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)


SPACES = [
    (spaces.Discrete(3, start=-1), spaces.Discrete(4, start=2)),
    (spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]), spaces.MultiDiscrete([2, 4], start=[0, -1])),
    (spaces.Dict(a=BOX, b=spaces.Tuple([TWO, spaces.MultiBinary(2)])), spaces.MultiBinary(3)),
    (spaces.Box(-1, 1, (), np.float64), spaces.Box(-1, 1, (2, 1))),
    (spaces.Box(0, 255, (36, 40, 3), np.uint8), TWO),
    (spaces.Dict(image=spaces.Box(0, 1, (2, 6, 6)), speed=BOX), TWO),
]


@pytest.mark.parametrize(("observed", "acted"), SPACES, ids=str)
def test_every_kind_of_space_learns_and_loads(tmp_path, observed, acted):
    arguments = {"observation_space": observed, "action_space": acted}
    has_image = "uint8" in str(observed) or "image" in str(observed)
    steps, lr = (4, 1e-3) if has_image else (12, 1e-2)
    settings = settings_for(
        steps, lr, env=toy_envs.Echo, env_config=arguments, normalize_observations=True
    )
    metrics, checkpoint = train(settings, tmp_path)
    assert metrics["eval/reward_mean"] > 0.9

    policy, env = load_policy(checkpoint), toy_envs.Echo(observed, acted)
    assert (policy.observation_space, policy.action_space) == (observed, acted)
    assert all(env.step(policy.act(env.reset(seed=seed)[0]))[1] > 0.8 for seed in range(6))


def test_a_loaded_policy_refuses_or_warns_about_bad_input(tmp_path):
    policy = load_policy(train(settings_for(env=toy_envs.Picky), tmp_path)[1])
    with pytest.warns(UserWarning, match="trained with masks"):
        policy.act([0, 0])
    for observation, mask, message in [
        ([0, 0, 0], [1] * 9, "has the shape"),
        ([0, 0], [1] * 8, "has 8 entries"),
        ([0, 0], [0] * 9, "no legal action"),
        ([0, np.nan], [1] * 9, "not finite"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(observation, mask)


class Net(torch.nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.frozen = torch.nn.Parameter(torch.ones(1, 3), requires_grad=False)
        self.unused = torch.nn.Linear(1, 1)
        self.body = torch.nn.Linear(observation_space["a"].shape[0], action_space.n + 1)

    def forward(self, observation):
        output = self.body(observation["a"] * self.frozen)
        return output[:, :-1], output[:, -1]


def test_a_recurrent_layer_is_in_the_mode_that_cudnn_can_differentiate(tmp_path):
    def watched(*spaces):
        net = Recurrent(*spaces)
        net.lstm.register_forward_pre_hook(
            lambda lstm, _: seen.append((lstm.training, lstm.dropout))
        )
        return net

    seen = []
    with Trainer(settings_for(env="CartPole-v1", model=watched), tmp_path) as trainer:
        seen.clear()
        trainer.step()
    assert set(seen) == {(True, 0)}


def test_a_users_own_module(tmp_path):
    arguments = {"observation_space": spaces.Dict(a=BOX), "action_space": TWO}
    metrics, checkpoint = train(
        settings_for(4, env=toy_envs.Echo, env_config=arguments, model=Net), tmp_path
    )
    assert metrics["eval/reward_mean"] == 1
    with pytest.raises(InputError, match=r"load_policy\(path, model=\.\.\.\)"):
        load_policy(tmp_path)
    assert load_policy(checkpoint, model=Net).act({"a": BOX.high}) == 1
    with pytest.raises(InputError, match="recorded by name only"):
        Config.load(tmp_path / "config.toml")


def test_one_seed_repeats_exactly(tmp_path):
    settings = settings_for(
        3, rollout={"max_staleness": 0}, env="Pendulum-v1", normalize_rewards=True
    )
    saved = [train(settings, tmp_path / name)[1] / "policy.safetensors" for name in "ab"]
    assert saved[0].read_bytes() == saved[1].read_bytes()
    assert tiny.read_rows(tmp_path / "a/metrics.jsonl")[1]["reward/mean"] is None  # none has ended


@pytest.mark.parametrize(
    ("gym", "message"),
    [
        ({"env": "CartPol-v1"}, "did you mean CartPole-v1?"),
        ({"env": str(TOYS)}, "name the class too"),
        ({"env": f"{TOYS}:Countr"}, "did you mean Counter?"),
        ({"env": "Pendulum-v1", "env_config": {"gravity": 1}}, "unexpected keyword argument"),
        ({"env": dict}, "failed to start|not a gymnasium.Env"),
        ({"env": lambda: Speaks()}, "cannot act in"),
        ({"env": "CartPole-v1", "model": lambda *_: torch.nn.Linear(4, 3)}, "should return"),
    ],
)
def test_bad_input(tmp_path, gym, message):
    with pytest.raises(InputError, match=message):
        train(settings_for(**gym), tmp_path)


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    _, checkpoint = train(settings_for(env=toy_envs.Counter), tmp_path)
    (checkpoint / "policy.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"damaged: policy\.safetensors"):
        load_policy(tmp_path)
    (checkpoint / "checkpoint.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer Headrace"):
        load_policy(tmp_path)


@pytest.mark.parametrize("recipe", ["cartpole", "pendulum", "masked"])
def test_the_recipes_run(tmp_path, recipe):
    metrics, _ = train(Config.load(recipe, ["steps=1", "eval.episodes=2"]), tmp_path)
    assert metrics["env_steps"] >= 2048
    assert metrics["eval/episodes"] == 2
