"""Running either trainer as a user would, and measuring its whole process tree."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil
from tables import heading, show

from headrace.log import ignoring

HERE = Path(__file__).parent
SAMPLE_EVERY_S = 1
NOISE = f"llm.reward={HERE}/rewards.py:noise"
COSTS = "steps, s", "command, s", "peak GB", "mean length"


@dataclass
class Run:
    """The costs and results of one training command."""

    step_seconds: float
    total_seconds: float
    peak_gb: float
    rewards: list[float]
    lengths: list[float]
    model: Path
    turns: float = 1
    computed_tokens: float = 0
    """Headrace's `policy/computed_tokens`, over all steps."""
    completions: int = 32
    """In a step."""
    dtype: str = "float32"
    """What it computed in. The weights are float32 either way."""

    @property
    def costs(self):
        seconds = round(self.step_seconds), round(self.total_seconds)
        return *seconds, self.peak_gb, fmean(self.lengths)


def matrix_seconds(run, call, model):
    """The time of the run's matrix products alone, with every core busy."""
    sampled = run.completions * sum(run.lengths)
    return call("matrix_seconds", model, run.dtype, run.computed_tokens, sampled, run.completions)


def show_pair(title, ours, theirs, call, model):
    heading(f"{title}, in {ours.dtype}", "trainer", *COSTS, "mean turns")
    show("Headrace", *ours.costs, ours.turns)
    show("TRL", *theirs.costs, theirs.turns)
    steps, total = (
        theirs.step_seconds / ours.step_seconds,
        theirs.total_seconds / ours.total_seconds,
    )
    limit = matrix_seconds(ours, call, model)
    print(f"\nHeadrace takes the steps {steps:.1f}x as fast, and the whole command {total:.1f}x.")
    print(f"Its matrix products alone take {limit:.0f} s, or {theirs.step_seconds / limit:.1f}x.")


def measure(command, log):
    """Run a command, and return its wall-clock seconds and its processes' peak total PSS in GB."""
    began, peak = time.perf_counter(), 0
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        root = psutil.Process(process.pid)
        while process.returncode is None:
            with ignoring(psutil.Error, because="a process may exit while it is measured"):
                processes = [root, *root.children(recursive=True)]
                peak = max(peak, sum(p.memory_full_info().pss for p in processes))
            with ignoring(subprocess.TimeoutExpired, because="it is time for the next sample"):
                process.wait(SAMPLE_EVERY_S)
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{log.read_text()[-3000:]}")
    return time.perf_counter() - began, peak / 1e9


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_headrace(out, *overrides, dtype="float32", python=sys.executable):
    overrides = f"llm.dtype={dtype}", *overrides
    program = Path(python).with_name("headrace")
    command = [program, "train", "arithmetic", "eval.every=0", "checkpoint.every=0", *overrides]
    total, peak = measure([*command, "--out", out], out.with_suffix(".log"))
    metrics = read_jsonl(out / "metrics.jsonl")
    return Run(
        step_seconds=sum(line["timing/step"] - line["timing/save_checkpoints"] for line in metrics),
        total_seconds=total,
        peak_gb=peak,
        rewards=[line["reward/mean"] for line in metrics],
        lengths=[line["completion/length_mean"] for line in metrics],
        model=out / f"checkpoints/step-{len(metrics)}/model",
        turns=fmean(line.get("completion/turns_mean", 1) for line in metrics),
        computed_tokens=sum(line["policy/computed_tokens"] for line in metrics),
        completions=8 * len(read_jsonl(out / "groups.jsonl")) // len(metrics),
        dtype=dtype,
    )


def first_token_seconds(out, source):
    """Completions of one token end as soon as there is one. `source` replaces the package."""
    settings = "eval.every=0", "steps=1", "llm.max_new_tokens=1", "llm.no_gradient_steps=0"
    command = [Path(sys.executable).with_name("headrace"), "train", "arithmetic", *settings]
    environment, began = os.environ | ({"PYTHONPATH": str(source)} if source else {}), time.time()
    subprocess.run([*command, "--out", out], env=environment, capture_output=True, check=True)
    events = read_jsonl(out / "events.jsonl")
    shutil.rmtree(out)
    return min(e["start"] + e["seconds"] for e in events if e["name"] == "generate") - began


def run_trl(out, python, model, rows, reward, groups=4, **settings):
    """`settings` are further arguments of `trl_peer.main`."""
    data, steps = out.with_suffix(".jsonl"), len(rows) // groups
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = json.dumps(settings | {"steps": steps, "groups": groups})
    command = [python, HERE / "trl_peer.py", model, data, reward, out, settings]
    total, peak = measure(command, out.with_suffix(".log"))
    result = json.loads((out / "result.json").read_text())
    return Run(**result, total_seconds=total, peak_gb=peak, model=out / f"checkpoint-{steps}")
