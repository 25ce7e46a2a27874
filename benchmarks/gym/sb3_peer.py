"""Stable-Baselines3's PPO, masked or recurrent if need be. Writes [seconds, steps, return]."""

import json
import sys
import time

import gymnasium
import numpy as np
import tasks  # noqa: F401
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize


class Masked(gymnasium.Wrapper):
    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s)


class SmallCNN(BaseFeaturesExtractor):
    """Headrace's CNN for small images. Stable-Baselines3's own needs 36 x 36 pixels."""

    def __init__(self, space):
        super().__init__(space, features_dim=256)
        nn, (height, width, channels) = torch.nn, space.shape
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * -(-height // 2) * -(-width // 2), 256), nn.ReLU()),
        )

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2))


class Record(BaseCallback):
    """At each batch's start, when the one before has been trained on, as Headrace's lines are."""

    def __init__(self, target):
        super().__init__()
        self.target, self.reached = target, False

    def _on_training_start(self):
        self.began = time.perf_counter()

    def _on_rollout_start(self):
        if self.num_timesteps:
            returns = [episode["r"] for episode in self.model.ep_info_buffer]
            mean = float(np.mean(returns)) if returns else None
            print(
                json.dumps([time.perf_counter() - self.began, self.num_timesteps, mean]), flush=True
            )
            self.reached = None not in (mean, self.target) and mean >= self.target

    def _on_training_end(self):
        if not self.reached:
            self._on_rollout_start()

    def _on_step(self):
        return not self.reached


def main(job):
    torch.set_num_threads(job["threads"])
    masked = job["env"].startswith("Taxi")
    envs = make_vec_env(
        job["env"], job["envs"], job["seed"], wrapper_class=Masked if masked else None
    )
    if job["normalize_observations"] or job["normalize_rewards"]:
        which = {"norm_obs": job["normalize_observations"], "norm_reward": job["normalize_rewards"]}
        envs = VecNormalize(envs, gamma=job["gamma"], **which)
    network = {"net_arch": job["hidden"]}
    if len(envs.observation_space.shape) == 3:
        network["features_extractor_class"] = SmallCNN
    if job["recurrent"]:
        network["lstm_hidden_size"] = job["hidden"][0]
    model = (RecurrentPPO if job["recurrent"] else MaskablePPO if masked else PPO)(
        "MlpLstmPolicy" if job["recurrent"] else "MlpPolicy",
        envs,
        learning_rate=(lambda left: left * job["lr"]) if job["linear"] else job["lr"],
        n_steps=job["batch_size"] // job["envs"],
        batch_size=job["minibatch_size"],
        n_epochs=job["epochs"],
        gamma=job["gamma"],
        gae_lambda=job["gae_lambda"],
        ent_coef=job["entropy_coef"],
        policy_kwargs=network,
        seed=job["seed"],
        device="cpu",
    )
    model.learn(job["steps"] * job["batch_size"], Record(job["target"]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
