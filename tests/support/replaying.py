"""Losses, rewards and environments that spoil one step, and a way to run `headrace replay`."""

import json

import gymnasium as gym
import numpy as np
import torch
from typer.testing import CliRunner

from headrace import Config, Trainer
from headrace.cli import app
from headrace.llm.algorithms.losses import ppo
from headrace.telemetry.jsonl import read_jsonl


class SpoiledLoss:
    """PPO's loss, times `factor` for the first completion of a micro-batch while it is set."""

    factor = 1.0

    def __call__(self, inputs):
        losses = ppo(inputs)[0]
        return losses * losses.new_ones(1).where(inputs.sequences > 0, self.factor)


class Jackpot(gym.Wrapper):
    """CartPole, whose steps numbered in `at` pay a huge reward, or give this observation."""

    def __init__(self, at, observation):
        super().__init__(gym.make("CartPole-v1"))
        self.at, self.observation, self.steps = at, observation, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps not in self.at:
            return observation, reward, *rest
        if self.observation is None:
            return observation, 1e5, *rest
        return np.full_like(observation, self.observation), reward, *rest


class SquareRoot(torch.nn.Module):
    """A network with no derivative at an observation of 0."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.scale, self.head = torch.nn.Parameter(torch.ones(4)), torch.nn.Linear(4, 3)

    def forward(self, observation):
        output = self.head((observation * self.scale).abs().sqrt())
        return output[:, :-1], output[:, -1]


def jackpot_config(steps, at=(), observation=None, **learner):
    """One environment takes 32 steps for each batch."""
    gym = {"env": Jackpot, "env_config": {"at": list(at), "observation": observation}, "epochs": 2}
    return Config(
        steps=steps,
        gym=gym | {"envs_per_worker": 1, "batch_size": 32, "minibatch_size": 16},
        rollout={"workers": 0, "max_staleness": 0},
        learner=learner,
        checks={"skip": ["env"]},
    )


def train_spoiling(config, out, factors):
    """Train with a `SpoiledLoss` that has these factors, by step."""
    config.llm.loss = loss = SpoiledLoss()
    with Trainer(config, out, resume=True) as trainer:
        step = 0
        while step < config.steps:
            loss.factor = factors.get(step + 1, 1.0)
            step = trainer.step()["step"]


def replay_text(run, step, *options):
    result = CliRunner().invoke(
        app, ["replay", str(run), str(step), *options], catch_exceptions=False
    )
    assert result.exit_code == 0
    return result.stdout


def replay(run, step):
    return json.loads(replay_text(run, step, "--json"), parse_constant=lambda name: 1 / 0)


def logged_norm(run, step):
    lines = read_jsonl(run / "metrics.jsonl")
    return next(line["policy/grad_norm"] for line in lines if line["step"] == step)


def notes(run, name):
    return [event["message"] for event in read_jsonl(run / "events.jsonl") if event["name"] == name]
