"""Showing progress on stderr: a line for each step and, on a terminal, a live status line.

Rich redraws the status line from a thread of its own.
"""

import math
import os
import re
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from headrace.core.streams import lenient_stream
from headrace.core.types import Metrics
from headrace.diagnose.redact import hide_remembered

_PACE_WINDOW = 20  # steps
_EVERY_LINE_UP_TO = 50  # steps; a longer run of quick ones would flood the terminal
_LINE_EVERY_S = 1
_ACCURACY = re.compile(r"eval/(?!rewards/)([^/]+/)?accuracy")
_LOSS = re.compile(r"eval/(?!rewards/)([^/]+/)?loss")


class Progress:
    """The run's output on the terminal."""

    def __init__(self, steps: int) -> None:
        self.status = "starting"
        """The text of the live status line."""
        self._steps = steps
        self._done = 0
        self._recent: deque[float] = deque(maxlen=_PACE_WINDOW)
        self._last_step_at = time.monotonic()
        self._last_line_at = -math.inf
        # The run redirects descriptor 2 to its log, so the terminal needs a copy of it.
        self._file = None
        if sys.stderr is sys.__stderr__:
            self._file = lenient_stream(os.dup(2), closefd=True)
        self._console = Console(
            file=self._file, stderr=True, markup=False, highlight=False, emoji=False
        )
        self._spinner = Spinner("dots")
        self._live: Live | None = None
        if sys.stderr.isatty():
            self._live = Live(
                console=self._console,
                get_renderable=self._render,
                refresh_per_second=4,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()

    def say(self, message: str, style: str | None = None) -> None:
        self._console.print(hide_remembered(message), style=style, soft_wrap=True)

    def warn(self, message: str) -> None:
        self.say(f"note: {message}", "yellow")

    def step(self, metrics: Metrics, evaluations: Sequence[Metrics]) -> None:
        step = self._done = int(metrics["step"])
        now = self._last_step_at = time.monotonic()
        if step:
            self._recent.append(metrics["timing/step"])
        is_due = self._steps <= _EVERY_LINE_UP_TO or now - self._last_line_at >= _LINE_EVERY_S
        if step and (is_due or evaluations or step == self._steps):
            self._last_line_at = now
            self.say(self._line(metrics))
        for result in evaluations:
            label = self._label(int(result["eval/version"]))
            rows = [f"{name} {value}" for name, value in held_out_summary(result).items()]
            self.say(f"{label}  " + f"\n{'':{len(label)}}  ".join(rows), "bold")

    def close(self) -> None:
        if self._live:
            self._live.stop()
        if self._file:
            self._file.close()

    def _label(self, step: int) -> str:
        return f"step {step:>{len(str(self._steps))}}/{self._steps}"

    def _line(self, metrics: Metrics) -> str:
        seconds, depth = metrics["timing/step"], metrics["async/gen_buffer_qsize_at_wait_start"]
        has_no_episode = math.isnan(metrics.get("reward/mean", 0))
        results = [f"{label} {value}" for label, value in training_summary(metrics).items()]
        parts = [
            self._label(self._done),
            *(["no episode yet"] if has_no_episode else results),
            f"{seconds:5.{1 if seconds >= 1 else 2}f} s",
            *(f"{value:4.0f} {_unit(name)}" for name, value in metrics.items() if _is_speed(name)),
            f"buffer {depth:.0f}/{metrics['async/gen_buffer_maxsize']:.0f}",
            f"{_duration(self._seconds_left())} left",
        ]
        return "  ".join(parts)

    def _seconds_left(self) -> float:
        pace = statistics.fmean(list(self._recent))
        left = pace * (self._steps - self._done)
        return max(left - min(time.monotonic() - self._last_step_at, pace), 0)

    def _render(self) -> RenderableType:
        left = f"{_duration(self._seconds_left())} left" if self._recent else ""
        row = Table.grid(padding=(0, 1))
        row.add_row(
            self._spinner,
            ProgressBar(self._steps, self._done, width=16),
            Text(f"{self._done}/{self._steps}  {self.status}  {left}"),
        )
        return row


def training_summary(metrics: Metrics) -> dict[str, str]:
    """Word a step's main results, by their labels. SFT has only a loss."""
    names = {"reward": "reward/mean", "teacher KL": "policy/teacher_kl"}
    if metrics.keys().isdisjoint(names.values()):
        names = {"loss": "policy/loss"}
    return {label: f"{metrics[name]:.3f}" for label, name in names.items() if name in metrics}


def held_out_summary(metrics: Metrics) -> dict[str, str]:
    """Word an evaluation's main results, by their labels."""
    rows = {}
    if "eval/reward_mean" in metrics:
        rows["held-out reward"] = f"{metrics['eval/reward_mean']:.3f}"
    if "eval/win_rate" in metrics:
        rates = (metrics[f"eval/{outcome}_rate"] for outcome in ("win", "draw", "loss"))
        rows["games"] = "{:.1%} won, {:.1%} drawn, {:.1%} lost".format(*rates)
    for name in filter(_LOSS.fullmatch, metrics):
        label = name.removeprefix("eval/").replace("/", " ")
        rows[f"held-out {label}" if label == "loss" else label] = f"{metrics[name]:.3f}"
    for prefix in (name.removesuffix("accuracy") for name in metrics if _ACCURACY.fullmatch(name)):
        parts = [estimate(metrics, f"{prefix}accuracy")]
        if (change := f"{prefix}accuracy_change") in metrics:
            parts.append(f"{estimate(metrics, change)} since step 0")
        if unscored := metrics.get(f"{prefix}unscored"):
            parts.append(f"{unscored:.0f} unscored")
        rows[f"{prefix.removeprefix('eval/').replace('/', ' ')}accuracy"] = ", ".join(parts)
    return rows


def estimate(metrics: Metrics, name: str) -> str:
    """Word a metric, with its interval if it has one."""
    style = "+.3f" if name.endswith("_change") else ".3f"
    if f"{name}_low" not in metrics:
        return f"{metrics[name]:{style}}"
    value, low, high = (format(metrics[name + end], style) for end in ("", "_low", "_high"))
    return f"{value} (95%: {low} to {high})"


def _is_speed(metric: str) -> bool:
    return metric.startswith("speed/") and metric.endswith("_per_s")


def _unit(metric: str) -> str:
    return metric.removeprefix("speed/").replace("_per_", "/").replace("_", " ")


def _duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
