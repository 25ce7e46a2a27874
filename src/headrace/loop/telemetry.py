"""Reporting on a live run: events, Prometheus, trackers, the status line and the verdicts."""

import functools
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from headrace.analysis.bottleneck import find_bottleneck
from headrace.analysis.learning.live import LearningMonitor
from headrace.analysis.profile import Profile, RunLayout
from headrace.analysis.verdict import speed_verdict
from headrace.config import Config
from headrace.config.root import redaction
from headrace.core.protocols import Workload
from headrace.core.types import Group, Metrics
from headrace.diagnose.failure import Cause, Failure
from headrace.diagnose.redact import hide_remembered
from headrace.formats import stamp
from headrace.log import ignoring, logger
from headrace.telemetry import prometheus
from headrace.telemetry.events import Events, Phase, Record
from headrace.telemetry.progress import Progress
from headrace.telemetry.timers import READ_EVERY_S, StateTimer
from headrace.telemetry.trackers import TRACKERS, BackgroundTracker, Example

_FIRST_VERDICT_S = 60
_FEWEST_STEPS = 8  # before that, the first evaluation outweighs everything else
_VERDICT_EVERY_S = 600
_EXAMPLES_EVERY = 10  # steps
_EXAMPLES = 8
_USES = ("memory", "gpu_percent", "gpu_memory")


class _SystemMetrics:
    """Turns the workers' usage records into the trackers' `system/` metrics."""

    def __init__(self) -> None:
        self.latest: Metrics = {}
        self._previous: dict[str, Record] = {}

    def add(self, record: Record) -> None:
        if not (record["type"] == "account" and "cpu" in record):
            return
        role = record["role"]
        used: Record = {key: record[key] for key in _USES if key in record}
        previous, self._previous[role] = self._previous.get(role), record
        if previous and (seconds := record["time"] - previous["time"]) > 0:
            used["cpu_cores"] = max(record["cpu"] - previous["cpu"], 0) / seconds
        self.latest |= {f"system/{role}/{name}": value for name, value in used.items()}


class Telemetry:
    """The loop's one way to report what it is doing."""

    def __init__(self, config: Config, workload: Workload, out: Path, progress: Progress) -> None:
        self._config, self._workload, self._out, self._progress = config, workload, out, progress
        self._profile, self._system = Profile(), _SystemMetrics()
        self._learning = LearningMonitor(out)
        self.events = Events(out / "events.jsonl", progress, [self._system, self._profile])
        self._series: prometheus.RunSeries | None = None
        self._examples: dict[float, list[Example]] = {}
        self._said: set[str] = set()
        self._bottleneck: str | None = None
        self._buffered = self._capacity = 0
        self._next_usage = self._next_interim = self._next_verdict = float("inf")
        # A Tune trial's folder is always named "run".
        self._name = out.parent.name if out.name == "run" else out.name
        names = dict.fromkeys(config.metrics.trackers)
        settings = redaction(config, "json").settings if names else {}
        self._trackers = [
            BackgroundTracker(
                name,
                functools.partial(TRACKERS[name], out, self._name, settings),
                functools.partial(self.events.incident, f"tracker_{name}"),
            )
            for name in names
        ]

    def start(self, layout: RunLayout) -> None:
        """Record the run's start. Ray must be connected by now, if the run uses it."""
        config, prefix = self._config, self._config.metrics.prefix
        about = {"pid": os.getpid(), "node": socket.gethostname(), "shape": asdict(layout)}
        self.events.note("start", "driver", "start", **about, **stamp())
        prometheus.write_files(self._out, prefix, on_ray=config.has_actors)
        groups = layout.groups_per_step
        self._capacity = groups * (layout.max_staleness + 1)
        self._series = prometheus.RunSeries(prefix, self._name, self._capacity, groups)

    @contextmanager
    def phase(self, phase: Phase, step: int) -> Iterator[Record]:
        outer = self.events.phase
        self._show_phase(phase)
        try:
            with self.events.timed(phase, step) as about:
                yield about
        finally:
            self._show_phase(outer)

    def restart_usage(self, used: Record) -> None:
        """Start the learner's totals from zero, so that they leave out the start-up."""
        self.events.timer = StateTimer(self.events.timer.state)
        self._next_verdict = time.monotonic() + _FIRST_VERDICT_S
        self.record_usage(used)

    @property
    def usage_is_due(self) -> bool:
        return time.monotonic() >= self._next_usage

    def record_usage(self, used: Record) -> None:
        """Record the learner's time in each phase, with the CPU and memory that it uses."""
        self._next_usage = self._next_interim = time.monotonic() + READ_EVERY_S
        self.events.note("account", "learner", "account", states=self.events.timer.totals(), **used)

    def tick(self) -> None:
        """Refresh from the monitor's thread, so that a stall shows while it lasts."""
        if not (phase := self.events.phase):
            return
        limit = f"  limit: {self._bottleneck}" if self._bottleneck else ""
        buffer = f"buffer {self._buffered}/{self._capacity}"
        self._progress.status = f"{phase.replace('_', ' ')}  {buffer}{limit}"
        if time.monotonic() >= self._next_interim:
            self._next_interim = time.monotonic() + READ_EVERY_S
            self.events.note("account", "learner", "account", states=self.events.timer.totals())

    def buffer(self, groups: int) -> None:
        """Report how many finished groups wait for the learner."""
        self._buffered = groups
        if series := self._series:
            series.buffer(groups)

    def step(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        if self._series:
            self._series.step(metrics)
        if self._trackers and metrics["step"] % _EXAMPLES_EVERY == 1:
            self._examples[metrics["step"]] = [
                Example(hide_remembered(prompt), hide_remembered(completion), reward)
                for prompt, completion, reward in self._workload.examples(groups)[:_EXAMPLES]
            ]

    def review(self) -> None:
        """Show the speed verdict, if it is new and due."""
        with self._never_fatal():
            self._review()

    def rewind(self) -> None:
        """Follow the logs back to the checkpoint that the loop starts from."""
        with self._never_fatal():
            self._learning.rewind()

    def track(self, line: Metrics) -> None:
        """Send a line of `metrics.jsonl` to the trackers, and warn if learning is going wrong."""
        with self._never_fatal():
            for finding in self._learning.add(line):
                self.events.incident(f"learning_{finding.kind}", str(finding), repeat=True)
        system, self._system.latest = self._system.latest, {}
        examples = self._examples.pop(line["step"], [])
        for tracker in self._trackers:
            tracker.log(int(line["step"]), line | system, examples)

    def close(
        self,
        failure: Failure | None,
        version: int,
        saved: int | None,
        by: str | None,
        *,
        at_threshold: bool,
    ) -> None:
        """Record the run's end: its last step, its last checkpoint, and any signal's name."""
        outcome = "finished" if at_threshold or version >= self._config.steps else "stopped"
        self._series = None  # dropping the gauges ends their series
        for tracker in self._trackers:
            tracker.finish(failure)
        with ignoring(OSError, because="a full disk may be why the run is closing"):
            about = {"step": version, "saved": saved} | ({"by": by} if by else {})
            self.events.note("end", "driver", "failed" if failure else outcome, **about)

    def _show_phase(self, phase: Phase | None) -> None:
        if self._series:
            self._series.phases.set(phase)

    @contextmanager
    def _never_fatal(self) -> Iterator[None]:
        """An error in judging a run must not end it."""
        try:
            yield
        except Exception as error:
            logger.debug("a verdict failed", exc_info=True)
            if self._is_first("no_verdict"):
                self.events.incident("no_verdict", f"there is no verdict: {Cause.of(error)}")

    def _review(self) -> None:
        bottleneck = find_bottleneck(self._profile)
        self._bottleneck = bottleneck.name if bottleneck else None
        is_due = time.monotonic() >= self._next_verdict and self._profile.trained >= _FEWEST_STEPS
        if bottleneck and is_due and self._is_first(bottleneck.name):
            self._next_verdict = time.monotonic() + _VERDICT_EVERY_S
            self._progress.say(str(speed_verdict(self._profile)))

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._said
        self._said.add(topic)
        return is_first
