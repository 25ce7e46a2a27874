"""Timed spans and incidents, from every role, in one file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path

from headrace.diagnose.redact import redact
from headrace.observe.jsonl import JsonlWriter


class Phase(StrEnum):
    """What the loop is doing. Each is timed as `timing/<phase>`."""

    WAIT_FOR_GENERATION_BUFFER = auto()
    CONVERT_TO_TRAINING_INPUT = auto()
    RUN_TRAINING = auto()
    SYNC_WEIGHTS = auto()
    EVAL = auto()
    SAVE_CHECKPOINTS = auto()


@dataclass(frozen=True)
class Span:
    name: str
    start: float
    """Seconds since the epoch."""
    seconds: float


class Events:
    def __init__(self, path: Path, announce: Callable[[str], None]) -> None:
        self.phase: Phase | None = None
        """The phase under way, or the one that an exception cut short."""
        self._writer = JsonlWriter(path)
        self._announce = announce
        self._announced: set[str] = set()
        self._seconds = dict.fromkeys(Phase, 0.0)

    @contextmanager
    def timed(self, phase: Phase, step: int) -> Iterator[None]:
        self.phase = phase
        start, began = time.time(), time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - began
            self._seconds[phase] += seconds
            self.span("learner", Span(phase, start, seconds), step=step)
        self.phase = None

    def take_timings(self) -> dict[str, float]:
        """Seconds in each phase since the last call."""
        seconds, self._seconds = self._seconds, dict.fromkeys(Phase, 0.0)
        return {f"timing/{phase}": value for phase, value in seconds.items()}

    def span(self, role: str, span: Span, **about: int) -> None:
        self._writer.write({"type": "span", "role": role, **vars(span), **about})

    def incident(self, name: str, message: str, role: str = "driver", repeat: bool = False) -> None:
        """Record every incident, but tell the user of each kind once unless `repeat` is set."""
        message = redact(message)
        self._writer.write(
            {
                "type": "incident",
                "role": role,
                "name": name,
                "time": time.time(),
                "message": message,
            }
        )
        if repeat or name not in self._announced:
            self._announced.add(name)
            self._announce(message)

    def close(self) -> None:
        self._writer.close()
