"""The run's deadlines, the driver's own watchdog, and writing `failure.json` if the run fails."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.checkpoint.rundir import RunDirectory, next_file
from headrace.config.run import DeadlinesConfig
from headrace.diagnose.failure import Failure, RunError
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.loop.first_error import FirstError
from headrace.loop.monitor import HealthMonitor
from headrace.loop.telemetry import Telemetry
from headrace.runtime.worker import Worker
from headrace.telemetry.events import Phase
from headrace.watchdog import heartbeat
from headrace.watchdog.postmortem import after_exception
from headrace.watchdog.state import IDLE, Deadline
from headrace.watchdog.watched import DeadlineExceeded, WatchedProcess

_RESERVE_BYTES = 1 << 17
# A stuck worker's report says more than the waiting driver's, so the driver's deadline comes later.
_HEAD_START_S = 15


class Deadlines:
    """A run's deadlines, from the `[deadlines]` settings."""

    def __init__(self, config: DeadlinesConfig) -> None:
        def under(setting: str, name: str, moves_data: bool = False) -> Deadline:
            limit_s = getattr(config, setting)
            return Deadline.under(name, f"deadlines.{setting}", limit_s, config.warn_s, moves_data)

        self.starting = under("start_s", "starting", moves_data=True)
        self.closing = under("start_s", "closing", moves_data=True)
        self.generating = under("rollout_s", "generating")
        self.training = under("train_s", "training")
        self.scoring = under("train_s", "scoring tokens")
        self.between_phases = under("train_s", "between two phases")
        sending = under("sync_s", "sending weights")
        saving = under("checkpoint_s", "saving a checkpoint", moves_data=True)
        self.by_method = {
            "score": self.scoring,
            "weights": sending,
            "load_weights": under("sync_s", "receiving weights"),
            "sleep": under("sync_s", "putting its engine to sleep"),
            "save_model": saving,
            "save_optimizer": saving,
        }
        """The methods in `hosts.py` that have a deadline other than generating or training."""
        self.waits: dict[Phase | None, Deadline] = {
            None: _wait(self.starting, "the workers to start"),
            Phase.WAIT_FOR_GENERATION_BUFFER: _wait(self.generating, "the rollout workers' groups"),
            Phase.WAIT_FOR_TEACHER: _wait(self.scoring, "the teacher to score the batch"),
            Phase.CONVERT_TO_TRAINING_INPUT: _wait(self.training, "the learner to take its batch"),
            Phase.RUN_TRAINING: _wait(self.training, "the learner to train"),
            Phase.SYNC_WEIGHTS: _wait(sending, "the weights to reach the rollout workers"),
            Phase.EVAL: _wait(self.generating, "the rollout workers to evaluate"),
            Phase.SAVE_CHECKPOINTS: _wait(saving, "the learner to save"),
            Phase.SAVE_HF_MODEL: _wait(saving, "the learner to save"),
        }
        """The driver's own deadline in each phase."""


def _wait(worker: Deadline, what: str) -> Deadline:
    return replace(
        worker,
        name=f"waiting for {what}",
        limit_s=worker.limit_s + _HEAD_START_S,
        warn_s=worker.warn_s + _HEAD_START_S,
    )


class DriverWatchdog:
    """The driver's watchdog process and health monitor. `stack` stops them."""

    def __init__(
        self, deadlines: Deadlines, directory: RunDirectory, telemetry: Telemetry, stack: ExitStack
    ) -> None:
        self.deadlines, self._directory, out = deadlines, directory, directory.path
        self.failure: Failure | None = None
        """What was written to `failure.json`."""
        self.log = next_file(out / "logs", "driver", ".log")
        """The log of the driver, and of the workers that run in it."""
        self._events = telemetry.events
        self._record = out / "failure.json"
        # This file is deleted when the run fails, so that a full disk has room for the record.
        self._reserve = out / "logs/.reserve"
        stack.callback(self._free_reserve)
        self._reserve.write_bytes(bytes(_RESERVE_BYTES))
        folder = Path(tempfile.mkdtemp(prefix="headrace-driver-"))
        self._process = WatchedProcess("driver", folder, self.log, self._record)
        stack.callback(self._process.close)
        monitor = HealthMonitor(self._process.directory, list(deadlines.waits.values()), telemetry)
        self.monitor = stack.enter_context(closing(monitor))

    @contextmanager
    def watching(self, deadline: Deadline) -> Iterator[None]:
        """Watch a stretch of Headrace's own work. The caller's own code is not watched."""
        with self._watched(), heartbeat.deadline(deadline):
            yield

    def close_local(self, worker: Worker[Any]) -> None:
        """Close a worker in the driver. One that hangs is left open, so that the run still ends."""
        try:
            with self._watched(), heartbeat.deadline(self.deadlines.closing, worker.name):
                worker.close()
        except DeadlineExceeded as hang:
            message = f"{hang.failure.summary}, and was left open\n{hang.failure.evidence}"
            with ignoring(OSError, because="a full disk may be why the run is closing"):
                self._events.incident("stall", message, worker.name, repeat=True)

    @contextmanager
    def recording_failure(self, first_error: FirstError) -> Iterator[None]:
        """If the block fails, record and raise the run's first error, from whichever thread."""
        try:
            yield
        except (Exception, DeadlineExceeded) as raised:
            error = first_error.record(raised)
            if isinstance(error, InputError):
                self._write(Failure("input", str(error)))
                raise error from error.__cause__
            if isinstance(error, RunError):
                raise self._write(error.failure) from error.__cause__
            if isinstance(error, DeadlineExceeded):
                raise self._write(error.failure) from error
            raise self._write(after_exception("driver", IDLE, error, self.log)) from error

    def _write(self, failure: Failure) -> RunError:
        self.failure = failure = replace(
            self.monitor.with_memory_use(failure),
            node=failure.node or socket.gethostname(),
            phase=failure.phase or self._events.phase or "start",
        )
        with ignoring(OSError, because="the failure is still raised and printed"):
            if self._directory.is_ours:
                self._free_reserve()
                self._record.write_text(failure.to_json())
        return RunError(failure)

    def _watched(self) -> AbstractContextManager[None]:
        if self._directory.is_ours:
            self.log.parent.mkdir(exist_ok=True)
        else:  # the path may be another run's by now
            self._process.log = self._process.directory.folder / self.log.name
        return self._process.watched()

    def _free_reserve(self) -> None:
        if self._directory.is_ours:
            self._reserve.unlink(missing_ok=True)
