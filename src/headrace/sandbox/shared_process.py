"""A child process that answers many requests at once. `dispatcher.py` is the child's side.

Threads: each process has three, however many requests it has. One starts the child, which dies
with it, and reads its reports. One writes to it, so that no caller waits for a full pipe. One
keeps the time. They share the lock of the process's owner, which also guards every `Call`.
"""

import contextvars
import copy
import itertools
import math
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.core import clock
from headrace.diagnose.failure import Cause
from headrace.log import ignoring
from headrace.sandbox.child import Service
from headrace.sandbox.code_upload import CodeBundle
from headrace.sandbox.dispatcher import PROCESS_LOST, Dispatcher, Order, Report
from headrace.sandbox.pool import Subprocess, warn_of_slow_call
from headrace.watchdog.state import Deadline

_TICK_S = 0.1
_ANSWER_S = 3  # for a child to answer an order, which needs only the GIL
_ids = itertools.count(1)


@dataclass(eq=False)
class Call:
    """A request, and the future of its answer or of the `Cause` of its failure."""

    request: Any
    times: list[tuple[float, float]] = field(default_factory=list)
    """The call's wall and CPU seconds are appended to this."""
    result: Future[Any] = field(default_factory=Future)
    id: int = field(default_factory=lambda: next(_ids))
    began: float | None = None
    stopped: tuple[str, float] | None = None
    """Why and when it was told to stop."""
    seconds: float = 0.0
    """How long it has run, apart from any time for which this process was suspended."""
    was_warned_of: bool = False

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
    deadline. A stopped call has `grace_s` to end, after which the process is retired.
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
        grace_s: float = 0,
    ) -> None:
        self._service, self._code, self._deadline = service, code, deadline
        self._lock, self._on_change = lock, on_change
        self._times_calls, self._grace_s = times_calls, grace_s
        self.calls: dict[int, Call] = {}
        self.has_loaded = False
        self.load_error: Exception | None = None
        self.seconds_to_start = 0.0
        """The CPU time that the child took to load."""
        self.is_retired = False
        """Whether it still runs a call that was stopped."""
        self.blocked_in: str | None = None
        """The stack of the code that is blocking its event loop."""
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._child: Subprocess | None = None
        self._has_begun_any = self._is_killed = self._has_frozen = False
        self._last_heard = self._now = 0.0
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
            self._last_heard = self._now
        self.calls[call.id] = call
        self._orders.put(Order("start", call.id, call.request))

    def stop(self, call: Call, why: str) -> None:
        """End a call with a `TimeoutError` that has this message and the call's stack."""
        if not call.stopped:
            call.stopped = why, self._now
            self._orders.put(Order("stop", call.id, (why, self._grace_s)))

    def kill(self) -> None:
        self._is_killed = True
        if self._child:
            self._child.kill()

    def join(self) -> None:
        self._thread.join()

    def _serve(self) -> None:
        try:
            child = Subprocess(self._service, self._deadline.limit_s, math.inf)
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
                    call.began, self._has_begun_any = clock.now(), True
                case "answered" if call:
                    del self.calls[call.id]
                    answer, cpu_seconds = report.value
                    call.times.append((clock.now() - (call.began or clock.now()), cpu_seconds))
                    self._last_heard = self._now
                    call.finish(answer)
                case "described" if call:
                    warn_of_slow_call(self._service, self._deadline, call.request, report.value)
                case "blocked" | "unblocked":
                    self.blocked_in = report.value
                case "lingering":
                    self.is_retired = True
                case "stuck":
                    self.kill()
            self._on_change([])

    def _keep_time(self) -> None:
        """Apply the deadlines. `_now` counts ticks, so that it stands still in a suspension."""
        what, limit_s = self._service.what, self._deadline.limit_s
        while not self._ended.wait(_TICK_S):
            with self._lock:
                self._now += _TICK_S
                begun = [call for call in self.calls.values() if call.began is not None]
                for call in begun if self._times_calls else ():
                    call.seconds += _TICK_S
                    if call.seconds > limit_s:
                        self.stop(call, f"{what} did not return in {limit_s:g} s")
                    elif call.seconds > self._deadline.warn_s and not call.was_warned_of:
                        call.was_warned_of = True
                        self._orders.put(Order("describe", call.id))
                stops = [call.stopped[1] for call in self.calls.values() if call.stopped]
                silent_s = self._now - max(self._last_heard, min(stops, default=0))
                limit = _ANSWER_S if stops else math.inf if begun or not self.calls else limit_s
            if silent_s > limit + _ANSWER_S * (not stops):
                self._give_up()
                return

    def _give_up(self) -> None:
        """Kill a child that no longer answers, as when native code holds the GIL."""
        if self._child:
            self._child.note_stack()
        with self._lock:
            self._has_frozen = True
            self.kill()

    def _end(self, cause: Cause | Exception, running: int = 0) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            self._ended.set()
            self._orders.put(None)
            self.load_error = cause if isinstance(cause, Exception) else None
            calls, self.calls = list(self.calls.values()), {}
            begun = [call for call in calls if call.began is not None]
            waiting = [call for call in calls if call.began is None and not call.stopped]
            if not self._has_begun_any:  # another process would fare no better
                for call in calls:
                    call.finish(cause)
                self._on_change([])
                return
            assert isinstance(cause, Cause)
            is_blameless = self._is_killed and not self._has_frozen
            suspects = [call for call in begun if call.id == running] or begun
            culprit = suspects[0] if len(suspects) == 1 and not is_blameless else None
            if culprit and self._has_frozen:
                timeout = culprit.stopped and Cause("TimeoutError", culprit.stopped[0])
                culprit.finish(
                    replace(timeout, traceback=cause.traceback) if timeout else PROCESS_LOST
                )
            elif culprit:
                culprit.finish(cause)
            for call in calls:
                if call is not culprit and call not in waiting:
                    call.finish(PROCESS_LOST)
            self._on_change(waiting)


class SharedThread(SharedProcess):
    """The same, on a thread of this process. What cannot be stopped there is left running."""

    _dispatcher: Dispatcher | None = None

    def kill(self) -> None:
        self._is_killed = True
        if self._dispatcher:
            self._dispatcher.close()
        self._end(PROCESS_LOST)

    def join(self) -> None:
        self._thread.join(_ANSWER_S)

    def _on_report(self, report: Report) -> None:
        if report.kind != "lingering":  # another loop would not end that thread
            super()._on_report(report)

    def _serve(self) -> None:
        try:
            dispatcher = Dispatcher(self._service.make().answer, self._on_report)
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
