"""How a worker shows its watchdog that it is making progress.

Any thread may call `beat`. Only one thread of a process sets deadlines, because the watchdog
reports that thread's stack when a deadline passes. Without a watchdog, none of this has any effect.
"""

import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from headrace.diagnose.probes import oom_kills
from headrace.diagnose.redact import redact
from headrace.watchdog.state import CONTEXT_BYTES, IDLE, Deadline, SharedState, WatchdogDir


class _Heartbeat:
    def __init__(self, folder: WatchdogDir | None = None) -> None:
        self.folder = folder
        self.state = folder.shared if folder else SharedState()
        self.deadline = IDLE
        self.owner = threading.get_ident()


_current = _Heartbeat()
_beats = itertools.count(1)


def connect(folder: WatchdogDir | None) -> WatchdogDir | None:
    """Report to this watchdog from now on, and return the previous one.

    The calling thread becomes the one that sets deadlines.
    """
    global _current
    previous, _current = _current.folder, _Heartbeat(folder)
    return previous


def own_deadlines() -> None:
    """Make the calling thread the one that sets deadlines."""
    _current.owner = threading.get_ident()


def beat() -> None:
    """Record progress, which restarts the countdown to the current deadline."""
    _current.state.beats = next(_beats)


def set_context(text: str) -> None:
    """Record progress, and what a failure record should say about the work that now begins."""
    beat()
    _current.state.set_context(text)


def set_plain_context(text: bytes) -> None:
    """A quicker `set_context`, for text that holds nothing of the user's own."""
    state = _current.state
    state.beats, state.raw_context = next(_beats), text[:CONTEXT_BYTES]


def last_context() -> str:
    return _current.state.context


def recently_killed_for_memory() -> bool:
    """Whether the kernel has killed a process of this job for its memory in the last seconds."""
    return bool(_current.folder and oom_kills() > _current.state.oom_kills)


def notify(message: str) -> None:
    """Show the user a message, from any thread of any worker."""
    if _current.folder:
        _current.folder.post_notice(redact(message))


@contextmanager
def deadline(limit: Deadline, role: str = "", *, is_progress: bool = True) -> Iterator[None]:
    """Run the block under a deadline. With `is_progress`, entering and leaving it are beats."""
    current, outer = _current, _current.deadline
    if current.owner != threading.get_ident():
        yield
        return
    if role := role or outer.role:
        limit = _for_role(role, limit)

    def switch(to: Deadline) -> None:
        if is_progress:
            beat()
        current.deadline = to
        current.state.set_deadline(to, current.owner)

    switch(limit)
    try:
        yield
    finally:
        switch(outer)


@functools.cache
def _for_role(role: str, limit: Deadline) -> Deadline:
    return replace(limit, role=role)
