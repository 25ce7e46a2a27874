"""Reads a live, finished or crashed run, in memory that does not grow with the run's length."""

import socket
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil

from headrace.analysis.learning.finding import LearningVerdict
from headrace.analysis.learning.history import History
from headrace.analysis.learning.verdict import learning_verdict
from headrace.analysis.profile import Profile
from headrace.analysis.verdict import Verdict, speed_verdict
from headrace.diagnose.failure import Failure
from headrace.errors import InputError
from headrace.formats import require_known
from headrace.log import ignoring, logger
from headrace.telemetry.events import Record
from headrace.telemetry.jsonl import read_jsonl

CURVES = (
    "reward/mean", "eval/reward_mean", "async/gen_buffer_qsize_at_wait_start",
    "async/gen_buffer_maxsize", "async/staleness_max", "async/staleness_mean", "async/keep_rate",
    "policy/entropy", "policy/logprob_gap", "timing/step",
)  # fmt: skip


class EvenSample:
    """An evenly spaced sample of up to `limit` items of a stream, plus the stream's last item."""

    def __init__(self, limit: int) -> None:
        self._limit, self._stride, self.seen = limit, 1, 0
        self._kept: list[Record] = []
        self._last: list[Record] = []

    def add(self, item: Record) -> None:
        self._last = [item] if self.seen % self._stride else []
        if not self._last:
            self._kept.append(item)
        self.seen += 1
        if len(self._kept) > self._limit:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    @property
    def items(self) -> list[Record]:
        return self._kept + self._last


class Curve:
    """A metric's values in at most `limit` bins.

    Neighbouring bins merge as the curve grows. Each keeps its extremes, so that no spike is lost.
    """

    def __init__(self, limit: int = 1000) -> None:
        self._limit, self._width = limit, 1
        self._bins: list[list[float]] = []  # each is [count, last step, sum, minimum, maximum]

    def add(self, step: float, value: float) -> None:
        point = [1, step, value, value, value]
        if self._bins and self._bins[-1][0] < self._width:
            self._bins[-1] = _merged(self._bins[-1], point)
            return
        if len(self._bins) == self._limit:
            self._bins = list(map(_merged, self._bins[::2], self._bins[1::2]))
            self._width *= 2
        self._bins.append(point)

    def columns(self) -> dict[str, list[float]]:
        """Return each bin's step as `x` and mean as `y`, and once bins merge, `low` and `high`."""
        columns = {"x": [b[1] for b in self._bins], "y": [b[2] / b[0] for b in self._bins]}
        if self._width > 1:
            columns |= {"low": [b[3] for b in self._bins], "high": [b[4] for b in self._bins]}
        return columns


def _merged(a: list[float], b: list[float]) -> list[float]:
    return [a[0] + b[0], b[1], a[2] + b[2], min(a[3], b[3]), max(a[4], b[4])]


@dataclass(frozen=True)
class Run:
    """Everything that the report shows about a run."""

    folder: Path
    status: str
    steps: int
    planned_steps: int | None
    failure: Failure | None
    learning: LearningVerdict
    verdict: Verdict
    curves: dict[str, dict[str, list[float]]]
    usage: dict[str, list[Record]]
    """For each role, its running total of seconds in each state, at a sample of times."""
    incidents: list[Record]
    """A sample of each kind of incident, so that a common kind does not hide a rare one."""
    incident_count: int
    groups: list[Record]


def read_run(folder: Path) -> Run:
    """Read a run directory. Raises `InputError` if the folder is not one."""
    if not (folder / "events.jsonl").is_file():
        problem = "has no events.jsonl, so it is not a run" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}")
    profile, history, latest = Profile(), History(), dict[str, Record]()
    usage: defaultdict[str, EvenSample] = defaultdict(lambda: EvenSample(200))
    incidents: defaultdict[str, EvenSample] = defaultdict(lambda: EvenSample(10))
    for record in read_jsonl(folder / "events.jsonl"):
        try:
            if record["type"] == "start":
                require_known(record, folder)
                latest.clear()
            profile.add(record)
            latest[record["type"]] = record
            if record["type"] == "account":
                usage[record["role"]].add({key: record[key] for key in ("time", "states")})
            elif record["type"] == "incident":
                note = {key: record[key] for key in ("time", "role", "message")}
                incidents[record["name"]].add(note)
        except (KeyError, TypeError):  # `ignoring` would slow a loop over millions of records
            logger.debug("skipped an event with a missing or edited field", exc_info=True)
    curves, steps = {name: Curve() for name in CURVES}, 0
    for metrics in read_jsonl(folder / "metrics.jsonl"):
        history.add(metrics)
        steps = metrics.get("step", steps)
        for name, curve in curves.items():
            if isinstance(value := metrics.get(name), int | float):
                curve.add(steps, value)
    groups = EvenSample(300)
    for group in read_jsonl(folder / "groups.jsonl"):
        if group.get("completions"):
            groups.add(group)
    failure = _failure(folder / "failure.json")
    notes = [note for sample in incidents.values() for note in sample.items]
    return Run(
        folder=folder,
        status="failed" if failure else _status(latest),
        steps=steps,
        planned_steps=latest.get("start", {}).get("shape", {}).get("steps"),
        failure=failure,
        learning=learning_verdict(history, folder),
        verdict=speed_verdict(profile, history),
        curves={name: points for name, curve in curves.items() if (points := curve.columns())["x"]},
        usage={role: sample.items for role, sample in usage.items()},
        incidents=sorted(notes, key=lambda note: note["time"]),
        incident_count=sum(sample.seen for sample in incidents.values()),
        groups=groups.items,
    )


def _failure(path: Path) -> Failure | None:
    if not path.exists():
        return None
    try:
        return Failure.from_json(path.read_text("utf-8-sig"))
    except (OSError, ValueError, KeyError, TypeError):
        logger.debug("cannot read failure.json", exc_info=True)
        return Failure("unknown", "the run failed, and its failure.json cannot be read")


def _status(latest: dict[str, Record]) -> str:
    """Describe a run that has not failed, given its latest event of each type."""
    if "end" in latest:
        return str(latest["end"]["name"])
    start = latest.get("start", {})
    if start.get("node") != socket.gethostname():
        return "not finished"
    with ignoring(psutil.Error, because="the run's process has ended"):
        if psutil.Process(start["pid"]).create_time() <= start["time"]:
            return "running"
    return "ended without a record"
