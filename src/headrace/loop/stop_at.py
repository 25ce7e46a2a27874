"""Deciding whether a run has reached `stop_at`, and noticing metrics that it never logs."""

from collections.abc import Mapping

from headrace.config import Config
from headrace.config.metric_names import closest, is_held_out_loss, named_metrics
from headrace.core.types import Metrics
from headrace.telemetry.events import Events


def reached(config: Config, metrics: Mapping[str, float | None]) -> str | None:
    """Say which threshold of `stop_at` a step's metrics reach, if any."""
    for name, threshold in config.stop_at.items():
        sign = -1 if is_held_out_loss(name) else 1
        if (value := metrics.get(name)) is not None and sign * value >= sign * threshold:
            return f"{name} is {value:g}, which reaches stop_at ({threshold:g})"
    return None


class MissingMetrics:
    """Warns once of each metric that a setting names, if it is absent when it is first due.

    That is no error, since a reward may give some of its numbers only for some completions.
    """

    def __init__(self, config: Config, events: Events) -> None:
        self._unchecked, self._events = list(named_metrics(config)), events

    def check(self, metrics: Metrics) -> None:
        """Check a training step's metrics, or an evaluation's."""
        is_evaluation = "eval/version" in metrics
        for setting, name in list(self._unchecked):
            needs_two = "accuracy_change" in name or "paired_rows" in name
            is_too_early = needs_two and metrics.get("eval/version") == 0
            if name.startswith("eval/") != is_evaluation or is_too_early:
                continue
            self._unchecked.remove((setting, name))
            if name not in metrics:
                message = f"{setting} names {name}, which this run has not logged"
                message += f", and has no effect until it does; {closest(name, metrics)}"
                self._events.incident("no_such_metric", message, repeat=True)
