"""The parts of a run that last as long as the driver, through every restart of its workers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from headrace.config.root import Config
from headrace.core.signals import interrupts_deferred
from headrace.core.streams import lost_output
from headrace.loop.driver_watchdog import Deadlines, DriverWatchdog
from headrace.loop.first_error import FirstError
from headrace.loop.restart_policy import Decision
from headrace.loop.telemetry import Telemetry
from headrace.sandbox.code_upload import current_bundle
from headrace.telemetry.events import Phase, Record
from headrace.telemetry.progress import Progress
from headrace.watchdog import heartbeat

if TYPE_CHECKING:
    from headrace.checkpoint.manager import CheckpointManager
    from headrace.core.protocols import Workload


class RunContext:
    """The settings and services that the loop's components share. `stack` closes them."""

    def __init__(
        self,
        config: Config,
        workload: Workload,
        progress: Progress,
        checkpoints: CheckpointManager,
        stack: ExitStack,
    ) -> None:
        self.config, self.workload, self.checkpoints = config, workload, checkpoints
        self.directory, self.progress = checkpoints.directory, progress
        self.out = self.directory.path
        self.version = 0
        """The number of finished steps. Only the loop sets it."""
        self.restarts: list[Decision] = []
        self.stopped_by: str | None = None
        """The name of the signal that stopped the run."""
        self.stop_reason: str | None = None
        """How the last finished step reached `stop_at`, if it did. Only the loop sets it."""
        self._output_was_lost = False
        self.first_error = FirstError()
        self.telemetry = Telemetry(config, workload, self.out, self.progress)
        self.events = stack.enter_context(closing(self.telemetry.events))
        deadlines = Deadlines(config.deadlines)
        self.watchdog = DriverWatchdog(deadlines, self.directory, self.telemetry, stack)
        stack.callback(self._record_end)
        self.code = current_bundle()

    @property
    def restart_count(self) -> int:
        return sum(decision.counts for decision in self.restarts)

    def record_restart(self, restart: Decision) -> None:
        """Count a restart, and tell the user."""
        self.restarts.append(restart)
        failure = restart.about.failure
        count = f"restart {self.restart_count} of at most {self.config.max_restarts}"
        message = f"{failure}\n{restart.remedy} ({count})"
        self.events.incident("restart", message, failure.role or "driver", repeat=True)

    def note_lost_output(self) -> None:
        if not self._output_was_lost and (reason := lost_output()):
            self._output_was_lost = True
            message = f"the run's output can no longer be written ({reason}); training goes on"
            self.events.incident("output_lost", message)

    def uninterrupted(self, work: str) -> AbstractContextManager[None]:
        """Put an interrupt off until the end of work that must not be left half done."""
        message = f"stopping after this {work}; interrupt again to abandon it"
        return interrupts_deferred(lambda: self.progress.warn(message))

    @contextmanager
    def phase(self, phase: Phase, step: int) -> Iterator[Record]:
        """Time a phase of a step, under its deadline. Yields more fields for its span."""
        deadline = self.watchdog.deadlines.waits[phase]
        with self.telemetry.phase(phase, step) as about, heartbeat.deadline(deadline):
            yield about

    def _record_end(self) -> None:
        saved = self.checkpoints.latest
        failure, reached = self.watchdog.failure, self.stop_reason is not None
        self.telemetry.close(failure, self.version, saved, self.stopped_by, at_threshold=reached)
