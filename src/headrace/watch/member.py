"""One process of the job: what it is, what it has used, and how it ended."""

import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import PurePath

assert sys.platform != "win32"

import psutil

from headrace.diagnose.failure import shorten
from headrace.log import ignoring

_RAY_DAEMON = re.compile(
    r"/(?:raylet|gcs_server)(?: |$)|^ray::\w+Agent\b|^ray-dashboard"
    r"|/ray/(?:dashboard|autoscaler|_private/(?:log_monitor|ray_process_reaper|runtime_env/agent))"
)
_RAY_WORKER = re.compile(r"ray::|.*/ray/_private/workers/")
_HELPER = re.compile(r"resource_tracker|\bwandb[ .-](?:core|service)|/gpu_stats\b|compile_worker")
SHELL_SIGNAL_BASE = 128
"""A shell gives a death by a signal the status of this plus the signal's number."""
_LONGEST_NAME = 60
_START_UP_S = 60
_YOUNG_S = 10
"""A process that is older than this has its final command line, unless Ray retitles it."""


@dataclass(eq=False)
class Member:
    """A process of the job. Times are those of `time.monotonic()`."""

    process: psutil.Process
    parent: "Member | None"
    is_descendant: bool = True
    """False for a worker that a running Ray cluster has lent to the job."""
    pidfd: int | None = None
    found: float = field(default_factory=time.monotonic)
    command: list[str] = field(default_factory=list)
    rank: str | None = None
    cpu_s: float = 0
    """The CPU time of the process and of the children that it has collected."""
    memory: int = 0
    threads: int = 0
    state: str = ""
    is_awaited: bool = False
    """Whether its parent was last seen blocked in `wait` for it, and so did not kill it."""
    ended: float | None = None
    code: int | None = None
    """Its exit status, or minus the signal that killed it. None if that is not known."""
    killed_for_memory: bool = False
    """Whether the kernel's count of OOM kills rose as it ended."""

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def program(self) -> str:
        return PurePath(self.command[0]).name if self.command else ""

    @property
    def is_ray_daemon(self) -> bool:
        return bool(_RAY_DAEMON.search(" ".join(self.command[:3])))

    @property
    def is_ray_worker(self) -> bool:
        is_fork = bool(self.parent and self.parent.is_ray_worker)  # A fork keeps the title.
        has_title = bool(_RAY_WORKER.match(" ".join(self.command[:3])))
        return has_title and not (is_fork or self.is_ray_daemon)

    @property
    def is_python(self) -> bool:
        with ignoring(psutil.Error, because="a process may end, or be another user's"):
            return "python" in PurePath(os.path.realpath(f"/proc/{self.pid}/exe")).name or any(
                "python" in name.lower() for name in (self.title, self.process.name())
            )
        return False

    @property
    def is_service(self) -> bool:
        """Whether it only serves the job, and stays busy or idle whatever the job does."""
        return self.is_ray_daemon or bool(_HELPER.search(" ".join(self.command[:4])))

    @property
    def is_starting(self) -> bool:
        return time.monotonic() - self.found < _START_UP_S

    @property
    def was_found_dead(self) -> bool:
        """Whether it started and ended between two looks, so that `ended` is the earlier look."""
        return self.ended is not None and self.ended < self.found

    @property
    def title(self) -> str:
        """The command line in short, such as `python train.py`."""
        if self.is_ray_worker and not re.match(r"ray::(?!IDLE)", self.command[0]):
            return "a Ray worker"
        words = [word for word in self.command if word.strip() and not word.startswith("-")]
        if "-c" in self.command[:4]:
            words = [*words[:1], "-c"]
        names = [word if " " in word else PurePath(word).name for word in words[:2]]
        return shorten(" ".join(" ".join(names).split()), _LONGEST_NAME) or "a process"

    def __str__(self) -> str:
        if self.rank:
            return f"rank {self.rank} (pid {self.pid})"
        return f"{self.title} (pid {self.pid})"

    def repeats_status_of(self, other: "Member") -> bool:
        """Whether its status passes on that of `other`, as a shell or `sys.exit(code)` does."""
        code = other.code or 0
        return bool(code) and self.code in (code % 256, SHELL_SIGNAL_BASE - code, -code)

    def ancestors(self) -> list["Member"]:
        return [self.parent, *self.parent.ancestors()] if self.parent else []

    def sample(self) -> None:
        with ignoring(psutil.Error, because="a process may end"), self.process.oneshot():
            self.state = self.process.status()
            if self.state == psutil.STATUS_ZOMBIE:
                return
            self.cpu_s = sum(self.process.cpu_times()[:4])
            self.threads = self.process.num_threads()
            self.memory = self.process.memory_info().rss or self.memory
            if time.monotonic() - self.found < _YOUNG_S or self.is_ray_worker:
                self.identify()

    def identify(self) -> None:
        """Read the command line, which `exec` or the process itself may have changed."""
        with ignoring(psutil.Error, because="a process may end, or be another user's"):
            self.command = self.command or [self.process.name()]  # A zombie has only its name.
            command = self.process.cmdline() or self.command
            if command != self.command:
                self.command = command
                rank = self.process.environ().get("RANK", "")
                # A rank's own children, such as its data loaders, inherit the variable.
                is_inherited = any(member.rank == rank for member in self.ancestors())
                self.rank = rank if rank.isdecimal() and self.parent and not is_inherited else None
