"""The driver's handle on a worker, which is the same for a local object and for a Ray actor.

A call never raises the worker's error. It returns a future that fails, and before that the worker
puts itself on the queue of deaths, once.
"""

import functools
import socket
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from queue import Queue
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from headrace.diagnose.failure import RunError
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.runtime.cpus import compute_cores
from headrace.runtime.gpus import GpuAssignment
from headrace.watchdog import heartbeat
from headrace.watchdog.postmortem import after_exception, attributed
from headrace.watchdog.state import Deadline, WorkerStatus

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")
P = ParamSpec("P")

WorkerError = InputError | RunError
Deaths = Queue[Any]
"""The queue on which each worker that fails puts its own handle."""
SideChannel = Callable[[Callable[[Any], Any]], Future[Any]]
"""Runs a function on a worker's role from any process, without waiting for its other calls."""


@dataclass(frozen=True)
class NodeCores:
    """The node on which a worker runs, and the cores that the job may use there."""

    node: str
    cores: int


@dataclass(frozen=True)
class WorkerSpec(Generic[R]):
    """How to create one worker, and the deadlines that its watchdog enforces."""

    name: str
    make: Callable[[], R]
    starting: Deadline
    working: Deadline
    """The deadline of every method that `deadlines` does not list."""
    deadlines: Mapping[str, Deadline] = field(default_factory=dict)
    frequent: Collection[str] = ()
    """The methods that, with `drain`, go through a socket if the actor is on the driver's node."""

    def deadline_of(self, method: str) -> Deadline:
        return self.deadlines.get(method, self.working)


class Worker(Protocol[R_co]):
    """A handle on one worker: an object with a `close` method, in the driver or in an actor."""

    name: str
    is_actor: bool
    error: WorkerError | None
    """The worker's first error."""
    started: Future[None]

    @property
    def place(self) -> NodeCores: ...

    @property
    def placement_overdue(self) -> bool:
        """Whether Ray has found no node for the worker within `cluster.start_timeout_s`."""

    def await_placement(self) -> GpuAssignment:
        """Wait until Ray has placed the worker. Raises `RunError` once that is overdue."""

    def call(
        self, method: Callable[Concatenate[R_co, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Call a method of the worker's class. Calls run one at a time, in the order made."""

    def side_channel(self, method: Callable[[R_co, Callable[[Any], Any]], Any]) -> SideChannel:
        """Return a picklable way to call `method` while another call is running."""

    def drain(self) -> Future[list[Any]]:
        """Fetch what a rollout worker has finished, which may be nothing. Fails after any error."""

    def status(self) -> WorkerStatus | None:
        """Return the newest status from the worker's own watchdog, if any, without waiting."""

    def last_notices(self) -> list[str]:
        """Return the notices that `status` has not. This waits briefly for the worker."""

    def close(self) -> None: ...


def role_error(
    name: str, deadline: Deadline, error: BaseException, log: Path, since: int = 0
) -> WorkerError:
    """Turn an exception inside a worker into the error to report."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, RunError):
        return RunError(attributed(error.failure, name, error.failure.summary, log))
    return RunError(after_exception(name, deadline, error, log, since))


class LocalWorker(Generic[R]):
    """A worker that runs on the calling thread, and so works only while it is called or drained.

    Unlike an actor, it still takes calls after an error, so that a learner can be saved.
    """

    is_actor = placement_overdue = False

    def __init__(self, spec: WorkerSpec[R], log: Path, deaths: Deaths) -> None:
        self.name = spec.name
        self.error: WorkerError | None = None
        self.place = NodeCores(socket.gethostname(), compute_cores())
        self._spec, self._log, self._deaths = spec, log, deaths
        self._role: Any = None
        self.started = self._run(self._create, spec.starting)

    def await_placement(self) -> GpuAssignment:
        return GpuAssignment(self.name, self.place.node, (), 0)

    def call(
        self, method: Callable[Concatenate[R, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        bound = functools.partial(getattr(self._role, method.__name__), *args, **kwargs)
        return self._run(bound, self._spec.deadline_of(method.__name__))

    def side_channel(self, method: Callable[[R, Callable[[Any], Any]], Any]) -> SideChannel:
        return lambda function: self.call(method, function)

    def drain(self) -> Future[list[Any]]:
        if self.error:
            failed: Future[list[Any]] = Future()
            failed.set_exception(self.error)
            return failed
        return self._run(self._role.advance, self._spec.working, is_progress=False)

    def status(self) -> None:
        return None

    def last_notices(self) -> list[str]:
        return []

    def close(self) -> None:
        role, self._role = self._role, None
        if role is not None:
            with ignoring(Exception, because="it would hide the error that ended the run"):
                role.close()

    def _create(self) -> None:
        self._role = self._spec.make()

    def _run(
        self, work: Callable[[], T], deadline: Deadline, *, is_progress: bool = True
    ) -> Future[T]:
        result: Future[T] = Future()
        try:
            with heartbeat.deadline(deadline, self.name, is_progress=is_progress):
                result.set_result(work())
        except Exception as error:
            explained = role_error(self.name, deadline, error, self._log)
            is_ours = isinstance(error, WorkerError)
            explained.__cause__ = error.__cause__ if is_ours else error
            if not self.error:
                self.error = explained
                self._deaths.put(self)
            result.set_exception(explained)
        return result
