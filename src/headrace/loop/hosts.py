"""The methods that the driver can call on a worker.

A host lives in the worker's own process. It wraps the object that the workload's factory made, and
adds what every workload needs: time accounting, publishing weights, and uploading checkpoints.
"""

import math
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch

from headrace.checkpoint.manager import unshared
from headrace.checkpoint.manifest import Checkpoint
from headrace.checkpoint.recorder import KeepRequest, Recording, Replayable, UpdateRecorder
from headrace.checkpoint.storage import Listing, StoragePath
from headrace.checkpoint.writer import ShareWriter
from headrace.core.protocols import Learner, Role, RolloutWorker, TokenScorer
from headrace.core.types import Group, Task, TrainResult
from headrace.diagnose.failure import RunError
from headrace.diagnose.probes import available_memory, size
from headrace.runtime.distributed import ProcessGroup, Rendezvous
from headrace.runtime.gpus import own_uuids
from headrace.runtime.snapshot import SnapshotMemory
from headrace.runtime.weights import Weights, publish
from headrace.runtime.worker import SideChannel
from headrace.telemetry.events import Record
from headrace.telemetry.timers import READ_EVERY_S, ResourceMonitor, StateTimer
from headrace.watchdog import heartbeat

R = TypeVar("R", bound=Role)


class RoleFacts(NamedTuple):
    """What a worker reports once it has started."""

    notes: list[str]
    max_threads: int | None
    dtype: torch.dtype | None = None
    """The dtype in which a rollout worker wants weights."""


class Trained(NamedTuple):
    """What one rank of the learner reports after a step."""

    result: TrainResult
    cpu_seconds: float
    recording: Recording | None
    """If there is one, the driver must call `end_recording` before any other work."""


class RoleHost(Generic[R]):
    """The methods that every worker has."""

    def __init__(self, make: Callable[[], R], gpus: float) -> None:
        self.role = make()
        self._monitor = ResourceMonitor(own_uuids(gpus))

    def describe(self) -> RoleFacts:
        return RoleFacts(self.role.notes, self.role.max_threads)

    def set_threads(self, count: int) -> None:
        self.role.set_threads(count)

    def apply(self, function: Callable[[R], None]) -> None:
        """Run a function that arrived on a side channel."""
        function(self.role)

    def close(self) -> None:
        self.role.close()


class ScorerHost(RoleHost[R]):
    """A worker whose role is a `TokenScorer` too, if its workload has tokens to score."""

    def score(self, groups: Sequence[Group]) -> list[Group]:
        return cast(TokenScorer, self.role).score(groups)


class TimedLearner(ScorerHost[Learner]):
    """One rank of the learner."""

    def __init__(
        self,
        factory: Callable[[ProcessGroup, Checkpoint | None], Learner],
        gpus: float,
        *,
        ranks: ProcessGroup,
        rendezvous: Rendezvous | None,
        checkpoints: StoragePath,
        start: Checkpoint | None,
    ) -> None:
        if checkpoints.local and not checkpoints.local.exists():
            raise unshared(checkpoints, f"learner-{ranks.rank}, on {socket.gethostname()},")
        if rendezvous:
            rendezvous.join(ranks)
        super().__init__(lambda: factory(ranks, start), gpus)
        self._writer = ShareWriter(checkpoints, None)
        self._memory: SnapshotMemory | None = None
        role = self.role
        self._recorder = role.recorder if isinstance(role, Replayable) else UpdateRecorder(ranks)
        self._failure: RunError | None = None

    def prepare(self, groups: Sequence[Group]) -> None:
        self.role.prepare(groups)

    def train(self, lr: float, keep: KeepRequest | None) -> Trained:
        """Train on the prepared batch.

        If the step is recorded and then ends the run, `end_recording` raises that error instead,
        because an actor that has failed can no longer be asked for the files.
        """
        before, recorder = time.process_time(), self._recorder
        recorder.begin_step(keep)
        try:
            result = self.role.train(lr)
        except RunError as error:
            if not (recorder.recording and error.failure.kind == "nonfinite"):
                raise
            self._failure, result = error, TrainResult({"policy/grad_norm": math.nan})
        return Trained(result, time.process_time() - before, recorder.recording)

    def read_recording(self, name: str, offset: int) -> bytes:
        return self._recorder.read(name, offset)

    def end_recording(self) -> None:
        self._recorder.discard()
        if self._failure:
            raise self._failure

    def update_began(self) -> bool:
        return self.role.update_began

    def weights(
        self, dtype: torch.dtype, channels: Sequence[SideChannel], *, force: bool, via_ray: bool
    ) -> Weights:
        weights = self.role.weights(dtype, channels, force=force)
        return publish(weights) if via_ray else weights

    def reserve_snapshot(self, share: int, room: int) -> None:
        """Set aside `share` bytes for snapshots, if the node has `room` bytes free."""
        if (free := available_memory()) >= room:
            self._memory = SnapshotMemory(share)
        else:
            heartbeat.notify(
                "training will wait while each checkpoint is written, as writing in the background "
                f"needs {size(room)} of free memory, and this node has {size(free)}"
            )

    def save_model(self, folder: StoragePath, in_background: bool) -> None:
        """Begin a checkpoint. No earlier one may still be being written."""
        self._writer = ShareWriter(folder, self._memory if in_background else None)
        self._writer.add(self.role.model_files)

    def save_optimizer(self) -> Listing | None:
        """Return the checkpoint's files, or None if they are being written in the background."""
        self._writer.add(self.role.optimizer_files)
        return self._writer.finish()

    def on_writer(self, function: Callable[[ShareWriter], Any]) -> Any:
        """Run a function that arrived on a side channel."""
        return function(self._writer)

    def close(self) -> None:
        self._writer.cancel()
        self._recorder.discard()
        super().close()

    def usage(self) -> Record:
        return {name: value for name, value in self._monitor.read().items() if name != "helper_cpu"}


class TimedRollout(RoleHost[RolloutWorker]):
    """A rollout or evaluation worker, which records how it spends its time."""

    def __init__(self, make: Callable[[], RolloutWorker], gpus: float, *, in_driver: bool) -> None:
        super().__init__(make, gpus)
        self._in_driver = in_driver
        self._evaluating: set[int] = set()
        self._about: dict[int, dict[str, int | str]] = {}
        self.restart_usage()

    @property
    def busy(self) -> bool:
        return self.role.busy

    def describe(self) -> RoleFacts:
        return super().describe()._replace(dtype=self.role.dtype)

    def submit(self, tasks: dict[int, Task]) -> None:
        self._evaluating.update(group for group, task in tasks.items() if task.is_evaluation)
        self._about |= {group: task.about for group, task in tasks.items()}
        with self._timed("generating"):
            self.role.submit(tasks)

    def cancel(self, ids: Sequence[int]) -> None:
        for group in ids:
            self._about.pop(group, None)
        with self._timed("generating"):
            self.role.cancel(ids)

    def load_weights(self, weights: Weights) -> None:
        with self._timed("weights"):
            self.role.load_weights(weights)

    def run(self, function: Callable[[Any, int], Any], index: int) -> Any:
        return function(self.role, index)

    def sleep(self) -> None:
        with self._timed("weights"):
            self.role.sleep()

    def advance(self) -> list[Group]:
        state, cpu = "evaluating" if self._evaluating else "generating", time.process_time()
        self._timer.switch(state)
        groups = [replace(g, about=self._about.pop(g.id, {})) for g in self.role.advance()]
        self._evaluating.difference_update(group.id for group in groups)
        self._work_seconds += self._timer.switch(self._resting_state())
        self._work_cpu += time.process_time() - cpu
        waits = self.role.pop_wait_times()
        self._work_seconds -= waits.pop("idle", 0)
        if state == "generating":
            for waited_for, seconds in waits.items():
                self._timer.move(seconds, state, waited_for)
        if groups and time.monotonic() >= self._next_usage:
            groups[-1] = replace(groups[-1], usage=self.usage())
        return groups

    def restart_usage(self) -> Record:
        """Start the totals from zero, so that they leave out the worker's start-up."""
        self._timer, self._since = StateTimer(self._resting_state()), time.time()
        self._work_seconds, self._work_cpu = 0.0, -self._monitor.read()["helper_cpu"]
        return self.usage()

    def usage(self) -> Record:
        """Return the seconds in each state so far, and the CPU and memory in use."""
        self._next_usage = time.monotonic() + READ_EVERY_S
        used: dict[str, Any] = self._monitor.read()
        work_cpu = max(self._work_cpu + used.pop("helper_cpu"), 0)
        work = {"since": self._since, "work_seconds": self._work_seconds, "work_cpu": work_cpu}
        return {"time": time.time(), "states": self._timer.totals(), **work, **used}

    def _resting_state(self) -> str:
        """The state between two calls. A worker in the driver is paused while the learner runs."""
        if not self.role.busy:
            return "blocked"
        return "paused" if self._in_driver else "generating"

    @contextmanager
    def _timed(self, state: str) -> Iterator[None]:
        self._timer.switch(state)
        try:
            yield
        finally:
            self._timer.switch(self._resting_state())
