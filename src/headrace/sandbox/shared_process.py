"""A child process that answers many requests at once. `dispatcher.py` is the child's side.

Threads: each process has four, however many requests it has. One starts the child, which dies
with it, and reads its reports. One writes to it, so that no caller waits for a full pipe. One
keeps the time. Those share the lock of the process's owner, which also guards every `Call`. The
fourth reads the child's stderr.
"""

import contextvars
import copy
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.core import clock
from headrace.diagnose.failure import Cause
from headrace.log import ignoring
from headrace.sandbox.child import Service
from headrace.sandbox.code_upload import CodeBundle
from headrace.sandbox.dispatcher import GRACE_S, PROCESS_LOST, JobDispatcher, Order, Report
from headrace.sandbox.pool import Subprocess, warn_of_slow_call
from headrace.watchdog import heartbeat, stacks
from headrace.watchdog.state import Deadline

_TICK_S = 0.1
_LONGEST_ANSWER_S = 10  # for a child to answer an order, which needs only the GIL
_ids = itertools.count(1)


class _Start(NamedTuple):
    time: float
    tick: float


class _Stop(NamedTuple):
    why: str
    tick: float


@dataclass(eq=False)
class Call:
    """A request, and the future of its answer or of the `Cause` of its failure."""

    request: Any
    times: list[tuple[float, float]] = field(default_factory=list)
    """The call's wall and CPU seconds are appended to this, unless it ran beside another call."""
    result: Future[Any] = field(default_factory=Future)
    id: int = field(default_factory=lambda: next(_ids))
    began: _Start | None = None
    stopped: _Stop | None = None
    has_overlapped: bool = False

    def finish(self, answer: Any) -> None:
        with ignoring(InvalidStateError, because="the caller may have cancelled it"):
            if isinstance(answer, Exception):
                self.result.set_exception(answer)
            else:
                self.result.set_result(answer)


class SharedProcess:
    """One child, and the calls that it has not answered. No method but `join` blocks.

    Callers hold `lock`. So does `on_change`, which is called when the process has loaded, answered
    or ended, with the calls that it will never begin. With `times_calls`, a call is stopped at the
    deadline. `Subprocess` explains `preflight`.
    """

    def __init__(
        self,
        service: Service,
        code: CodeBundle,
        deadline: Deadline,
        lock: threading.RLock,
        on_change: Callable[[list[Call]], None],
        *,
        times_calls: bool = False,
        preflight: bool = False,
    ) -> None:
        self._service, self._code, self._deadline = service, code, deadline
        self._lock, self._on_change = lock, on_change
        self._times_calls, self._preflight = times_calls, preflight
        self.calls: dict[int, Call] = {}
        self.has_loaded = False
        self.load_error: Exception | None = None
        self.crash: Cause | None = None
        """Why it ended, if no single call was at fault."""
        self.seconds_to_start = 0.0
        """The CPU time that the child took to load."""
        self.is_retired = False
        """Whether it should get no more calls, as when it still runs one that was stopped."""
        self.blocked_in: str | None = None
        """The stack of the code that is blocking its event loop."""
        self.times_blocked = 0
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._child: Subprocess | None = None
        self._has_begun_any = self._is_killed = self._has_frozen = False
        # Deadlines use this time, which stands still while the process is suspended.
        self._now = self._heard_at = self._warned_at = 0.0
        self._ended = threading.Event()
        self._thread = _started(self._serve)

    @property
    def has_ended(self) -> bool:
        return self._is_killed or self._ended.is_set()

    @property
    def is_gone(self) -> bool:
        """Whether `join` would return at once."""
        return not self._thread.is_alive()

    def submit(self, call: Call) -> None:
        if not self.calls:
            self._heard_at = self._now
        self.calls[call.id] = call
        self._orders.put(Order("start", call.id, call.request))

    def stop(self, call: Call, why: str) -> None:
        """End a call with a `TimeoutError` that has this message and the call's stack."""
        if not call.stopped:
            call.stopped = _Stop(why, self._now)
            self._orders.put(Order("stop", call.id, why))

    def kill(self) -> None:
        self._is_killed = True
        if self._child:
            self._child.kill()

    def join(self) -> None:
        self._thread.join()

    def _serve(self) -> None:
        try:
            settings = self._service, self._deadline.limit_s, math.inf, self._preflight
            child = Subprocess(*settings, quotes_stderr=True)
            with closing(child):
                with self._lock:
                    self._child = child
                    if self._is_killed:
                        child.kill()
                self._loaded(child.load(self._code, concurrent=True), child.send)
                while report := child.receive():
                    self._on_report(report)
                self._end(child.cause_of_death(), child.running_job())
        except Exception as error:
            self._end(error)

    def _loaded(self, seconds: float, send: Callable[[Order], None]) -> None:
        def write() -> None:
            while order := self._orders.get():
                try:
                    send(order)
                except Exception as error:  # the request cannot be pickled
                    self._on_report(Report("answered", order.job, (error, 0)))

        _started(write)
        _started(self._keep_time)
        with self._lock:
            self.has_loaded, self.seconds_to_start = True, seconds
            self._on_change([])

    def _on_report(self, report: Report) -> None:
        with self._lock:
            call = self.calls.get(report.job)
            match report.kind:
                case "began" if call:
                    call.began, self._has_begun_any = _Start(clock.now(), self._now), True
                    running = [one for one in self.calls.values() if one.began]
                    for one in running:
                        one.has_overlapped |= len(running) > 1
                case "answered" if call:
                    del self.calls[call.id]
                    answer, cpu_seconds = report.value
                    if call.began and not call.has_overlapped:
                        call.times.append((clock.now() - call.began.time, cpu_seconds))
                    self._heard_at = self._now
                    call.finish(answer)
                case "described" if call:
                    warn_of_slow_call(self._service, self._deadline, call.request, report.value)
                case "blocked" | "unblocked":
                    self.blocked_in = report.value
                    self.times_blocked += bool(report.value)
                case "lingering":
                    self.is_retired = True
                case "stuck":
                    self.kill()
            self._on_change([])

    def _keep_time(self) -> None:
        last_tick = time.monotonic()
        while not self._ended.wait(_TICK_S):
            before, last_tick = last_tick, time.monotonic()
            with self._lock:
                self._now += min(last_tick - before, clock.SHORTEST_PAUSE_S)
                slow = self._apply_deadline() if self._times_calls else None
                has_frozen = self._is_silent()
            if slow:
                self._warn(slow)
            if has_frozen:
                if self._child:
                    self._child.ask_for_stack()
                with self._lock:
                    self._has_frozen = True
                    self.kill()
                return

    def _apply_deadline(self) -> Call | None:
        """Stop the calls that are past it, and return one to warn of. Many may be slow at once."""
        limit, slow = self._deadline, None
        for call in self.calls.values():
            seconds = 0 if call.began is None else self._now - call.began.tick
            if seconds > limit.limit_s:
                self.stop(call, f"{self._service.what} did not return in {limit.limit_s:g} s")
            elif seconds > limit.warn_s and call.began and call.began.tick >= self._warned_at:
                slow, self._warned_at = call, self._now
        return slow

    def _warn(self, call: Call) -> None:
        if self._child and self._child.running_job() == call.id:  # it may hold the GIL
            self._on_report(Report("described", call.id, self._child.ask_for_stack()))
        else:
            self._orders.put(Order("describe", call.id))

    def _is_silent(self) -> bool:
        """Whether the child is overdue to stop a call, or to begin any.

        Native code may hold the GIL, or a task that belongs to no call may block the loop.
        """
        answer_s = min(self._deadline.limit_s, _LONGEST_ANSWER_S) + GRACE_S
        if stops := [call.stopped.tick for call in self.calls.values() if call.stopped]:
            return self._now - max(min(stops), self._heard_at) > answer_s
        if not self.calls or any(call.began for call in self.calls.values()):
            return False
        return self._now - self._heard_at > self._deadline.limit_s + answer_s

    def _end(self, cause: Cause | Exception, running: int = 0) -> None:
        """Give the cause to the call that was at fault, if that is known. The others are lost."""
        with self._lock:
            if self._ended.is_set():
                return
            self._ended.set()
            self._orders.put(None)
            calls, self.calls = list(self.calls.values()), {}
            has_failed = self._has_frozen or not self._is_killed
            if isinstance(cause, Exception) or (has_failed and not self._has_begun_any):
                self.load_error = cause if isinstance(cause, Exception) else None
                for call in calls:  # another process would fare no better
                    call.finish(cause)
                self._on_change([])
                return
            begun = [call for call in calls if call.began]
            suspects = [call for call in begun if call.id == running] or begun
            if len(suspects) > 1 and has_failed:
                self._note_crash(cause)
            for call in calls:
                is_at_fault = suspects == [call]
                if is_at_fault and call.stopped and self._has_frozen:
                    call.finish(Cause("TimeoutError", call.stopped.why, cause.traceback))
                elif call.began or call.stopped:
                    call.finish(cause if is_at_fault and not self._is_killed else PROCESS_LOST)
            self._on_change([call for call in calls if not (call.began or call.stopped)])

    def _note_crash(self, cause: Cause) -> None:
        frozen = Cause("TimeoutError", "it no longer answered", cause.traceback)
        self.crash = frozen if self._has_frozen else cause
        if not self._preflight:
            where = f"\n{stacks.outline(cause.traceback)}".rstrip()
            heartbeat.notify(
                f"a process that several episodes shared has ended: {self.crash}{where}"
            )


class SharedThread(SharedProcess):
    """The same, on a thread of this process. What cannot be stopped there is left running."""

    _dispatcher: JobDispatcher | None = None

    def kill(self) -> None:
        self._is_killed = True
        if self._dispatcher:
            self._dispatcher.close()
        self._end(PROCESS_LOST)

    def join(self) -> None:
        self._thread.join(GRACE_S)

    def _on_report(self, report: Report) -> None:
        if report.kind != "lingering":  # another loop would not end that thread
            super()._on_report(report)

    def _serve(self) -> None:
        try:
            dispatcher = JobDispatcher(self._service.make().answer, self._on_report)
        except Exception as error:
            self._end(error)
            return
        with self._lock:
            self._dispatcher = dispatcher
            if self._is_killed:
                dispatcher.close()
        # A child gets a copy too.
        self._loaded(0, lambda order: dispatcher.handle(copy.deepcopy(order)))
        dispatcher.run()


def _started(target: Callable[[], None]) -> threading.Thread:
    # The context says which run's code is in force.
    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=(target,), name="sandbox", daemon=True)
    thread.start()
    return thread
