"""Choosing the best of a run's evaluations."""

import math
from typing import Any

from headrace.config.metric_names import is_held_out_loss
from headrace.config.run import CheckpointConfig
from headrace.core.types import Metrics
from headrace.telemetry.jsonl import finite


class BestEvaluation:
    """The evaluation with the best `checkpoint.best_metric`. The earliest wins a tie."""

    def __init__(self, settings: CheckpointConfig, stored: dict[str, Any] | None) -> None:
        """`stored` is what `record` gave for the checkpoint that the run resumes."""
        self._settings = settings
        self._best: dict[str, Any] = {}
        if stored:  # earlier releases stored only the step and the reward
            self._best = {"eval/version": stored["step"], "eval/reward_mean": stored["reward"]}
            self._best |= stored.get("metrics", {})

    @property
    def step(self) -> int | None:
        return int(self._best["eval/version"]) if self._best else None

    def consider(self, evaluation: Metrics) -> None:
        """Take an evaluation into account. Step 0 does not count, as it is not saved."""
        if not (self._settings.keeps_best and evaluation["eval/version"]):
            return
        new = {name: value for name, value in finite(evaluation).items() if "eval/" in name}
        # A reward can be hacked, so accuracy decides where the rewards say what is correct.
        is_judged = "eval/judged" in new or "eval/judged" in self._best
        name = self._settings.best_metric or ("eval/accuracy" if is_judged else "eval/reward_mean")
        if not self._settings.best_metric and "eval/reward_mean" not in new:
            name = "eval/loss"
        if _value(new, name) > _value(self._best, name):
            self._best = new

    def record(self) -> dict[str, Any] | None:
        """Return the `best` entry of a checkpoint's manifest."""
        if not self._best:
            return None
        return {
            "step": self.step,
            "reward": self._best.get("eval/reward_mean"),
            "metrics": self._best,
        }


def _value(evaluation: dict[str, Any], name: str) -> float:
    value = evaluation.get(name)
    return -math.inf if value is None else float(-value if is_held_out_loss(name) else value)
