"""The one record of a failed run, and the exception that carries it."""

import textwrap
import traceback
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Cause:
    type: str
    """An exception's name, or a signal's."""
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(type(error).__name__, str(error), "".join(traceback.format_exception(error)))

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @property
    def place(self) -> str | None:
        """The innermost frame."""
        lines = [line.strip() for line in (self.traceback or "").splitlines()]
        frames = [line for line in lines if line.startswith('File "')]
        # The fault handler lists frames in the opposite order to a traceback.
        first = "most recent call first" in (self.traceback or "")
        return frames[0 if first else -1] if frames else None


@dataclass(frozen=True)
class Failure:
    kind: str
    summary: str
    role: str | None = None
    node: str | None = None
    phase: str | None = None
    cause: Cause | None = None
    evidence: str | None = None
    fix: str | None = None
    log: str | None = None

    def __str__(self) -> str:
        rows = {
            "cause": self.cause,
            "in": self.cause and self.cause.place,
            "seen": self.evidence,
            "fix": self.fix,
            "log": self.log,
        }
        lines = [
            f"  {label:<6} {textwrap.indent(str(text), ' ' * 9).strip()}"
            for label, text in rows.items()
            if text
        ]
        return "\n".join([self.summary, *lines])


class RunError(RuntimeError):
    """A run that had started could not go on. `failure` says why."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure
