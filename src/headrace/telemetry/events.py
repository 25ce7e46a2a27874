"""Writing `events.jsonl`: timed spans, usage records and incidents, from every worker."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, Protocol

from headrace.diagnose.redact import redact
from headrace.telemetry.jsonl import JsonlWriter
from headrace.telemetry.progress import Progress
from headrace.telemetry.timers import StateTimer

Record = dict[str, Any]


class Phase(StrEnum):
    """What the loop is doing. Each is timed as `timing/<phase>`."""

    WAIT_FOR_GENERATION_BUFFER = auto()
    WAIT_FOR_TEACHER = auto()
    CONVERT_TO_TRAINING_INPUT = auto()
    RUN_TRAINING = auto()
    SYNC_WEIGHTS = auto()
    EVAL = auto()
    SAVE_CHECKPOINTS = auto()
    SAVE_HF_MODEL = auto()


BOOKKEEPING, CALLER = "bookkeeping", "caller"
"""The states for time between two phases, and for time outside the Trainer's methods."""


@dataclass(frozen=True)
class Span:
    """A named stretch of time."""

    name: str
    start: float
    """Seconds since the epoch."""
    seconds: float


class Sink(Protocol):
    """Something that reads every event as it is written."""

    def add(self, record: Record) -> None: ...


class Events:
    """The run's event log, which also times the loop's phases. Any thread may write to it."""

    def __init__(self, path: Path, progress: Progress, sinks: Sequence[Sink] = ()) -> None:
        self.phase: Phase | None = None
        """The phase under way, or the one that an exception cut short."""
        self.timer = StateTimer(CALLER)
        self._writer = JsonlWriter(path)
        self._progress, self._sinks = progress, sinks
        self._announced: set[str] = set()
        self.reset_timings()

    @contextmanager
    def timed(self, phase: Phase, step: int) -> Iterator[Record]:
        """Time a phase, and yield more fields for its span. An inner phase pauses the outer one."""
        outer, about = self.timer.state, {"step": step}
        self._enter(phase, {"step": step})
        self.phase = phase
        try:
            yield about
        finally:
            self._enter(outer, about)
        self.phase = outer if isinstance(outer, Phase) else None

    @contextmanager
    def working(self) -> Iterator[None]:
        """Count the block as the loop's time, and not the caller's."""
        self.timer.switch(BOOKKEEPING)
        try:
            yield
        finally:
            self.timer.switch(CALLER)

    def timings(self) -> dict[str, float]:
        """Return the seconds spent in each phase since the last reset."""
        return {f"timing/{phase}": value for phase, value in self._seconds.items()}

    def reset_timings(self) -> None:
        usual: list[Phase] = [phase for phase in Phase if phase is not Phase.WAIT_FOR_TEACHER]
        self._seconds = defaultdict(float, dict.fromkeys(usual, 0.0))

    def span(self, role: str, span: Span, **about: Any) -> None:
        self.write({"type": "span", "role": role, **vars(span), **about})

    def incident(self, name: str, message: str, role: str = "driver", repeat: bool = False) -> None:
        """Record every incident, but tell the user of each kind once unless `repeat` is set."""
        message = redact(message)
        self.note("incident", role, name, message=message)
        if repeat or name not in self._announced:
            self._announced.add(name)
            self._progress.warn(message)

    def note(self, type_: str, role: str, name: str, **fields: Any) -> None:
        self.write({"type": type_, "role": role, "name": name, "time": time.time(), **fields})

    def write(self, record: Record) -> None:
        self._writer.write(record)
        for sink in self._sinks:
            sink.add(record)

    def close(self) -> None:
        self._writer.close()

    def _enter(self, state: str, about: Record) -> None:
        """Switch state. `about` holds the fields of the span that this ends."""
        left = self.timer.state
        seconds = self.timer.switch(state)
        if isinstance(left, Phase):
            self._seconds[left] += seconds
            self.span("learner", Span(left, time.time() - seconds, seconds), **about)
