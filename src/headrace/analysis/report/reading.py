"""Reads a live, finished or crashed run, in memory that does not grow with the run's length."""

import socket
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

from headrace.analysis.learning.finding import LearningVerdict
from headrace.analysis.learning.history import History
from headrace.analysis.learning.verdict import learning_verdict
from headrace.analysis.profile import Profile
from headrace.analysis.report.curves import Curves
from headrace.analysis.report.sampling import EvenSample
from headrace.analysis.verdict import Verdict, speed_verdict
from headrace.diagnose.failure import Failure
from headrace.errors import InputError
from headrace.formats import require_known
from headrace.log import ignoring, logger
from headrace.telemetry.events import Record
from headrace.telemetry.jsonl import is_number, read_jsonl


@dataclass(frozen=True)
class Run:
    """A run's state, verdicts and curves."""

    folder: Path
    status: str
    steps: int
    planned_steps: int | None
    workload: Literal["llm", "gym"] | None
    """None for a run with no metrics."""
    failure: Failure | None
    learning: LearningVerdict
    verdict: Verdict
    curves: Curves
    usage: dict[str, list[Record]]
    """For each role, its running total of seconds in each state, at a sample of times."""
    incidents: list[Record]
    """A sample of each kind of incident, so that a common kind does not hide a rare one."""
    incident_count: int

    @property
    def progress(self) -> str:
        planned = f" of {self.planned_steps:,}" if self.planned_steps else ""
        return f"{self.status}, step {self.steps:,}{planned}"

    def to_json(self) -> dict[str, Any]:
        """Return what `headrace report --json` prints."""
        warnings = [f"{found.summary}; {found.fix}" for found in self.learning.findings]
        return asdict(self.verdict) | {"warnings": warnings} | self.learning.to_json()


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
    curves, steps, last = Curves(), 0, Record()
    for metrics in read_jsonl(folder / "metrics.jsonl"):
        if is_number(step := metrics.get("step")):
            history.add(metrics)
            curves.add(metrics)
            steps, last = int(step), metrics
    failure = _failure(folder / "failure.json")
    notes = [note for sample in incidents.values() for note in sample.items]
    return Run(
        folder=folder,
        status="failed" if failure else _status(latest),
        steps=steps,
        planned_steps=latest.get("start", {}).get("shape", {}).get("steps"),
        workload=_workload(last),
        failure=failure,
        learning=learning_verdict(history, folder),
        verdict=speed_verdict(profile),
        curves=curves,
        usage={role: sample.items for role, sample in usage.items()},
        incidents=sorted(notes, key=lambda note: note["time"]),
        incident_count=sum(sample.seen for sample in incidents.values()),
    )


def _workload(metrics: Record) -> Literal["llm", "gym"] | None:
    if not metrics:
        return None
    return "gym" if "env_steps" in metrics or "eval/episodes" in metrics else "llm"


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
