"""Running a program from an event loop, so that nothing that it starts outlives it."""

import asyncio
import functools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import psutil

from headrace.log import ignoring
from headrace.posix import adopt_orphans, process_group
from headrace.sandbox.stderr import STDERR_BYTES

_MARK = "HEADRACE_PROGRAM"
"""A variable that says which program a process descends from."""
_DRAIN_S = 1  # for the output that is still in the pipes once the program has ended


@dataclass
class ProgramOutput:
    """The end of what a program has written. Its size is bounded, whatever the program writes."""

    longest_line: int
    """In bytes. Of a longer last line, just over this much is kept."""
    stdout: bytes = b""
    stderr: bytes = b""

    @property
    def last_line(self) -> bytes:
        """The last line of stdout that is not blank."""
        return self.stdout.rstrip().rpartition(b"\n")[2]

    def add(self, descriptor: int, data: bytes) -> None:
        if descriptor == 2:
            self.stderr = (self.stderr + data)[-STDERR_BYTES:]
            return
        whole = self.stdout + data
        text = whole.rstrip()
        space = whole[len(text) :]
        # Blank lines at the end are dropped, or enough of them would push the last line out.
        space = b"\n" + space.rpartition(b"\n")[2] if b"\n" in space else space
        keep = -self.longest_line - 1
        self.stdout = text.rpartition(b"\n")[2][keep:] + space[:-keep]


class _Listener(asyncio.SubprocessProtocol):
    def __init__(self, output: ProgramOutput) -> None:
        self._output, self.exited, self.drained = output, asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output.add(fd, data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


class Programs:
    """Runs programs for a child process that starts no others, since it adopts their orphans."""

    def __init__(self) -> None:
        self._pids: dict[str, int | None] = {}  # by mark, and None while the program is starting

    async def run(
        self,
        command: Sequence[str],
        stdin: bytes,
        variables: Mapping[str, str],
        output: ProgramOutput,
    ) -> int:
        """Return the program's status, and kill what it left running. Cancelling kills it too."""
        adopt_orphans()
        mark, listener, transport = secrets.token_hex(8), _Listener(output), None
        start = functools.partial(asyncio.get_running_loop().subprocess_exec, lambda: listener)
        self._pids[mark] = None
        try:
            with process_group() as joining:
                transport, _ = await start(*command, env={**variables, _MARK: mark}, **joining)
                self._pids[mark] = transport.get_pid()
                writer = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
                writer.write(stdin)
                writer.close()
                await listener.exited.wait()
        finally:
            self._sweep(mark)
            if transport:
                with ignoring(TimeoutError, because="something may still hold its pipes"):
                    await asyncio.wait_for(listener.drained.wait(), _DRAIN_S)
                transport.close()
            del self._pids[mark]
        return cast(int, transport.get_returncode())

    def _sweep(self, mark: str) -> None:
        """Kill the descendants that left a program's group, and collect orphans that have ended."""
        programs = set(self._pids.values())  # asyncio needs their statuses
        for process in psutil.Process().children(recursive=True):
            with ignoring(psutil.Error, because="the process may have ended, or be no orphan"):
                if process.status() != psutil.STATUS_ZOMBIE:
                    if process.environ().get(_MARK) == mark:
                        process.kill()
                elif not programs & {process.pid, None}:
                    process.wait(0)
