"""The Ray actor that holds one worker.

One thread, named after the worker, owns the role. It runs the driver's calls in the order in which
they were made, and between them calls `advance` on a role that is `busy`. The actor's event loop
only queues calls and answers `status` and `drain`, so it stays responsive while the role is stuck.
"""

import asyncio
import bisect
import functools
import gc
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import ray

from headrace.diagnose.failure import RunError
from headrace.diagnose.nodes import log_folder
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.posix import prefer_huge_pages
from headrace.runtime.cpus import compute_cores
from headrace.runtime.gpus import own_uuids
from headrace.runtime.local_socket import SocketAddress, listen
from headrace.runtime.parcel import Parcel
from headrace.runtime.preload import gc_paused, import_ahead
from headrace.runtime.worker import NodeCores, WorkerError, role_error
from headrace.sandbox.code_upload import CodeBundle, unpacked
from headrace.watchdog import heartbeat
from headrace.watchdog.state import Deadline, WorkerStatus
from headrace.watchdog.watched import WatchedProcess

_DRAIN_WAIT_S = 5.0
_START_ATTEMPTS = 3


@dataclass(frozen=True)
class WorkerInfo:
    """Where an actor runs, and where its watchdog leaves the cause if it dies."""

    place: NodeCores
    node_id: str
    watchdog_dir: str
    gpus: tuple[str, ...]
    socket: SocketAddress | None = None


class RoleError(Exception):
    """Carries a role's error to the driver. The original goes as bytes, as it may not unpickle."""

    def __init__(self, error: WorkerError, original: bytes | None) -> None:
        super().__init__(error, original)
        self.error, self.original = error, original


class _Call(NamedTuple):
    number: int
    run: Callable[[], Any]
    deadline: Deadline
    result: Future[Any]


class _Finished:
    """What the role has finished, until the driver drains it. Any thread may use this."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._lock, self._is_closed = threading.Lock(), False
        self._waiting: Future[None] | None = None

    def put(self, items: list[Any]) -> None:
        with self._lock:
            self._items += items
            waiting, self._waiting = self._waiting, None
        if waiting:
            waiting.set_result(None)

    def close(self) -> None:
        """Have every `ready` end at once, since the role has failed."""
        self._is_closed = True
        self.put([])

    def ready(self) -> Future[None]:
        """Return a future that ends once there is something to take. It replaces an earlier one."""
        ready: Future[None] = Future()
        with self._lock:
            if self._items or self._is_closed:
                ready.set_result(None)
            else:
                self._waiting = ready
        return ready

    def take(self) -> list[Any]:
        with self._lock:
            items, self._items = self._items, []
        return items


class WorkerActor:
    """The class of every Headrace actor. `RemoteWorker` is the driver's handle on one."""

    def __init__(self, preload: str | None) -> None:
        prefer_huge_pages()
        self._preloading = threading.Thread(target=import_ahead, args=[preload], daemon=True)
        self._preloading.start()
        self._role: Any = None
        self._failed: RoleError | None = None
        self._log_since = 0
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._early: list[_Call] = []
        self._next_number = 0
        self._ordering = threading.Lock()
        self._finished = _Finished()

    async def open(
        self,
        name: str,
        log: Path,
        starting: Deadline,
        working: Deadline,
        gpus: float,
        listens: bool,
    ) -> WorkerInfo:
        """Become the actor of the worker `name`, under a watchdog."""
        self._name, self._starting, self._working = name, starting, working
        folder = log_folder() / "headrace" / f"{name}-{os.getpid()}"
        is_shared = log.parent.is_dir()  # the run directory may not be on this node
        self._process = WatchedProcess(name, folder, log if is_shared else folder / log.name)
        self._watched = self._process.watched()
        self._watched.__enter__()  # for as long as the process lives
        threading.Thread(target=self._serve, name=name, daemon=True).start()
        return WorkerInfo(
            place=NodeCores(socket.gethostname(), compute_cores()),
            node_id=ray.get_runtime_context().get_node_id(),
            watchdog_dir=str(self._process.directory.folder),
            gpus=own_uuids(gpus),
            socket=listen(self._answer) if listens else None,
        )

    async def start(
        self, pickled_factory: bytes, env_vars: dict[str, str], code: CodeBundle, _: WorkerInfo
    ) -> None:
        """Create the role. The last argument delays that until the driver can explain a death."""
        create = functools.partial(self._create, pickled_factory, env_vars, code)
        await asyncio.wrap_future(self._enqueue(_Call(0, create, self._starting, Future())))

    async def call(
        self, number: int, method: str, args: Any, kwargs: dict[str, Any], deadline: Deadline
    ) -> Any:
        return await asyncio.wrap_future(self._call(number, method, args, kwargs, deadline))

    async def call_concurrent(self, method: str, *args: Any) -> Any:
        """Run a method on another thread, without waiting for the role's own."""
        try:
            return await asyncio.to_thread(getattr(self._role, method), *args)
        except Exception as error:
            deadline = replace(self._working, name="answering the learner")
            explained = await asyncio.to_thread(self._explain, error, deadline)
            self._failed = self._failed or RoleError(explained, _pickled(error))
            raise self._failed from None

    async def drain(self) -> Parcel:
        await asyncio.wait([asyncio.wrap_future(self._finished.ready())], timeout=_DRAIN_WAIT_S)
        if self._failed:
            raise self._failed
        return Parcel.of(self._finished.take())

    async def status(self) -> WorkerStatus:
        if self._failed:
            raise self._failed
        return self._process.directory.status()

    async def shutdown(self) -> None:
        self._process.close()

    def _answer(self, request: tuple[Any, ...] | None) -> Future[Any]:
        """Answer a request from the socket: the arguments of `call`, or None for `drain`."""
        if request:
            return self._call(*request)
        drained: Future[Any] = Future()

        def hand_over(_: object) -> None:
            if self._failed:
                drained.set_exception(self._failed)
            else:
                drained.set_result(self._finished.take())

        self._finished.ready().add_done_callback(hand_over)
        return drained

    def _call(
        self, number: int, method: str, args: Any, kwargs: dict[str, Any], deadline: Deadline
    ) -> Future[Any]:
        def run() -> Any:
            return getattr(self._role, method)(*args, **kwargs)

        return self._enqueue(_Call(number, run, deadline, Future()))

    def _enqueue(self, call: _Call) -> Future[Any]:
        """Restore the order of the calls, which Ray does not keep for an asynchronous actor.

        A number comes twice if the driver was interrupted just after it sent a call.
        """
        with self._ordering:
            bisect.insort(self._early, call, key=lambda early: early.number)
            while self._early and self._early[0].number <= self._next_number:
                self._next_number = max(self._next_number, self._early[0].number + 1)
                self._calls.put(self._early.pop(0))
        return call.result

    def _create(self, pickled_factory: bytes, env_vars: dict[str, str], code: CodeBundle) -> None:
        self._preloading.join()
        os.environ.update(env_vars)
        self._code = unpacked(code, self._process.directory.folder / "code")
        self._code.__enter__()
        for attempts_left in reversed(range(_START_ATTEMPTS)):
            try:
                # Unpickled here, so that an import error is reported like any other.
                with gc_paused():
                    factory = cloudpickle.loads(pickled_factory)
                self._process.flush()  # the watchdog needs the settings' secrets before a crash
                # Each full collection would spend 0.3 s on what torch and transformers imported.
                # The role is built afterwards, so that all of its memory can still be freed.
                gc.freeze()
                self._role = factory()
                return
            except Exception as error:
                failed = self._explain(error, self._starting)
                port_was_taken = isinstance(failed, RunError) and failed.failure.kind == "port"
                if not (port_was_taken and attempts_left):
                    raise RoleError(failed, _pickled(error)) from None
            heartbeat.notify(f"{self._name} found its port taken, and starts again")
            self._log_since = self._process.log.stat().st_size

    def _serve(self) -> None:
        heartbeat.own_deadlines()
        producing = False
        while True:
            if producing and self._calls.empty():
                call = _Call(-1, self._produce, self._working, Future())
            else:
                call = self._calls.get()
            producing = self._run(call)
            del call  # its arguments may pin a model's weights in the object store

    def _run(self, call: _Call) -> bool:
        """Run one call, and return whether the role then has work of its own."""
        if not self._failed:
            try:
                with heartbeat.deadline(call.deadline, is_progress=call.number >= 0):
                    value = call.run()
                    producing = getattr(self._role, "busy", False)
                call.result.set_result(value)
                return producing
            except RoleError as error:
                self._failed = error
            except BaseException as error:  # sys.exit would end this thread alone, and silently
                self._failed = RoleError(self._explain(error, call.deadline), _pickled(error))
            self._finished.close()
        call.result.set_exception(self._failed)
        return False

    def _produce(self) -> None:
        while self._role.busy and self._calls.empty():
            if items := self._role.advance():
                self._finished.put(items)

    def _explain(self, error: BaseException, deadline: Deadline) -> WorkerError:
        heartbeat.beat()
        explained = role_error(self._name, deadline, error, self._process.log, self._log_since)
        with ignoring(OSError, because="the log's disk may be full"):
            traceback.print_exception(error)
        return explained


def _pickled(error: BaseException) -> bytes | None:
    if not isinstance(error, InputError | RunError):
        with ignoring(Exception, because="the failure record describes the error anyway"):
            return bytes(cloudpickle.dumps(error))
    return None
