"""Polling every process's watchdog from the driver.

The `monitor` thread shows the user their stall warnings, and keeps the driver's own wait from
timing out while a worker is making progress. Its poll also reveals an idle actor's death at once.
It decides nothing, and no error ends it.
"""

import re
import threading
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from headrace.diagnose.failure import Failure, join
from headrace.diagnose.probes import size
from headrace.log import ignoring
from headrace.loop.telemetry import Telemetry
from headrace.runtime.worker import Worker
from headrace.watchdog import heartbeat
from headrace.watchdog.state import Deadline, WatchdogDir

_POLL_S = 0.5
_REPEAT_AFTER_S = 300


class HealthMonitor:
    """The driver's view of its own health and its actors'."""

    def __init__(self, own: WatchdogDir, waits: Collection[Deadline], telemetry: Telemetry) -> None:
        self.workers: list[Worker[Any]] = []
        """The actors to poll."""
        self._own, self._waits, self._telemetry = own, waits, telemetry
        self._memory: dict[str, int] = {}
        self._quiet_until: dict[str, float] = {}
        self._closing, self._polling = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)
        self._thread.start()

    @property
    def driver_is_waiting(self) -> bool:
        return self._own.shared.deadline in self._waits

    def with_memory_use(self, failure: Failure) -> Failure:
        """Add each process's last known memory use to a failure for lack of memory."""
        if failure.kind != "host_memory":
            return failure
        use = ", ".join(f"{name} {size(count)}" for name, count in self._memory.items() if count)
        return replace(failure, evidence=join(failure.evidence, use and f"last seen in use: {use}"))

    def remove(self, worker: Worker[Any]) -> None:
        """Stop polling an actor, and show the notices that it posted since the last poll."""
        with self._polling:
            self.workers.remove(worker)
        with ignoring(Exception, because="the actor must still be stopped"):
            self._show(worker.name, worker.last_notices())

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with ignoring(Exception, because="a full disk may be why the run is closing"):
            self._show("driver", self._own.status().notices)

    def _run(self) -> None:
        while not self._closing.wait(_POLL_S):
            with ignoring(Exception, because="without the monitor, a long wait is called a hang"):
                self._poll()
                self._telemetry.tick()

    def _poll(self) -> None:
        with self._polling:
            statuses = {w.name: status for w in list(self.workers) if (status := w.status())}
        # A worker that is working has a deadline of its own, so the wait for it needs none.
        if self.driver_is_waiting and any(status.has_deadline for status in statuses.values()):
            heartbeat.beat()
        for name, status in ({"driver": self._own.status()} | statuses).items():
            self._memory[name] = status.memory
            self._show(name, status.notices)

    def _show(self, name: str, notices: list[str]) -> None:
        for notice in notices:
            message = notice
            if name != "driver" and self.driver_is_waiting:
                message += f"\nthe driver is {self._own.shared.deadline.name}"
            self._telemetry.events.incident("stall", message, name, repeat=self._is_new(notice))

    def _is_new(self, notice: str) -> bool:
        """Show each kind of notice only now and then, or a slow reward would warn at every call."""
        topic, now = re.sub(r"\d+", "", notice.partition("\n")[0]), time.monotonic()
        if is_new := now >= self._quiet_until.get(topic, 0):
            self._quiet_until[topic] = now + _REPEAT_AFTER_S
        return is_new
