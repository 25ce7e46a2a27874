"""A failure that a log or an exception shows, and whether it explains anything."""

import re
import signal
from dataclasses import dataclass, field
from enum import IntEnum

from headrace.diagnose.crashes import SIGNALS
from headrace.diagnose.failure import Cause

# These report that something failed elsewhere, or only that something stopped.
_MESSENGER_TYPES = re.compile(
    r"EOFError|BrokenPipeError|Connection(?:Reset|Aborted|Refused)Error|CalledProcessError"
    r"|Broken\w*Pool|ChildFailedError|Process(?:Exited|Raised)Exception|_?RemoteTraceback"
    r"|\w*ExceptionGroup|\w*(?:Dead|Died|Crashed|Unavailable)Error|Ray(?:Task|Actor)Error.*"
    r"|EngineGenerateError|(?:Task)?CancelledError|Stop(?:Async)?Iteration|GeneratorExit|Empty"
    r"|SystemExit|KeyboardInterrupt|SignalException|DistNetworkError|DistStoreError"
)
_OTHER = r"(?:\b(?:sub)?process|worker|child|engine|\bactor|\brank|server|helper|\bcore\b|\bpeer)"
_ENDED = r"(?:died|dead|exit|failed|failure|terminated|killed|crash|closed|lost|gone|did not start)"
_MESSENGER_WORDS = re.compile(
    rf"{_OTHER}.{{0,60}}?\b{_ENDED}|root cause|(?:see|check) .{{0,30}}(?:above|logs?\b)"
    r"|(?:reset|closed) by (?:remote )?peer|collective operation timeout|remote process"
    r"|exit(?:ed)? (?:with )?code|^cancell?ed$",
    re.IGNORECASE,
)
_GENERAL_TYPES = {"RuntimeError", "Exception", "DistBackendError", "TimeoutError"}
_NAMED_SIGNAL = re.compile(r"(?:died with <Signals\.|[Ss]ignal:? (?:\d+ \()?)(SIG[A-Z]+)")
_SPELT_SIGNAL = re.compile(rf"signal: ({'|'.join(SIGNALS)})")
_NEGATIVE_STATUS = re.compile(
    r"(?:exit ?(?:code|status)|return ?code|proc\(s\): \{.*?')\W{1,4}?-(\d+)"
)


class Weight(IntEnum):
    """How sure it is that this failure ended its process."""

    HARMLESS = 0
    LOGGED = 1
    """Caught, and written down."""
    LIKELY = 2
    """It reached the top of a script or a thread, where it may yet have been caught."""
    FATAL = 3


@dataclass
class Finding:
    causes: list[Cause] = field(default_factory=list)
    """A chain, deepest first."""
    weight: Weight = Weight.LOGGED
    process: str = ""
    start: float = 0
    end: float = 0
    """Places in its log, in bytes."""
    survived: bool = False
    """Whether ordinary progress followed it under the same prefix."""

    @property
    def cause(self) -> Cause:
        return next((cause for cause in self.causes if not is_messenger(cause)), self.causes[0])

    @property
    def telling(self) -> bool:
        return not is_messenger(self.cause)

    @property
    def in_thread(self) -> bool:
        return "in _bootstrap_inner" in (self.causes[-1].traceback or "")


def is_general(cause: Cause) -> bool:
    """Whether it is of a type that programs raise when something under them has failed."""
    return cause.type in _GENERAL_TYPES


def is_messenger(cause: Cause) -> bool:
    if _MESSENGER_TYPES.fullmatch(cause.type):
        return True
    return is_general(cause) and bool(_MESSENGER_WORDS.search(cause.message[:500]))


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def reported_signal(cause: Cause) -> str | None:
    """The signal that a messenger says ended a child."""
    if named := _NAMED_SIGNAL.search(cause.message):
        return named[1]
    if spelt := _SPELT_SIGNAL.search(cause.message):
        return SIGNALS[spelt[1]]
    status = _NEGATIVE_STATUS.search(cause.message)
    return signal_name(int(status[1])) if status and int(status[1]) > 1 else None
