"""Stable-Baselines3's PPO, or MaskablePPO. Writes a line of [seconds, steps, return] a batch."""

import json
import sys
import time

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


class Masked(gymnasium.Wrapper):
    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s)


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
    model = (MaskablePPO if masked else PPO)(
        "MlpPolicy",
        envs,
        learning_rate=(lambda left: left * job["lr"]) if job["linear"] else job["lr"],
        n_steps=job["batch_size"] // job["envs"],
        batch_size=job["minibatch_size"],
        n_epochs=job["epochs"],
        gamma=job["gamma"],
        gae_lambda=job["gae_lambda"],
        ent_coef=job["entropy_coef"],
        policy_kwargs={"net_arch": job["hidden"]},
        seed=job["seed"],
        device="cpu",
    )
    model.learn(job["steps"] * job["batch_size"], Record(job["target"]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
