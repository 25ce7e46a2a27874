"""Sample Factory's APPO in one layout. Writes a line of [seconds, steps, return] a batch."""

import json
import sys
import tempfile
import time

import gymnasium
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner


def make_env(name, cfg=None, env_config=None, render_mode=None):
    return gymnasium.make(name, disable_env_checker=True)


class Record(AlgoObserver):
    def __init__(self):
        self.began = time.perf_counter()

    def on_training_step(self, runner, training_iteration_since_resume):
        seconds = time.perf_counter() - self.began
        print(json.dumps([seconds, runner.env_steps.get(0, 0), None]), flush=True)


def main(job, folder):
    register_env(job["env"], make_env)
    settings = {
        "env": job["env"],
        "train_dir": folder,
        "device": "cpu",
        "with_wandb": False,
        "seed": job["seed"],
        "train_for_env_steps": job["steps"] * job["batch_size"],
        "serial_mode": job["serial"],
        "async_rl": not job["serial"],
        "batched_sampling": job["batched"],
        "num_workers": job["workers"],
        "num_envs_per_worker": job["envs"] // job["workers"],
        "worker_num_splits": job["splits"],
        "decorrelate_envs_on_one_worker": False,
        "decorrelate_experience_max_seconds": 0,
        "rollout": job["batch_size"] // job["envs"],
        "recurrence": 1,
        "use_rnn": False,
        "batch_size": job["minibatch_size"],
        "num_batches_per_epoch": job["batch_size"] // job["minibatch_size"],
        "num_epochs": job["epochs"],
        "learning_rate": job["lr"],
        "nonlinearity": "tanh",
        "actor_critic_share_weights": False,
        "adaptive_stddev": False,
        "normalize_input": False,
        "normalize_returns": False,
    }
    argv = [f"--{name}={value}" for name, value in settings.items()]
    argv += ["--encoder_mlp_layers", *map(str, job["hidden"])]
    _, runner = make_runner(parse_full_cfg(parse_sf_args(argv)[0], argv))
    runner.register_observer(Record())
    sys.exit(runner.init() or runner.run())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(json.loads(sys.argv[1]), temporary)
