"""The end of a child process's stderr, which often says why the process ended."""

import os
import threading
from dataclasses import replace
from typing import IO

from headrace.diagnose.failure import Cause, join, shorten
from headrace.log import ignoring

STDERR_BYTES = 8_000
_LONGEST_LAST_LINE = 300
_DRAIN_S = 1  # a program that the child started may still hold the pipe


def quoted(stderr: bytes) -> str | None:
    text = stderr.decode(errors="replace").strip()
    return f"The end of its stderr:\n{text}" if text else None


def with_stderr(cause: Cause, stderr: bytes) -> Cause:
    """Add the last line of stderr to the cause's message, and all of it to the traceback."""
    if not (text := quoted(stderr)):
        return cause
    message = f"{cause.message}: {shorten(text.splitlines()[-1], _LONGEST_LAST_LINE)}"
    return replace(cause, message=message, traceback=join(cause.traceback, text))


class StderrTail:
    """Reads a pipe on a thread of its own, and keeps its end. `echo` copies it to our stderr."""

    def __init__(self, pipe: IO[bytes], *, echo: bool) -> None:
        self._end = b""
        # The thread has its own descriptor, so that closing the pipe never waits for a read.
        reading = os.dup(pipe.fileno()), echo
        self._thread = threading.Thread(target=self._read, args=reading, name="stderr", daemon=True)
        self._thread.start()

    def after_exit(self) -> bytes:
        self._thread.join(_DRAIN_S)
        return self._end

    def _read(self, descriptor: int, echo: bool) -> None:
        with open(descriptor, "rb") as pipe:
            while data := pipe.read1():
                self._end = (self._end + data)[-STDERR_BYTES:]
                if echo:
                    with (
                        ignoring(OSError, because="the child must not wait for a closed stderr"),
                        open(2, "wb", closefd=False) as ours,
                    ):
                        ours.write(data)
