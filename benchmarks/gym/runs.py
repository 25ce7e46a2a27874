"""Runs Headrace or a peer, and returns a curve of (seconds, steps, return) and the other time."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import headrace
from headrace.gym.envs.factory import env_factory

HERE = Path(__file__).parent
_QUIET = ["eval.every=0", "checkpoint.every=0"]


def timed(command, **options):
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return done.stdout, time.perf_counter() - began


def train(recipe, overrides):
    """Return the lines of `metrics.jsonl`, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as out:
        program = Path(sys.executable).with_name("headrace")
        _, total = timed([program, "train", recipe, *overrides, "--out", out])
        text = Path(out, "metrics.jsonl").read_text()
    return list(map(json.loads, text.splitlines())), total


def run_headrace(recipe, overrides):
    lines, total = train(recipe, [*_QUIET, *overrides])
    spent = (line["timing/step"] - line["timing/save_checkpoints"] for line in lines)
    clock = itertools.accumulate(spent)
    curve = [(t, m["env_steps"], m["reward/mean"]) for t, m in zip(clock, lines, strict=True)]
    return curve, total - curve[-1][0]


def run_peer(script, recipe, overrides, python=sys.executable, **extra):
    """With the settings that Headrace would use."""
    config = headrace.Config.load(recipe, overrides)
    job = config.gym.model_dump() | {
        "env": env_factory(config.gym).source.id,
        "envs": config.gym.envs_per_worker * max(config.rollout.workers, 1),
        "lr": config.learner.lr,
        "linear": config.learner.lr_schedule == "linear",
        "steps": config.steps,
        "seed": config.seed,
        "target": None,
        "threads": 1,
        **extra,
    }
    printed, total = timed([python, HERE / script, json.dumps(job)])
    curve = [json.loads(line) for line in printed.splitlines() if line.startswith("[")]
    return curve, total - curve[-1][0]
