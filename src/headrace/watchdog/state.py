"""The state that a watched process, its watchdog and the driver share.

It is kept in files, because the watched process may be dead or unable to run any Python. Each field
of the shared memory has one writing process, and is read without a lock.
"""

import ctypes
import mmap
import struct
import time
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from headrace.core.clock import SHORTEST_PAUSE_S
from headrace.diagnose.failure import Failure
from headrace.diagnose.probes import oom_kills
from headrace.diagnose.redact import hide_remembered
from headrace.log import ignoring

_DEADLINE = struct.Struct("=dd?120s48s32s")  # the fields of `Deadline.packed`
CONTEXT_BYTES = 232
_POLL_S = 0.05


@dataclass(frozen=True)
class Deadline:
    """A kind of work, and how long that work may go without progress."""

    name: str
    """Completes the phrase "rollout-0 hung while ...", as in "generating"."""
    setting: str
    """The setting that the user can raise to allow more time."""
    limit_s: float
    warn_s: float
    moves_data: bool = False
    """Whether reading and writing files counts as progress."""
    role: str = ""
    """The role that does the work, for a process that holds several roles."""

    @classmethod
    def under(
        cls, name: str, setting: str, limit_s: float, warn_s: float, moves_data: bool = False
    ) -> "Deadline":
        """Build a deadline whose warning comes no later than halfway to its limit."""
        return cls(name, setting, limit_s, warn_s=min(warn_s, limit_s / 2), moves_data=moves_data)

    @cached_property
    def packed(self) -> bytes:
        """The deadline as `SharedState` stores it."""
        texts = self.name.encode(), self.setting.encode(), self.role.encode()
        return _DEADLINE.pack(self.limit_s, self.warn_s, self.moves_data, *texts)


IDLE = Deadline(name="", setting="", limit_s=0, warn_s=0)
"""The deadline of a process that is doing nothing that could hang."""


@dataclass(frozen=True)
class WorkerStatus:
    """A worker's answer to the poll that the driver sends every second."""

    has_deadline: bool
    """Whether the worker is doing something that has a deadline."""
    memory: int
    """The bytes that the worker and its children hold."""
    notices: list[str]
    """Messages for the user that were posted since the last poll."""


class LogPosition(ctypes.Structure):
    """How far a process's spool has been copied to its log.

    `copied` is an offset in the spool, and `emptied` counts the bytes that it held before it was
    last emptied. The log's head, which is never cut, is its first `head_size` bytes, and stands for
    the first `head_end` bytes of output. `log_size` is the log's size after the last copy, and
    `is_replacing` is set while the part after the head is being rewritten.
    """

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in ("copied", "emptied", "head_end", "head_size", "log_size", "is_replacing")
    )


class SharedState(ctypes.Structure):
    """A process's heartbeat count, current deadline and memory use, in shared memory.

    A write is cheap enough to make for every token. `thread` is the id of the thread whose stack is
    reported if the deadline passes. `oom_kills` is the kernel's count as it was a few seconds ago.
    An instance that is not made with `from_buffer` is private.
    """

    _fields_ = (
        ("beats", ctypes.c_uint64),
        ("memory", ctypes.c_uint64),
        ("thread", ctypes.c_uint64),
        ("oom_kills", ctypes.c_int64),
        ("log", LogPosition),
        ("_checked_at", ctypes.c_double),
        ("_paused_s", ctypes.c_double),
        ("raw_context", ctypes.c_char * CONTEXT_BYTES),
        ("_deadline", ctypes.c_ubyte * _DEADLINE.size),
    )

    _checked_at: float

    def set_deadline(self, deadline: Deadline, thread: int) -> None:
        self.thread = thread
        memoryview(self._deadline).cast("B")[:] = deadline.packed

    def set_context(self, text: str) -> None:
        self.raw_context = hide_remembered(text).encode(errors="replace")[:CONTEXT_BYTES]

    def record_check(self, *, is_stopped: bool) -> None:
        """Note that the watchdog has looked at the process. A long gap was a pause of them both."""
        now = time.monotonic()
        if self._checked_at and (is_stopped or now - self._checked_at > SHORTEST_PAUSE_S):
            self._paused_s += now - self._checked_at
        self._checked_at = now

    def paused_s(self) -> float:
        """The total seconds for which the watchdog has not seen the process running."""
        # After a pause, the process may ask before the watchdog has run again.
        gap = time.monotonic() - self._checked_at
        return float(self._paused_s + (gap if gap > SHORTEST_PAUSE_S else 0))

    @property
    def context(self) -> str:
        """What the process was last working on, as given to `heartbeat.set_context`."""
        return _decode(self.raw_context)

    @property
    def deadline(self) -> Deadline:
        limit_s, warn_s, moves_data, *texts = _DEADLINE.unpack(self._deadline)
        name, setting, role = map(_decode, texts)
        return Deadline(name, setting, limit_s, warn_s, moves_data=moves_data, role=role)


class WatchdogDir:
    """The folder through which one watched process and its watchdog communicate."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = folder = Path(folder)
        self.stacks = folder / "stacks"
        self.forks = folder / "forks"
        """Lists the pid of each fork of the process."""
        self.exit = folder / "exit"
        """Holds the status and the stack of a call to `os._exit`."""
        self.running = folder / "running"
        """Is deleted when the process calls C's `exit`."""
        self.closed = folder / "closed"
        """Exists once the process has finished its work normally."""
        self._failure = folder / "failure.json"

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.running.touch()
        # The zeros are really written, since a mapped sparse file on a full disk causes SIGBUS.
        (self.folder / "shared").write_bytes(bytes(SharedState()))
        self.shared.record_check(is_stopped=False)
        self.shared.oom_kills = oom_kills()

    @cached_property
    def shared(self) -> SharedState:
        with (self.folder / "shared").open("r+b") as file:
            return SharedState.from_buffer(mmap.mmap(file.fileno(), 0))

    @property
    def marker(self) -> str:
        """The name of an environment variable that marks the programs that the process starts."""
        return f"HEADRACE_CHILD_OF_{uuid.uuid5(uuid.NAMESPACE_URL, str(self.folder)).hex}"

    def signal_stack(self, name: str) -> Path:
        """The file that receives the process's stacks when it is sent the signal `name`."""
        return self.folder / f"signal-{name}"

    def post_notice(self, notice: str) -> Path:
        """Leave a message for the driver to show to the user."""
        return _write_atomically(self.folder / f"notice-{time.time_ns()}", notice)

    def status(self) -> WorkerStatus:
        """Return the process's status. Each notice is returned once, and then deleted."""
        notices = []
        for path in sorted(self.folder.glob("notice-*")):
            with ignoring(FileNotFoundError, because="another reader took the notice first"):
                text = path.read_text("utf-8")
                path.unlink()
                notices.append(text)
        return WorkerStatus(self.shared.deadline != IDLE, self.shared.memory, notices)

    def write_failure(self, failure: Failure) -> None:
        _write_atomically(self._failure, failure.to_json())

    def clear_failure(self) -> None:
        self._failure.unlink(missing_ok=True)

    def read_failure(self, wait_s: float = 0) -> Failure | None:
        """Return the failure that the watchdog recorded, waiting up to `wait_s` for one."""
        give_up_at = time.monotonic() + wait_s
        while not self._failure.exists():
            if time.monotonic() >= give_up_at:
                return None
            time.sleep(_POLL_S)
        return Failure.from_json(self._failure.read_text("utf-8"))


def _decode(field: bytes) -> str:
    """Decode a fixed-width field, whose text may have been cut in the middle of a character."""
    return field.rstrip(b"\0").decode(errors="ignore")


def _write_atomically(path: Path, text: str) -> Path:
    partial = path.with_name(f".{path.name}")
    with ignoring(OSError, because="a full disk must not stop the watchdog"):
        partial.write_text(text, "utf-8")
        partial.replace(path)
    return path
