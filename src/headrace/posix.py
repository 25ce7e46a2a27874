"""Wrappers for every system call that only some operating systems have."""

import ctypes
import errno
import faulthandler
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.log import ignoring

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_USUAL_TRIM_THRESHOLD, _USUAL_MMAP_MAX = 64 << 20, 65_536

STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)
"""Asks a process to dump its stacks. It is ignored by default, and job schedulers do not use it."""
INTERRUPT_SIGNAL: int | None = getattr(signal, "SIGVTALRM", None)
"""Interrupts a driver that is stuck in a call."""
ENDING_SIGNALS: dict[str, int] = {
    name: getattr(signal, name)
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR1", "SIGUSR2")
    if sys.platform != "win32"
}


def dump_stacks_on(number: int, descriptor: int) -> None:
    """Dump all stacks to `descriptor` on this signal. The signal's existing handler still runs."""
    if sys.platform != "win32":
        faulthandler.register(number, descriptor, chain=True)


def stop_dumping_stacks_on(number: int) -> None:
    if sys.platform != "win32":
        faulthandler.unregister(number)


def die_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends, however it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Have Linux make this process the parent of any descendant that loses its own."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_session(process: subprocess.Popen[bytes]) -> None:
    """Kill a child started with `start_new_session`, and whatever it started."""
    if sys.platform == "win32":
        process.kill()
    else:
        with ignoring(ProcessLookupError, PermissionError, because="the session may have ended"):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def process_group() -> Iterator[dict[str, Any]]:
    """Give `Popen`'s arguments to join a new group, which dies with the block or this process.

    The group's leader waits for the end of a pipe from this process, so even SIGKILL is noticed.
    """
    if sys.platform == "win32":
        yield {}
        return
    script = "trap '' HUP INT TERM; read line; kill -s KILL 0"
    with subprocess.Popen(script, shell=True, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield {"process_group": leader.pid}
        finally:
            kill_session(leader)


def after_fork(in_child: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


def unlink_at_c_exit(path: Path) -> None:
    """Have C's `exit` delete this file. The handler is in libc, as Python may be gone by then."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.unlink, ctypes.c_void_p(libc.strdup(bytes(path))), None)


def allow_open_files(count: int) -> None:
    """Raise this process's limit on open files towards `count`, as far as the system allows."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:  # no limit is -1 on Linux
            raised = min(count, hard) if hard >= 0 else count
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))


def allowed_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft that then replaces `path`, so that the file is written whole or not at all."""
    draft = path.with_name(f".{path.name}")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def prefer_huge_pages() -> None:
    """Have torch use huge pages. This works only before torch's first allocation.

    Without them, page faults take a third of a small training step on a CPU.
    """
    with ignoring(OSError, because="this system may have no transparent huge pages"):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory(keep: bool) -> None:
    """Have glibc reuse large blocks, or go back to mapping and unmapping each one.

    A model on a CPU frees up to gigabytes in each step, and would fault them in again in the next.
    """
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_MMAP_MAX, 0 if keep else _USUAL_MMAP_MAX)
        set_option(_M_TRIM_THRESHOLD, -1 if keep else _USUAL_TRIM_THRESHOLD)
        return_free_memory()


def return_free_memory() -> None:
    """Give freed memory back to the system. glibc keeps what lies between blocks in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
