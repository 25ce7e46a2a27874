"""The record of a failed run, and the exception that carries it."""

import json
import re
import textwrap
import traceback
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self

from headrace.diagnose.redact import printable, redact

FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+),? in (?P<function>\S+)')
Outcome = Literal["failed", "stuck", "stopped", "none"]
_OUTCOME_OF_KIND: dict[str, Outcome] = {"hang": "stuck", "none": "none"}
_LIBRARY = re.compile(r"(?:site|dist)-packages|[/\\](?:python3\.\d+t?|Lib)[/\\]|^<")
_NOT_CERTAIN = "this is what the evidence points to, but it may not be the root cause"
_LONGEST_TEXT = 20_000
_LONGEST_SHOWN = 2_500
_LONGEST_BRIEF = 240


@dataclass(frozen=True)
class Cause:
    """The exception or the signal behind a failure."""

    type: str
    """The name of the exception's class, or of the signal."""
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        try:
            message = str(error)
        except Exception:
            message = "(its __str__ failed)"
        return cls(type(error).__name__, message, "".join(traceback.format_exception(error)))

    def redacted(self) -> "Cause":
        return Cause(
            printable(self.type), _safe(self.message), self.traceback and _safe(self.traceback)
        )

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @property
    def brief(self) -> str:
        """The first line, shortened."""
        return shorten(str(self).partition("\n")[0], _LONGEST_BRIEF)

    @property
    def place(self) -> str | None:
        """The innermost frame, as `file:line function`."""
        return next((short_frame(*frame) for frame in self._innermost_first()), None)

    @property
    def place_and_caller(self) -> str | None:
        """`place`, and if that is in a library, the frame of the user's code that called it."""
        theirs = (frame for frame in self._innermost_first() if not _LIBRARY.search(frame[0]))
        caller = next((short_frame(*frame) for frame in theirs), self.place)
        return self.place if caller == self.place else f"{self.place}, called from {caller}"

    def _innermost_first(self) -> list[tuple[str, str, str]]:
        frames = FRAME.findall(self.traceback or "")
        # The fault handler lists frames in the opposite order to a traceback.
        return frames if "recent call first" in (self.traceback or "") else frames[::-1]


@dataclass(frozen=True)
class Failure:
    """What failed, where, why, and what to change. It is stored as `failure.json`.

    Its texts are redacted on construction, so it never holds a secret.
    """

    kind: str
    """The category, such as `hang` or `gpu_memory`. docs/failures.md lists them."""
    summary: str
    role: str | None = None
    node: str | None = None
    phase: str | None = None
    cause: Cause | None = None
    evidence: str | None = None
    fix: str | None = None
    log: str | None = None
    process: str | None = None
    """The process in which the cause arose, as the log names it."""
    outcome: Outcome = "failed"
    """Whether the job failed, is stuck, was stopped on request, or shows none of these."""
    certain: bool = True
    """False if the cause is only the likeliest one, or if the evidence does not hold it."""

    def __post_init__(self) -> None:
        # Some kinds settle these two, also in a record that was stored before they existed.
        if self.outcome == "failed":
            object.__setattr__(self, "outcome", _OUTCOME_OF_KIND.get(self.kind, "failed"))
        if self.kind == "unknown" and self.outcome in ("failed", "stuck"):
            object.__setattr__(self, "certain", False)
        for name in ("summary", "evidence", "fix", "process"):
            if text := getattr(self, name):
                object.__setattr__(self, name, _safe(text))
        for name in ("kind", "role", "node", "phase", "log"):
            if text := getattr(self, name):
                object.__setattr__(self, name, printable(text))
        object.__setattr__(self, "cause", self.cause and self.cause.redacted())

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        record: dict[str, Any] = json.loads(text)
        known = {field.name: record[field.name] for field in fields(cls) if field.name in record}
        if cause := known.get("cause"):
            known["cause"] = Cause(cause["type"], cause["message"], cause["traceback"])
        return cls(**known)

    def __str__(self) -> str:
        place = None
        if self.cause:
            place = self.cause.place_and_caller if self.kind == "reward" else self.cause.place
        rows = {
            "cause": self.cause
            or (self.kind == "unknown" and self.outcome != "none" and "unknown"),
            "in": ", ".join(filter(None, [self.process, place])),
            "seen": self.evidence,
            "fix": self.fix,
            "note": self.cause and self.kind != "unknown" and not self.certain and _NOT_CERTAIN,
            "log": self.log,
        }
        shown = [(key, shorten(str(text), _LONGEST_SHOWN)) for key, text in rows.items() if text]
        return labelled(self.summary, shown)


class RunError(RuntimeError):
    """A run that had started could not continue. `failure` says why."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


def join(*lines: str | None) -> str | None:
    """Join the lines that are not empty. Returns None if there are none."""
    return "\n".join(filter(None, lines)) or None


def labelled(title: str, rows: list[tuple[str, str]]) -> str:
    """Lay out a title, and below it each text beside its label."""
    lines = [f"  {label:<6} {textwrap.indent(text, ' ' * 9).strip()}" for label, text in rows]
    return "\n".join([title, *lines])


def short_frame(file: str, line: str, function: str) -> str:
    return f"{re.split(r'(?:site|dist)-packages.', file)[-1]}:{line} {function}"


def shorten(text: str, limit: int) -> str:
    """Cut out the middle of a long text, since both ends of an error matter."""
    return text if len(text) <= limit else f"{text[: limit // 2 - 3]} ... {text[3 - limit // 2 :]}"


def _safe(text: str) -> str:
    return shorten(redact(shorten(text, 5 * _LONGEST_TEXT)), _LONGEST_TEXT)
