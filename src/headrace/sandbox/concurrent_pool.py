"""A pool for a service that keeps state between requests, and may answer many at once."""

import math
import threading
from concurrent.futures import Future
from typing import Any

from headrace.sandbox.child import Service
from headrace.sandbox.pool import ProcessPool
from headrace.sandbox.shared_process import Call, SharedProcess


class ConcurrentPool(ProcessPool):
    """A pool of at most one child, which begins a request whenever all the others are awaiting."""

    def __init__(
        self, service: Service, processes: int, timeout_s: float, warn_s: float = math.inf
    ) -> None:
        super().__init__(service, processes, timeout_s, warn_s)
        self._lock = threading.RLock()
        self._processes: list[SharedProcess] = []  # all but the last have been killed

    def submit(self, request: Any, times: list[tuple[float, float]] | None = None) -> Future[Any]:
        if self._in_place:
            return super().submit(request, times)
        call = Call(request, [] if times is None else times)
        with self._lock:
            if self._closed:
                raise RuntimeError("the pool is closed")
            self._live_process().submit(call)
        return call.result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes:
                process.kill()
        for process in self._processes:
            process.join()

    def _live_process(self) -> SharedProcess:
        if not self._processes or self._processes[-1].has_ended:
            settings = self._service, self._code, self._deadline, self._lock, self._on_change
            self._processes = [process for process in self._processes if not process.is_gone]
            self._processes.append(SharedProcess(*settings, times_calls=True))
        return self._processes[-1]

    def _on_change(self, not_begun: list[Call]) -> None:
        self.seconds_to_start = self._processes[-1].seconds_to_start or self.seconds_to_start
        for call in not_begun:
            if self._closed:
                call.result.cancel()
            else:
                self._live_process().submit(call)
