"""Running users' code in child processes, so that a crash or a hang cannot end the run.

`ProcessPool` keeps children for the rewards and environments of a run. `run_once` starts one for a
preflight check. Both use `Subprocess`, whose other end is `child.py`.

Threads: a pool has one for each child, and a child dies with the thread that started it. Each
request also has a short-lived thread, which warns about a slow child and kills a stuck one.
"""

import copy
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from headrace.core import clock
from headrace.diagnose.failure import Cause, shorten
from headrace.diagnose.signals import signal_name
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.posix import kill_session
from headrace.sandbox.child import Service, pickled_calls
from headrace.sandbox.code_upload import CodeBundle, current_bundle
from headrace.sandbox.dispatcher import JOB_ID, Order, Report
from headrace.sandbox.snapshot import own_path
from headrace.sandbox.stderr import StderrTail, with_stderr
from headrace.watchdog import heartbeat, stacks
from headrace.watchdog.state import Deadline

T = TypeVar("T")

_SHORTEST_LOAD_TIMEOUT_S = 120
_GRACE_S = 2  # for a child that has closed its pipe to end
_NOTE_AFTER_S = 20  # when `run_once` says what it is waiting for
_EXCERPT = 200
_CRASHED_THREAD = re.compile(r"^Current thread .*(?:\n.+)*", re.MULTILINE)


class NotPicklable(Exception):  # noqa: N818
    """The work given to `run_once`, or its result, cannot be sent between processes."""


class Subprocess:
    """One child process. It is not reused after a failure.

    It answers one `call` at a time, or if it was loaded as `concurrent`, takes orders by `send`.
    A `preflight` child runs alone and unseen: its output is discarded, and breakpoints do nothing.
    With `quotes_stderr`, the cause of its death has the end of what it printed.
    """

    def __init__(
        self,
        service: Service,
        timeout_s: float,
        warn_s: float,
        preflight: bool = False,
        env: dict[str, str] | None = None,
        *,
        quotes_stderr: bool = False,
    ) -> None:
        self._service, self._timeout_s, self._warn_s = service, timeout_s, warn_s
        self._fallback: bytes | None = None
        self._stuck_in: str | None = None
        self._was_killed = False
        # Two files, since a warning may ask for a stack just as the child writes its last one.
        self._folder = Path(tempfile.mkdtemp(prefix="headrace-sandbox-"))
        self.stack_file, self._last_stack = self._folder / "requested", self._folder / "last"
        self._last_stack.touch()
        self._running_file = self._folder / "running"
        # A pool's children run beside the engine, so they keep to one thread by default.
        one_thread = {"OMP_NUM_THREADS": "1", **os.environ}
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "headrace.sandbox.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if quotes_stderr else subprocess.DEVNULL if preflight else None,
            start_new_session=True,  # a signal to the driver's process group is the driver's alone
            env={**os.environ, "PYTHONBREAKPOINT": "0", **(env or {})} if preflight else one_thread,
        )
        self.pid = self._process.pid
        pipe = self._process.stderr
        self._stderr = StderrTail(pipe, echo=not preflight) if pipe else None

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self, code: CodeBundle, *, concurrent: bool = False) -> float:
        """Load the service from `code`, and return the CPU seconds that the child took to start."""
        if concurrent:
            self._running_file.write_bytes(JOB_ID.pack(0))
        files = self.stack_file, self._last_stack, concurrent and self._running_file
        greeting = own_path(), code, self._service.make, *files
        reply = self._exchange(greeting, max(self._timeout_s, _SHORTEST_LOAD_TIMEOUT_S))
        if isinstance(reply, Cause):
            raise InputError(f"{self._service.setting} failed to load: {reply}")
        if isinstance(reply, InputError):
            raise reply
        return float(reply)

    def call(self, request: Any, warn: Callable[[], None]) -> tuple[Any, float]:
        """Return the answer, or the `Cause` of the child's end, and the CPU seconds taken."""
        reply = self._exchange(request, self._timeout_s, warn)
        return reply if isinstance(reply, tuple) else (reply, 0)

    def send(self, order: Order) -> None:
        assert self._process.stdin is not None
        pickled = pickle.dumps(order)
        with ignoring(OSError, ValueError, because="`receive` notices the child's end"):
            self._process.stdin.write(pickled)
            self._process.stdin.flush()

    def receive(self) -> Report | None:
        """Wait for the next report. None means that the child has ended."""
        assert self._process.stdout is not None
        with ignoring(EOFError, OSError, pickle.UnpicklingError, because="the child has ended"):
            report: Report = pickle.load(self._process.stdout)
            return report
        return None

    def running_job(self) -> int:
        """The id of the job that a concurrent child's event loop is running, or 0."""
        with ignoring(FileNotFoundError, because="another thread may have closed the child"):
            return int(JOB_ID.unpack(self._running_file.read_bytes())[0])
        return 0

    def ask_for_stack(self) -> str | None:
        """The stack of the child's main thread. It is also kept for the cause of its death."""
        self._stuck_in = stacks.ask_for_stack(self.pid, self.stack_file)
        return self._stuck_in

    def kill(self) -> None:
        if self._process.returncode is None:
            self._was_killed = True
            kill_session(self._process)

    def close(self) -> None:
        self.kill()
        with ignoring(OSError, because="a dead child's pipe cannot be flushed"), self._process:
            self._process.wait()  # Windows cannot remove a file that the process has open
        if self._stderr:
            self._stderr.after_exit()  # so that its last lines are shown
        shutil.rmtree(self._folder, ignore_errors=True)

    def _exchange(
        self, message: object, timeout_s: float, warn: Callable[[], None] = lambda: None
    ) -> Any:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        answered, killed = threading.Event(), threading.Event()

        def watch() -> None:
            if self._warn_s < timeout_s and not clock.wait(answered, self._warn_s):
                warn()
            left_s = timeout_s - self._warn_s if self._warn_s < timeout_s else timeout_s
            if not clock.wait(answered, left_s):
                self.ask_for_stack()
                if not answered.is_set():
                    killed.set()
                    self.kill()

        threading.Thread(target=watch, daemon=True).start()
        try:
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            while isinstance(reply := pickle.load(self._process.stdout), bytes):
                self._fallback = reply
            return reply
        except (EOFError, OSError, pickle.UnpicklingError):
            return self._outcome_of_death(timeout_s, killed=killed.is_set())
        finally:
            answered.set()

    def _outcome_of_death(self, timeout_s: float, *, killed: bool) -> Cause | bytes:
        """Why the child ended, or after a timeout the answer that it gave to `giving_up`."""
        cause = self.cause_of_death()
        if not (killed or self._last_stack.read_bytes().startswith(b"Timeout")):
            return cause
        message = f"{self._service.what} did not return in {timeout_s:g} s"
        return self._fallback or Cause("TimeoutError", message, cause.traceback)

    def cause_of_death(self) -> Cause:
        with ignoring(subprocess.TimeoutExpired, because="the child is killed next"):
            self._process.wait(_GRACE_S)
        kill_session(self._process)
        status, what = self._process.wait(), self._service.what
        dump = self._last_stack.read_text(errors="replace")
        crashed = _CRASHED_THREAD.search(dump)
        stack = crashed[0] if crashed else stacks.thread_stack(dump) or self._stuck_in
        process = "its process" if what == "it" else f"{what}'s process"
        if status < 0:
            cause = Cause(signal_name(-status), f"{process} was killed", stack)
        else:
            cause = Cause("SystemExit", f"{process} exited with status {status}", stack)
        if self._stderr and not self._was_killed:
            return with_stderr(cause, self._stderr.after_exit())
        return cause


class ProcessPool:
    """Child processes that answer a service's requests while generation goes on.

    Children start on demand, and a dead one is replaced. Each gets the code of the run that made
    the pool. With `processes=0`, requests are answered in this process, during `submit`.
    """

    def __init__(
        self, service: Service, processes: int, timeout_s: float, warn_s: float = math.inf
    ) -> None:
        self._service, self._code = service, current_bundle()
        self.seconds_in_place = 0.0
        """The time spent on requests in this process."""
        self.seconds_to_start = 0.0
        """The CPU time that the latest child took to start."""
        self._deadline = Deadline.under(
            f"in {service.what}", "rollout.call_timeout_s", timeout_s, warn_s
        )
        self._in_place = None if processes else service.make()
        self._threads = ThreadPoolExecutor(max(processes, 1), "sandbox")
        self._children: dict[int, Subprocess] = {}  # by the id of the thread that uses each
        self._starting = threading.Lock()
        self._closed = False

    def submit(self, request: Any, times: list[tuple[float, float]] | None = None) -> Future[Any]:
        """Return a future of the answer, or of a `Cause` if the child crashed or timed out.

        A request that a child answers appends its wall and CPU seconds to `times`.
        """
        if not self._in_place:
            return self._threads.submit(self._call, request, [] if times is None else times)
        done: Future[Any] = Future()
        began = clock.now()
        with heartbeat.deadline(self._deadline):
            done.set_result(self._in_place(copy.deepcopy(request)))  # a child gets a copy too
        self.seconds_in_place += clock.now() - began
        return done

    def close(self) -> None:
        """Cancel the waiting requests, and kill the children with whatever they started."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._starting:
            self._closed = True
            for child in self._children.values():
                child.kill()
        self._threads.shutdown()
        for child in self._children.values():
            child.close()

    def _call(self, request: Any, times: list[tuple[float, float]]) -> Any:
        child = self._child_of_this_thread()
        began = clock.now()
        result, cpu_seconds = child.call(request, lambda: self._warn(child, request))
        times.append((clock.now() - began, cpu_seconds))
        return result

    def _warn(self, child: Subprocess, request: Any) -> None:
        stack = stacks.ask_for_stack(child.pid, child.stack_file)
        warn_of_slow_call(self._service, self._deadline, request, stack)

    def _child_of_this_thread(self) -> Subprocess:
        thread = threading.get_ident()
        if child := self._children.get(thread):
            if child.alive:
                return child
            child.close()
        with self._starting:
            if self._closed:
                raise RuntimeError("the pool is closed")
            child = Subprocess(self._service, self._deadline.limit_s, self._deadline.warn_s)
            self._children[thread] = child
        self.seconds_to_start = child.load(self._code)
        return child


def warn_of_slow_call(service: Service, limit: Deadline, request: Any, stack: str | None) -> None:
    heartbeat.notify(
        f"a call to {service.what} has run for {limit.warn_s:g} s; "
        f"it will be ended at {limit.limit_s:g} s ({limit.setting})\n"
        f"it is {shorten(str(request), _EXCERPT)}, and is in\n{stacks.outline(stack)}"
    )


def run_once(
    work: Callable[[], T], setting: str, timeout_s: float, env: dict[str, str] | None = None
) -> T:
    """Call `work` in a new child process, whose output is discarded, and return its result.

    An `InputError` from `work` is raised here. A crash or a timeout raises one that names
    `setting`. `work` may use `child.giving_up` to return early from a slow call.
    """
    try:
        pickled = cloudpickle.dumps(work)
    except Exception as error:
        raise NotPicklable from error
    service = Service("it", setting, pickled_calls)
    with closing(Subprocess(service, timeout_s, _NOTE_AFTER_S, preflight=True, env=env)) as child:
        child.load(current_bundle())
        note = f"note: {setting} is still loading, in pid {child.pid}"
        reply, _ = child.call(pickled, lambda: print(note, file=sys.stderr))
    if isinstance(reply, Cause):
        place = f" ({reply.place})" if reply.place else ""
        raise InputError(f"{setting} failed its preflight check: {reply}{place}")
    try:
        result: T = pickle.loads(reply)
    except Exception as error:
        raise NotPicklable from error
    if isinstance(result, InputError):
        raise result
    return result
