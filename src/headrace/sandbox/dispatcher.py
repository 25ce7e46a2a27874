"""Answering many requests at once, on one event loop. `shared_process.py` is the parent's side.

Each request is a job: a task, with the tasks and threads that it starts. So a job that hangs can
be stopped alone, and its own stack can be shown.

Threads: `run` keeps its caller's thread for the loop. `handle` is called from another, so it works
while a job blocks the loop. The `loop-monitor` thread notices such a job.
"""

import asyncio
import concurrent
import contextvars
import gc
import mmap
import struct
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

from headrace.diagnose.failure import Cause
from headrace.log import ignoring

PROCESS_LOST = Cause("RuntimeError", "another episode's failure ended this one's process")
JOB_ID = struct.Struct("q")
GRACE_S = 2
"""How long a stopped job has to end."""
_TICK_S = 0.1
_TICKS_TO_BLOCK = 5
_PLUMBING = (
    *asyncio.__path__,
    *concurrent.__path__,
    threading.__file__,
    "<frozen",
    *(str(Path(__file__).parents[1] / name) for name in ("llm", "sandbox")),
)


class Order(NamedTuple):
    """A message to a dispatcher. `start` carries a request, and `stop` the reason."""

    kind: Literal["start", "stop", "describe"]
    job: int
    value: Any = None


class Report(NamedTuple):
    """A message from a dispatcher.

    `answered` carries the answer and the CPU seconds since the last one. `described` and `blocked`
    carry a stack. `lingering` says that a stopped job runs on, and `stuck` that it holds the loop.
    """

    kind: Literal["began", "answered", "described", "blocked", "unblocked", "lingering", "stuck"]
    job: int = 0
    value: Any = None


@dataclass(eq=False)
class _Job:
    id: int
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    """Those that are not done, oldest first."""
    threads: list[threading.Thread] = field(default_factory=list)
    task: asyncio.Task[Any] | None = None
    describe: Callable[[], str | None] | None = None
    is_lingering: bool = False


_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


def describe_with(describe: Callable[[], str | None]) -> None:
    """Have `describe` say where the current request is, in place of its stack."""
    if job := _job.get():
        job.describe = describe


class _ThreadPerCall(ThreadPoolExecutor):
    """The executor behind `asyncio.to_thread`. The default one would run only a few at once."""

    def __init__(self) -> None:
        super().__init__()
        self.busy: set[threading.Thread] = set()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        threads = job.threads if (job := _job.get()) else []

        def run() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
            finally:
                threads.remove(thread)
                self.busy.remove(thread)

        thread = threading.Thread(target=run, daemon=True)
        threads.append(thread)
        self.busy.add(thread)
        thread.start()
        return future


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that knows which job it is running, and counts the steps that it takes."""

    def __init__(self, running_id: mmap.mmap | bytearray) -> None:
        super().__init__()
        self.running: _Job | None = None
        self.steps = 0
        self._running_id, self._threads = running_id, _ThreadPerCall()
        self.set_default_executor(self._threads)

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon(self.step, callback, *args, context=context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        if job := _job.get():
            job.tasks.append(task)
            task.add_done_callback(job.tasks.remove)
        return task

    def step(self, callback: Callable[..., object], *args: Any) -> None:
        self.steps += 1
        self.running = job = _job.get()
        # While threads run too, a crash cannot be put down to this job.
        JOB_ID.pack_into(self._running_id, 0, job.id if job and not self._threads.busy else 0)
        try:
            callback(*args)
        finally:
            self.running = None
            JOB_ID.pack_into(self._running_id, 0, 0)


class JobDispatcher:
    """Runs `await answer(request)` for each request.

    `running_id` always holds the id of the job on the loop, for the parent to read after a crash.
    """

    def __init__(
        self,
        answer: Callable[[Any], Awaitable[Any]],
        report: Callable[[Report], None],
        cpu_seconds: Callable[[], float] = float,
        running_id: mmap.mmap | None = None,
    ) -> None:
        self._answer, self._report, self._cpu_seconds = answer, report, cpu_seconds
        self._cpu_reported = cpu_seconds()
        self._loop = _Loop(running_id or bytearray(JOB_ID.size))
        self._thread, self._context = threading.get_ident(), contextvars.copy_context()
        self._unanswered: dict[int, _Job] = {}
        self._stopped: dict[_Job, float] = {}  # with the time by which each must have ended
        self._blocked_ticks = 0
        self._closed = threading.Event()

    def run(self) -> None:
        """Run the loop until `close`, on the thread that built this object."""
        monitor = threading.Thread(target=self._monitor, name="loop-monitor", daemon=True)
        monitor.start()
        while not self._closed.is_set():
            with ignoring(SystemExit, KeyboardInterrupt, because="its task has the error too"):
                self._loop.run_forever()
        monitor.join()
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        # An SDK's client that was left open closes itself when it is collected, and needs its loop.
        self._loop.call_soon(gc.collect)
        self._loop.call_soon(self._loop.call_later, _TICK_S, self._loop.stop)
        self._loop.run_forever()
        self._loop.close()

    def close(self) -> None:
        self._closed.set()
        with ignoring(RuntimeError, because="the loop may have closed already"):
            self._loop.call_soon_threadsafe(self._loop.stop)

    def handle(self, order: Order) -> None:
        if order.kind == "start":
            self._unanswered[order.job] = new = _Job(order.job)
            self._loop.call_soon_threadsafe(
                self._start, new, order.value, context=self._context.copy()
            )
        elif order.kind == "describe":
            if job := self._unanswered.get(order.job):
                self._report(Report("described", job.id, self._stack(job)))
        elif job := self._unanswered.pop(order.job, None):
            was_held_up = self._blocked_ticks >= _TICKS_TO_BLOCK and self._loop.running is not job
            timeout = Cause("TimeoutError", order.value, self._stack(job))
            self._report(Report("answered", job.id, (PROCESS_LOST if was_held_up else timeout, 0)))
            self._stopped[job] = time.monotonic() + GRACE_S
            self._loop.call_soon_threadsafe(lambda: job.task and job.task.cancel())

    def _start(self, job: _Job, request: Any) -> None:
        _job.set(job)
        job.task = self._loop.create_task(self._serve(job, request))

    async def _serve(self, job: _Job, request: Any) -> None:
        if job.id not in self._unanswered:
            return
        self._report(Report("began", job.id))
        try:
            self._send_answer(job, await self._answer(request))
        except BaseException as error:  # the answer may be one that cannot be pickled
            self._send_answer(job, Cause.of(error).redacted())

    def _send_answer(self, job: _Job, answer: Any) -> None:
        if job.id in self._unanswered:
            before, self._cpu_reported = self._cpu_reported, self._cpu_seconds()
            self._report(Report("answered", job.id, (answer, self._cpu_reported - before)))
            self._unanswered.pop(job.id, None)

    def _monitor(self) -> None:
        loop = self._loop
        while True:
            steps = loop.steps
            loop.call_soon_threadsafe(loop.step, int)  # so that an idle loop takes a step too
            if self._closed.wait(_TICK_S):
                return
            if loop.steps != steps:
                if self._blocked_ticks >= _TICKS_TO_BLOCK:
                    self._report(Report("unblocked"))
                self._blocked_ticks = 0
            elif not any(
                "importlib" in frame.f_code.co_filename for frame in _frames(self._thread)
            ):
                self._blocked_ticks += 1
                if self._blocked_ticks == _TICKS_TO_BLOCK:
                    self._report(Report("blocked", value=_formatted(_frames(self._thread))))
            for job, deadline in list(self._stopped.items()):
                if not job.threads and (not job.task or job.task.done()):
                    del self._stopped[job]
                elif time.monotonic() > deadline:
                    if loop.running is job and loop.steps == steps:
                        self._report(Report("stuck", job.id))
                    elif not job.is_lingering:
                        job.is_lingering = True
                        self._report(Report("lingering", job.id))

    def _stack(self, job: _Job) -> str | None:
        """Where the job's own task is, and then its latest task and thread, which it may await."""
        if job.describe:
            return job.describe()
        tasks = job.tasks[:]
        if self._loop.running is job:
            return _formatted(_frames(self._thread))
        frames = [frame for task in tasks[:1] + tasks[1:][-1:] for frame in _awaits(task)]
        return _formatted(frames + [f for one in job.threads[-1:] for f in _frames(one.ident)])


def _frames(thread: int | None) -> list[FrameType]:
    innermost = sys._current_frames().get(thread or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []


def _awaits(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """The frames of a waiting task, outermost first. `Task.get_stack` gives only the first."""
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        yield frame
        awaited = awaited.cr_await


def _formatted(frames: list[FrameType]) -> str | None:
    shown = [frame for frame in frames if not frame.f_code.co_filename.startswith(_PLUMBING)]
    lines = traceback.StackSummary.extract(
        (frame, frame.f_lineno) for frame in shown[::-1]
    ).format()
    return "".join(["Stack (most recent call first):\n", *lines]) if lines else None
