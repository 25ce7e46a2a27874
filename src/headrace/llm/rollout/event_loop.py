"""The asyncio event loop on which a rollout worker's episodes run.

It has no thread of its own. The worker runs it between two steps of the engine, so the engine is
only ever used from the worker's thread, and a local run repeats exactly.
"""

import asyncio
import selectors
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from headrace.log import logger


@contextmanager
def outside_any_loop() -> Iterator[None]:
    """Let the block run an event loop, even on a thread that is inside one, as in Jupyter."""
    # Despite their underscores, asyncio exports these functions for authors of event loops.
    outer_loop = asyncio._get_running_loop()
    if outer_task := outer_loop and asyncio.current_task():
        asyncio._leave_task(outer_task.get_loop(), outer_task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer_loop)
        if outer_task:
            asyncio._enter_task(outer_task.get_loop(), outer_task)


class _IdleSelector(selectors.DefaultSelector):
    """A selector that calls `on_idle` where its event loop would otherwise go to sleep."""

    def __init__(self, on_idle: Callable[[], None]) -> None:
        super().__init__()
        self._on_idle = on_idle

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0:  # the loop has callbacks to run
            return []
        if not (events := super().select(0)):
            self._on_idle()
        return events

    def wait(self, timeout_s: float) -> None:
        super().select(timeout_s)


class SteppedLoop(asyncio.SelectorEventLoop):
    """An event loop that runs in short slices, on the caller's thread, and raises tasks' errors."""

    def __init__(self) -> None:
        self._idle_selector = _IdleSelector(self.stop)
        super().__init__(self._idle_selector)
        self._deferred: deque[tuple[asyncio.Future[Any], Callable[[], Any]]] = deque()
        self._errors: list[BaseException | None] = []
        self.set_exception_handler(self._on_error)

    def start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Create a task. If it fails, `poll` raises its error."""
        task = self.create_task(coroutine)
        task.add_done_callback(lambda _: task.cancelled() or task.result())
        return task

    def defer(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        """Have `step` call a function while the loop is not running.

        The user's code may run in this process. It must be able to call `asyncio.run`, and an
        interrupt or a missed deadline inside it must reach the worker's caller at once.
        """
        result = self.create_future()
        self._deferred.append((result, function))
        return result

    def wait(self, timeout_s: float) -> None:
        """Block until `step` has something to do, such as a result from another thread."""
        if not self._deferred:
            self._idle_selector.wait(timeout_s)

    def step(self) -> None:
        """Run coroutines and deferred calls until all coroutines wait for something else."""
        self.poll()
        while self._deferred:
            while self._deferred:
                result, function = self._deferred.popleft()
                if not result.cancelled():
                    with outside_any_loop():
                        result.set_result(function())
            self.poll()

    def poll(self) -> None:
        """Run the coroutines that are ready, but no deferred call."""
        with outside_any_loop():
            self.run_forever()
        if error := next(filter(None, self._errors), None):
            raise error

    def _on_error(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # When it is collected, an SDK's client starts a task on whichever loop is running.
        if "future" in context:
            logger.debug(f"a task that nothing awaits has failed: {context}")
        else:
            self._errors.append(context.get("exception"))

    def close(self) -> None:
        """Drop the unfinished tasks without resuming them, since one may have been interrupted."""
        for task in asyncio.all_tasks(self):
            if coroutine := task.get_coro():
                coroutine.close()
        self._deferred.clear()
        super().close()
