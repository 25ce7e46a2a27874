"""Measures what telemetry costs on CartPole."""

import functools
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from tables import heading, show

import headrace
from headrace.gym.rollout.worker import GymRollout
from headrace.loop.hosts import TimedLearner, TimedRollout
from headrace.loop.telemetry import Telemetry
from headrace.telemetry.events import Events
from headrace.telemetry.jsonl import read_jsonl

spent, inside = Counter(), threading.local()


def timed(owner, name, category):
    """Add a method's CPU time to `spent`. Comparing two runs could not tell 2% from noise."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapper(*arguments, **named):
        if getattr(inside, category, False):
            return function(*arguments, **named)
        setattr(inside, category, True)
        began = time.thread_time()
        try:
            return function(*arguments, **named)
        finally:
            spent[category] += time.thread_time() - began
            setattr(inside, category, False)

    setattr(owner, name, wrapper)


def cost(out, workers):
    changes = ["steps=300", f"rollout.workers={workers}", f"rollout.max_staleness={workers}"]
    with headrace.Trainer(headrace.Config.load("cartpole", changes), out) as trainer:
        spent.clear()
        began = time.perf_counter()
        trainer.fit()
        wall = time.perf_counter() - began
        share = (spent["observing"] + spent["accounted"] - spent["playing"]) / wall
    usage = {e["role"]: e for e in read_jsonl(out / "events.jsonl") if e["type"] == "account"}
    off = (sum(usage[role]["states"].values()) / wall - 1 for role in ("learner", "rollout-0"))
    show(workers, f"{share:.2%}", *(f"{error:+.2%}" for error in off))


def main():
    for name in ("buffer", "tick", "step", "review", "record_usage", "track", "_show_phase"):
        timed(Telemetry, name, "observing")
    for owner, name in [(Events, "_enter"), (Events, "write"), (TimedLearner, "usage")]:
        timed(owner, name, "observing")
    for helper in (headrace.PhaseGauge, headrace.ScalarGauges):
        timed(helper, "_repeat", "observing")
    timed(TimedRollout, "advance", "accounted")
    timed(GymRollout, "advance", "playing")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        heading("Observing", "Workers", "Cost", "Learner's total / wall", "Worker's")
        for workers in (0, 1):
            cost(folder / str(workers), workers)


if __name__ == "__main__":
    main()
