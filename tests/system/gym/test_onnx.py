"""ONNX Runtime and `policy.module` give the actions that `policy.act` gives."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

import toy_envs
from headrace import InputError, load_policy
from headrace.gym.envs.spaces import pick, walk
from headrace.gym.onnx_export import export_onnx
from headrace.gym.policy import Policy
from headrace.gym.saved import read_policy
from toy_runs import settings_for, train

IMAGE = spaces.Dict(
    camera=spaces.Box(0, 255, (2, 8, 8, 3), np.uint8),
    state=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, ())]),
)
RAGGED = spaces.MultiDiscrete([2, 4], start=[0, -1])


def echo(observed, acted):
    return {
        "env": toy_envs.Echo,
        "env_config": {"observation_space": observed, "action_space": acted},
    }


def close(found, wanted):
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(wanted, float), 1e-4, 1e-4)


@pytest.mark.parametrize(
    "gym",
    [
        {"env": "Pendulum-v1", "normalize_observations": True},
        {"env": "Taxi"},
        {"env": toy_envs.Recall, "recurrent": "lstm", "normalize_observations": True},
        {"env": toy_envs.Order, "env_config": {"where": "observation"}, "recurrent": "gru"},
        echo(IMAGE, RAGGED),
        echo(spaces.Box(-1, 1, (2,), np.float64), spaces.Box(0, 90, (2, 1), np.int64)),
    ],
    ids=["normalised", "masked", "lstm", "gru, dict action", "images", "integers"],
)
def test_the_three_forms_of_a_policy_agree(tmp_path, gym):
    saved = read_policy(train(settings_for(**gym), tmp_path / "run")[1])
    generator = torch.Generator().manual_seed(0)
    for name, weight in saved.weights.items():  # so that the actions vary
        if name.startswith("network.policy"):
            weight.normal_(0, 0.2, generator=generator)
    session = onnxruntime.InferenceSession(export_onnx(saved, tmp_path / "out")[0])
    policies, codec, rng = (
        [Policy(saved) for _ in range(5)],
        saved.spec.codec,
        np.random.default_rng(0),
    )
    observed, module, paths = (
        codec.observation_space,
        policies[0].module,
        list(walk(codec.action_space)),
    )
    observed.seed(0)
    state, feed, distinct = None, {"state": np.zeros((5, module.state_size), np.float32)}, set()
    for _ in range(6):
        rows, masks = [observed.sample() for _ in policies], None
        if codec.mask_source:
            masks = rng.random((5, codec.actions.options)) < 0.5
            masks[:, np.cumsum(codec.actions.choices) - 1] = True
        own = [None] * 5 if masks is None else masks
        wanted = [p.act(row, mask) for p, row, mask in zip(policies, rows, own, strict=True)]

        batch = concatenate(observed, rows, create_empty_array(observed, 5))
        with torch.no_grad():
            actions = module(batch, masks, state)
        actions, state = actions if module.state_size else (actions, None)
        names = [each.name for each in session.get_inputs()]
        feed |= dict(zip(names, codec.stack(rows), strict=False)) | {"mask": masks}
        outputs = session.run(None, {name: feed[name] for name in names})
        feed["state"] = outputs[-1]
        for (path, space), exported in zip(paths, outputs, strict=False):
            column = [pick(action, path) for action in wanted]
            close(exported, column)
            close(pick(actions, path), column)
            assert exported.dtype == space.dtype
            distinct |= set(exported.flat)
    assert len(distinct) > 1
    assert len(session.run(None, {name: feed[name][:1] for name in names})[0]) == 1


@pytest.mark.parametrize("fixes_the_batch", [False, True])
def test_a_users_network_exports_for_any_batch_or_says_why_not(tmp_path, fixes_the_batch):
    class Net(torch.nn.Linear):
        def __init__(self, observation_space, action_space):
            super().__init__(4, 3)

        def forward(self, obs):
            output = super().forward(obs.view(len(obs) if fixes_the_batch else obs.shape[0], -1))
            return output[:, :2], output[:, 2]

    saved = read_policy(train(settings_for(env="CartPole-v1", model=Net), tmp_path / "run")[1], Net)
    if fixes_the_batch:
        with pytest.raises(InputError, match=r"in place of len\(x\)"):
            export_onnx(saved, tmp_path)
    else:
        session, obs = (
            onnxruntime.InferenceSession(export_onnx(saved, tmp_path)[0]),
            np.eye(4, dtype="f"),
        )
        assert session.run(None, {"obs": obs})[0].tolist() == list(map(Policy(saved).act, obs))


def test_the_command(tmp_path):
    def export(*arguments):
        command = [sys.executable, "-m", "headrace", "export", tmp_path / "run", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    train(settings_for(env=toy_envs.Recall, recurrent="gru"), tmp_path / "run")
    done = export(tmp_path / "a.onnx", "--onnx")
    assert (done.returncode, done.stderr) == (0, "")
    assert "obs float32[batch, 3], mask bool[batch, 4], state float32[batch, 64]" in done.stdout
    assert "already exists" in export(tmp_path / "a.onnx", "--onnx").stderr
    assert "export --onnx" in export(tmp_path / "b").stderr
    with pytest.raises(InputError, match="pass them as `mask`"):
        load_policy(tmp_path / "run").module(torch.zeros(1, 3))
