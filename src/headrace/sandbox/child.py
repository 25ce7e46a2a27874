"""The child process that runs users' code. `pool.py` is the parent's side.

The two exchange pickles over the child's stdin and stdout. The parent first sends what to load,
and then one request at a time. The reply to a request is `(answer, CPU seconds)`. Before that, the
child may send bytes, which are the answer to use after a timeout (see `giving_up`).

Requests run on the main thread, where users' code may set signal handlers. When one takes too long,
the parent asks for the child's stack, and kills it.

If the parent asks for it, the child instead answers many requests at once (see `dispatcher.py`).
"""

import faulthandler
import mmap
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle

from headrace.errors import InputError
from headrace.posix import (
    STACK_SIGNAL,
    after_fork,
    allow_open_files,
    die_with_parent,
    dump_stacks_on,
)
from headrace.sandbox.code_upload import unpacked
from headrace.sandbox.dispatcher import JobDispatcher
from headrace.sandbox.user_code import keep_snapshots_in
from headrace.watchdog.stacks import answer_stack_requests

_OPEN_FILES = 10_000
"""For many requests at once. One with an event loop and a connection of its own holds four."""


@dataclass(frozen=True)
class Service:
    """The user's code that a child process loads, and how messages refer to it."""

    what: str
    """Its name in a sentence, such as "the reward"."""
    setting: str
    make: Callable[[], Any]
    """Loads the code, and returns the function that answers requests. Warnings quote a request's
    `str`. For a `SharedProcess`, it returns an object with `async def answer(request)`."""


@dataclass(frozen=True)
class _Parent:
    replies: BinaryIO
    stack_descriptor: int
    sending: threading.Lock = field(default_factory=threading.Lock)

    def send(self, value: object) -> None:
        pickled = pickle.dumps(value)
        with self.sending:
            self.replies.write(pickled)
            self.replies.flush()

    def exit_after(self, seconds: float) -> None:
        # This timer needs no interpreter lock, so it also ends a call that is stuck in C.
        faulthandler.dump_traceback_later(seconds, exit=True, file=self.stack_descriptor)


_parent: _Parent | None = None  # set only in a child process


def in_child() -> bool:
    """Whether this is a sandbox process, and not one that belongs to the user or to a worker."""
    return _parent is not None


@contextmanager
def giving_up(seconds: float, answer: object) -> Iterator[None]:
    """Make `run_once` return `answer` if its work has not ended `seconds` after the block begins.

    Outside a child process, this does nothing.
    """
    if _parent:
        _parent.send(cloudpickle.dumps(answer))
        _parent.exit_after(seconds)
    yield


def pickled_calls() -> Callable[[bytes], bytes]:
    """The service behind `run_once`: it calls a pickled function, and pickles the outcome.

    If the function or its result cannot be unpickled or pickled, the answer is empty.
    """

    def call(pickled: bytes) -> bytes:
        try:
            return bytes(cloudpickle.dumps(pickle.loads(pickled)()))
        except InputError as error:
            return pickle.dumps(error)
        except Exception:  # the function reports the user's exceptions itself, so this is pickle's
            return b""

    return call


def serve() -> None:
    """Load a service, and answer requests until the parent closes the pipe."""
    global _parent
    die_with_parent()
    # Move the pipes aside, so that the user's reading and printing cannot touch them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # The parent sees our death as the end of this pipe, so a fork must not hold it open.
    after_fork(replies.close)

    sys.path[:], code, make, stack_file, last_stack, running_file = pickle.load(requests)
    _parent = _Parent(replies, os.open(last_stack, os.O_WRONLY | os.O_APPEND))
    faulthandler.enable(_parent.stack_descriptor)
    answer_stack_requests(stack_file)
    if STACK_SIGNAL:
        dump_stacks_on(STACK_SIGNAL, os.open(stack_file, os.O_WRONLY | os.O_APPEND))
    keep_snapshots_in(stack_file.parent)
    with unpacked(code, stack_file.parent):
        try:
            answer = make()
        except InputError as error:
            _parent.send(error)
            return
        _parent.send(_cpu_seconds())
        if running_file:
            _dispatch(answer, requests, _parent, running_file)
            return
        while requests.peek(1):
            request = pickle.load(requests)
            before = _cpu_seconds()
            result = answer(request)
            faulthandler.cancel_dump_traceback_later()
            _parent.send((result, _cpu_seconds() - before))


def _dispatch(service: Any, orders: BinaryIO, parent: _Parent, running_file: Path) -> None:
    def read() -> None:
        try:
            while True:
                dispatcher.handle(pickle.load(orders))
        except EOFError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    allow_open_files(_OPEN_FILES)
    with running_file.open("r+b") as file:
        running_id = mmap.mmap(file.fileno(), 0)
    dispatcher = JobDispatcher(service.answer, parent.send, _cpu_seconds, running_id)
    threading.Thread(target=read, name="orders", daemon=True).start()
    dispatcher.run()


def _cpu_seconds() -> float:
    """The CPU time of this process and of the programs that it has run."""
    return time.process_time() + sum(os.times()[2:4])


if __name__ == "__main__":
    # `giving_up` and pickle find this module by its name, which gives a copy other than `__main__`.
    from headrace.sandbox import child

    child.serve()
