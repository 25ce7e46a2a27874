"""Running a program from an event loop, so that nothing that it starts outlives it."""

import asyncio
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import psutil

from headrace.log import ignoring
from headrace.posix import process_group

_STDERR_BYTES = 8_000
_DRAIN_S = 1  # for the output that is still in the pipes once the program has ended


@dataclass
class Output:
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
            self.stderr = (self.stderr + data)[-_STDERR_BYTES:]
            return
        whole = self.stdout + data
        text = whole.rstrip()
        space = whole[len(text) :]
        # Blank lines at the end are dropped, or enough of them would push the last line out.
        space = b"\n" + space.rpartition(b"\n")[2] if b"\n" in space else space
        keep = -self.longest_line - 1
        self.stdout = text.rpartition(b"\n")[2][keep:] + space[:-keep]


class _Listener(asyncio.SubprocessProtocol):
    def __init__(self, output: Output) -> None:
        self._output, self.exited, self.drained = output, asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output.add(fd, data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


async def run_program(
    command: Sequence[str], stdin: bytes, variables: Mapping[str, str], output: Output, mark: str
) -> int:
    """Return the program's status, and then kill what it left running. Cancelling kills it too.

    `mark` names a variable whose value only this program has. It identifies a descendant that has
    left the program's process group, if this process has called `adopt_orphans`.
    """
    loop, pipe = asyncio.get_running_loop(), subprocess.PIPE
    transport = None
    try:
        try:
            with process_group() as joining:
                transport, listener = await loop.subprocess_exec(
                    lambda: _Listener(output), *command, stdin=pipe, env=variables, **joining
                )
                writer = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
                writer.write(stdin)
                writer.close()
                await listener.exited.wait()
        finally:
            _kill_marked(mark, variables[mark])
        with ignoring(TimeoutError, because="something that it started may hold its pipes"):
            await asyncio.wait_for(listener.drained.wait(), _DRAIN_S)
        return cast(int, transport.get_returncode())
    finally:
        if transport:
            transport.close()


def _kill_marked(name: str, value: str) -> None:
    for process in psutil.Process().children(recursive=True):
        with ignoring(psutil.Error, because="the process may have ended"):
            if process.environ().get(name) == value:
                process.kill()
