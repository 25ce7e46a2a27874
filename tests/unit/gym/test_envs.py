"""Finding an environment from its setting, and storing its spaces."""

import inspect
import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import toy_envs
from headrace import Config, RunError
from headrace.checks.check import Checklist
from headrace.gym.envs import space_json
from headrace.gym.envs.preflight import check_env
from headrace.gym.rollout.runner import EnvRunner, make_envs
from headrace.gym.rollout.sampler import RandomSampler

TOYS = toy_envs.__file__


def test_unbounded_spaces_survive_json():
    space = gymnasium.make("CartPole-v1").observation_space
    text = json.dumps(space_json.to_json(space), allow_nan=False)
    assert space_json.from_json(json.loads(text)) == space


@pytest.mark.parametrize(
    ("env", "arguments", "native"),
    [
        ("CartPole-v1", {}, True),
        ("CartPole", {"sutton_barto_reward": True}, True),
        ("gymnasium.envs:Pendulum-v1", {"g": 2.0}, False),
        (f"{TOYS}:Counter", {"length": 5}, False),
        (lambda config: toy_envs.Counter(config["length"]), {"length": 5}, False),
    ],
)
def test_ways_to_name_an_environment(env, arguments, native):
    config = Config(gym={"env": env, "env_config": arguments})
    made = check_env(config, config.gym, Checklist(["env"])).factory.make(2)
    assert isinstance(made, list) != native
    inner = (made if native else made[1]).unwrapped
    assert all(value in vars(inner).values() for value in arguments.values())


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64])
def test_discrete_spaces_keep_their_dtype(dtype):
    kinds = [spaces.MultiDiscrete([2, 3], dtype, start=[1, 0])]
    if "dtype" in inspect.signature(spaces.Discrete).parameters:  # not in Gymnasium 1.1
        kinds.append(spaces.Discrete(3, start=1, dtype=dtype))
    for space in kinds:
        loaded = space_json.from_json(json.loads(json.dumps(space_json.to_json(space))))
        assert (loaded, loaded.dtype) == (space, dtype)


def test_discrete_spaces_that_were_stored_without_a_dtype_load():
    one, several = {"n": 3, "start": 0}, {"nvec": [2, 3], "start": [0, 0]}
    assert space_json.from_json({"type": "Discrete", **one}) == spaces.Discrete(3)
    assert space_json.from_json({"type": "MultiDiscrete", **several}) == spaces.MultiDiscrete(
        [2, 3]
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("reward", "is_vector"),
    [(np.nan, False), (1e308, False), (-1e39, True), (10**400, False), (np.array([1e39]), False)],
    ids=lambda value: f"{value!s:.8}",
)
def test_a_reward_too_large_for_float32_is_reported_as_a_nan_is(reward, is_vector):
    def make():
        return gymnasium.wrappers.TransformReward(toy_envs.Counter(), lambda _: reward)

    config = Config(gym={"env": (lambda: SyncVectorEnv([make])) if is_vector else make})
    envs = make_envs(check_env(config, config.gym, Checklist(["env"])), 1)
    runner = EnvRunner(envs, RandomSampler(envs.codec))
    runner.reset(7)
    with pytest.raises(
        RunError, match=r"environment 0 \(seed 7\) gave a reward that is not finite"
    ):
        list(runner.collect(8, 0.99, complete=False))
