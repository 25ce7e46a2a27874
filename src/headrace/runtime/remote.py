"""The driver's handle on a worker in a Ray actor.

Ray's callback thread delivers results. Two short-lived threads keep slow work off it: one explains
the actor's first error, and one asks the actor's node for its status when the actor cannot answer.
"""

import functools
import pickle
import re
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, Generic

import cloudpickle
import ray

from headrace.core import clock
from headrace.diagnose.advice import DiagnosisOptions, advise
from headrace.diagnose.diagnosis import run_with_timeout
from headrace.diagnose.failure import Cause, Failure, RunError
from headrace.diagnose.nodes import on_node
from headrace.diagnose.ray_errors import DEADLINE_S, diagnose_ray_error
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.runtime.actor import RoleError, WorkerInfo
from headrace.runtime.fit import amounts
from headrace.runtime.gpus import GpuAssignment
from headrace.runtime.liveness import RayLiveness
from headrace.runtime.local_socket import SocketClient
from headrace.runtime.parcel import Parcel
from headrace.runtime.placement import ActorOptions, describe, node_resources
from headrace.runtime.preload import new_actor
from headrace.runtime.worker import Deaths, NodeCores, P, R, SideChannel, T, WorkerError, WorkerSpec
from headrace.sandbox.code_upload import CodeBundle
from headrace.watchdog.postmortem import ON_THIS_NODE
from headrace.watchdog.state import WatchdogDir, WorkerStatus

_NOTICES_TIMEOUT_S = 1
_CLOSE_TIMEOUT_S = 2
_SILENCE_S = 1.5
_NODE_TIMEOUT_S = 10
_POLL_S = 0.5
_REPORT_WAIT_EVERY_S = 30
_NODE_LOST = re.compile(r"its node has died|node (?:was|has been) (?:terminated|preempted|drained)")
# The watchdog sees only a SIGKILL in these cases, while Ray knows that it killed the actor itself.
_BY_RAY = re.compile(r"low on memory|memory pressure|ray\.kill|placement group was removed")
_OFF_NODE = DiagnosisOptions(engine_args=ON_THIS_NODE.engine_args)


class RemoteWorker(Generic[R]):
    """A `Worker` in a Ray actor. After its first error, every open or later call fails with it."""

    is_actor = True

    def __init__(
        self,
        spec: WorkerSpec[R],
        log: Path,
        deaths: Deaths,
        *,
        options: ActorOptions,
        env_vars: Mapping[str, str],
        code: CodeBundle = (),
        liveness: RayLiveness | None = None,
        actor: Any = None,
    ) -> None:
        """`actor` is one that `new_actor` has made in advance."""
        self.name = spec.name
        self.error: WorkerError | None = None
        self._spec, self._deaths, self._options = spec, deaths, options
        self._liveness = liveness or RayLiveness(watch=False)
        self._created_at = self._wait_reported_at = clock.now()
        self._placement_due = self._created_at + options.timeout_s
        self._next_number = 1
        self._methods: dict[str, Any] = {}
        self._sending = threading.Lock()
        self._open: set[Future[Any]] = set()
        self._settling = threading.Lock()
        """Guards `_open` and `_failed`."""
        self._failed = self._closed = self._asking_node = False
        self._statuses: list[WorkerStatus] = []
        self._status_request: tuple[Future[WorkerStatus], float] | None = None
        self._actor = actor or new_actor(options)
        info = self._actor.open.remote(
            spec.name, log, spec.starting, spec.working, options.gpus, bool(spec.frequent)
        )
        self._placed: Future[WorkerInfo] = self._track(info)
        self._socket: SocketClient | None = None
        self._placed.add_done_callback(self._connect)
        # The variables go as an argument since they may hold a token, and Ray shows a runtime_env.
        arguments = cloudpickle.dumps(spec.make), dict(env_vars), code
        self.started: Future[None] = self._track(self._actor.start.remote(*arguments, info))

    @property
    def placement_overdue(self) -> bool:
        return not self._placed.done() and clock.now() > self._placement_due

    def await_placement(self) -> GpuAssignment:
        options = self._options
        while not (self._placed.done() or self.placement_overdue):
            futures.wait([self._placed], _POLL_S)
            if lost := self._liveness.lost():
                raise lost
        if not self._placed.done():
            failure = Failure(
                "placement",
                f"Ray found no room for {self.name} in {options.timeout_s:g} s",
                role=self.name,
                evidence=f"it needs {amounts(options.cpus, options.gpus)} on one node\n"
                + describe(node_resources(free=False), node_resources(free=True)),
                fix="free some resources, use fewer workers, or raise cluster.start_timeout_s",
            )
            raise RunError(failure)
        info = self._placed.result()
        return GpuAssignment(self.name, info.place.node, info.gpus, min(options.gpus, 1))

    @property
    def place(self) -> NodeCores:
        place = self._placed.result().place
        offered = [n["Resources"] for n in ray.nodes() if n["NodeManagerHostname"] == place.node]
        cpus = sum(resources.get("CPU", 0) for resources in offered)
        return NodeCores(place.node, min(place.cores, int(cpus) or place.cores))

    def call(
        self, method: Callable[Concatenate[R, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        return self._call(method.__name__, args, kwargs)

    def side_channel(self, method: Callable[[R, Callable[[Any], Any]], Any]) -> SideChannel:
        return functools.partial(_call_concurrent, self._actor, method.__name__)

    def drain(self) -> Future[list[Any]]:
        direct = self._socket.request(None) if self._socket else None
        return self._follow(direct or self._actor.drain.remote().future())

    def status(self) -> WorkerStatus | None:
        if (info := self._info) is None:
            # Until it is overdue, the wait for a node counts as work under a deadline.
            waits = not self.placement_overdue
            return WorkerStatus(has_deadline=waits, memory=0, notices=self._report_wait())
        request, asked_at = self._status_request or (None, 0.0)
        if request is None or request.done():
            if request and not request.exception():
                self._statuses.append(request.result())
            if not (self.error or self._closed):
                self._status_request = self._track(self._actor.status.remote()), clock.now()
        elif clock.now() - asked_at > _SILENCE_S and not self._asking_node:
            self._asking_node = True
            threading.Thread(target=self._ask_node, args=[info], daemon=True).start()
        statuses = [self._statuses.pop(0) for _ in range(len(self._statuses))]
        notices = [notice for status in statuses for notice in status.notices]
        return replace(statuses[-1], notices=notices) if statuses else None

    def last_notices(self) -> list[str]:
        requests = [self._status_request[0]] if self._status_request else []
        if self._info and not (self.error or self._liveness.raylet_lost()):
            requests.append(self._actor.status.remote().future())
            futures.wait(requests, _NOTICES_TIMEOUT_S)
        answers = [asked.result() for asked in requests if asked.done() and not asked.exception()]
        return [notice for status in (*self._statuses, *answers) for notice in status.notices]

    def close(self) -> None:
        self._closed = True
        if self._liveness.raylet_lost():
            return  # Ray ends the actors of a driver whose node has died
        if self._info and not self._failed:
            with ignoring(TimeoutError, RunError, InputError, because="the actor is killed next"):
                self._call("close", (), {}).result(_CLOSE_TIMEOUT_S)
        if self._info:
            futures.wait([self._actor.shutdown.remote().future()], _CLOSE_TIMEOUT_S / 4)
        if not self._liveness.head_lost():  # it would block, and the actor ends with its raylet
            ray.kill(self._actor)

    def _report_wait(self) -> list[str]:
        options, now = self._options, clock.now()
        is_waiting = options.may_grow and not (self._placed.done() or self.placement_overdue)
        if not is_waiting or now - self._wait_reported_at < _REPORT_WAIT_EVERY_S:
            return []
        self._wait_reported_at = now
        return [
            f"{self.name} has waited {now - self._created_at:.0f} s for a node with "
            f"{amounts(options.cpus, options.gpus)} free, and waits up to {options.timeout_s:g} s "
            "(cluster.start_timeout_s); `ray status` shows what an autoscaler is doing about it"
        ]

    @property
    def _info(self) -> WorkerInfo | None:
        placed = self._placed
        return placed.result() if placed.done() and not placed.exception() else None

    def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if lost := self._liveness.raylet_lost():  # large arguments go through its object store
            refused: Future[Any] = Future()
            refused.set_exception(lost)
            return self._follow(refused)
        with self._sending:
            if method not in self._methods:  # named, so that Ray's own tools show the method
                self._methods[method] = self._actor.call.options(name=f"{self.name}.{method}")
            call = self._next_number, method, args, kwargs, self._spec.deadline_of(method)
            socket = self._socket if method in self._spec.frequent else None
            direct = socket.request(call) if socket else None
            sent = direct or self._methods[method].remote(*call).future()
            self._next_number += 1  # only now: the actor would wait for ever for an unsent call
        return self._follow(sent)

    def _connect(self, _: object) -> None:
        if (info := self._info) and info.socket:
            self._socket = SocketClient(info.socket, self._ask_for_error)

    def _ask_for_error(self) -> None:
        """Any call through Ray fails with the actor's error, and then so do those on the socket."""
        if not self._closed and ray.is_initialized():
            self._track(self._actor.drain.remote())

    def _ask_node(self, info: WorkerInfo) -> None:
        """Read the status from the node, as code that holds the GIL keeps the actor silent."""
        if status := _on_its_node(info, _read_status, _NODE_TIMEOUT_S):
            self._statuses.append(status)
        self._asking_node = False

    def _track(self, reference: Any) -> Future[Any]:
        return self._follow(reference.future())

    def _follow(self, from_ray: Future[Any]) -> Future[Any]:
        """Return a future that has the same result, or else the actor's first error."""
        result: Future[Any] = Future()
        with self._settling:
            if self.error:
                result.set_exception(self.error)
            else:
                self._open.add(result)
        from_ray.add_done_callback(functools.partial(self._on_done, result))
        return result

    def _on_done(self, result: Future[Any], from_ray: Future[Any]) -> None:
        error, value = from_ray.exception(), None
        if error is None:
            try:
                value = from_ray.result()
                value = value.unpack() if isinstance(value, Parcel) else value
            except Exception as unpickling:  # reported below, as any other error of a call
                error = unpickling
        with self._settling:
            is_first_error = error is not None and not self._failed
            self._failed |= is_first_error
            succeeded = error is None and result in self._open
            if succeeded:
                self._open.remove(result)
        if succeeded:
            result.set_result(value)
        elif is_first_error:
            threading.Thread(target=self._fail, args=[error], daemon=True).start()

    def _fail(self, error: BaseException) -> None:
        unexplained = Failure("unknown", f"{self.name} failed", self.name, cause=Cause.of(error))
        explained: WorkerError = RunError(unexplained)
        explained.__cause__ = error
        with ignoring(Exception, because="Ray's own error is reported instead"):
            if not self._closed:
                explained = self._liveness.lost() or to_run_error(self.name, self._info, error)
        with self._settling:
            self.error = explained
            if not self._closed:
                self._deaths.put(self)
            failed, self._open = self._open, set()
        for result in failed:
            result.set_exception(explained)


def _call_concurrent(actor: Any, method: str, function: Callable[[Any], Any]) -> Future[Any]:
    result: Future[Any] = actor.call_concurrent.remote(method, function).future()
    return result


def _on_its_node(info: WorkerInfo, read: Callable[[str], T], timeout_s: float) -> T | None:
    """Read from the folder of an actor's watchdog. Returns None if the node does not answer."""
    ask = functools.partial(on_node, info.node_id, read, info.watchdog_dir, timeout_s=timeout_s)
    return run_with_timeout(timeout_s, ask)


def _read_status(folder: str) -> WorkerStatus:
    return WatchdogDir(folder).status()


def to_run_error(name: str, info: WorkerInfo | None, error: BaseException) -> InputError | RunError:
    """Explain an actor's error. This may take seconds, as it may ask the actor's node."""
    if isinstance(failed := getattr(error, "cause", None), RoleError):
        original = None
        with ignoring(Exception, because="the error's class may not exist in the driver"):
            original = failed.original and pickle.loads(failed.original)
        failed.error.__cause__ = original or error
        return failed.error
    explained = RunError(_why_it_died(name, info, error))
    explained.__cause__ = error
    return explained


def _why_it_died(name: str, info: WorkerInfo | None, error: BaseException) -> Failure:
    if info is None:  # it died before it had a watchdog
        failure = diagnose_ray_error(error, _OFF_NODE)
        return replace(failure, summary=f"{name} did not start", role=name)
    node, from_ray = info.place.node, Cause(type(error).__name__, str(error).strip())
    plain = Failure("unknown", f"{name} (node {node}) died", name, node, cause=from_ray)
    if _NODE_LOST.search(from_ray.message):
        fix = "see the node's own record: a preemption, a reboot, a lost network, or raylet.out"
        return replace(plain, kind="node_lost", summary=f"{name} lost its node {node}", fix=fix)
    recorded = _on_its_node(info, _read_failure, DEADLINE_S)
    if _BY_RAY.search(from_ray.message):
        killed = replace(recorded or plain, kind="killed", cause=from_ray, evidence=None, fix=None)
        return advise(killed, _OFF_NODE)
    return recorded or replace(plain, evidence="its node did not report the cause in time")


def _read_failure(folder: str) -> Failure | None:
    return WatchdogDir(folder).read_failure(wait_s=DEADLINE_S - 1)
