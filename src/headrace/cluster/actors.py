"""Roles in Ray actors, as the driver sees them."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Generic

import cloudpickle
import ray

from headrace.cluster.shell import Shell
from headrace.cluster.worker import Place, R, T
from headrace.diagnose.failure import Cause, Failure, RunError
from headrace.errors import InputError

_CLOSE_TIMEOUT_S = 2
_SMALLEST_SHARE = 1e-4  # Ray's resolution


def cpus_per_actor(actors: int, gpus: float) -> float:
    """A CPU each, or an equal share where there are more actors than CPUs."""
    total = ray.cluster_resources()
    if gpus > total.get("GPU", 0) + 1e-9:
        raise InputError(
            f"gpus_per_worker asks for {gpus:g} GPU(s) in all, and Ray has "
            f"{total.get('GPU', 0):g}; lower it, or use fewer workers"
        )
    share = total.get("CPU", 0) / actors
    return 1.0 if share >= 1 or share == 0 else float(share // _SMALLEST_SHARE * _SMALLEST_SHARE)


class ActorWorker(Generic[R]):
    def __init__(
        self, name: str, make: Callable[[], R], *, cpus: float, gpus: float, log: Path
    ) -> None:
        self.name = name
        self._needs = f"{cpus:g} CPU" + (f" and {gpus:g} GPU" if gpus else "")
        self._node: str | None = None
        self._log: str | None = None
        self._numbers = itertools.count(1)
        self._sending = threading.Lock()
        shell: Any = ray.remote(Shell)
        self._actor = shell.options(num_cpus=cpus, num_gpus=gpus).remote(name, str(log))
        self._placed: Future[tuple[Place, str | None]] = self._watch(self._actor.place.remote())
        self._watch(self._actor.start.remote(cloudpickle.dumps(make)))

    def await_placement(self, timeout_s: float) -> None:
        try:
            place, self._log = self._placed.result(timeout_s)
        except TimeoutError:
            free = ray.available_resources()
            failure = Failure(
                "placement",
                f"Ray found no room for {self.name} in {timeout_s:g} s",
                role=self.name,
                evidence=f"it needs {self._needs} on one node; the cluster has "
                f"{free.get('CPU', 0):g} CPU and {free.get('GPU', 0):g} GPU free",
                fix="free some, use fewer workers, or raise cluster.start_timeout_s",
            )
            raise RunError(failure) from None
        self._node = place.node

    @property
    def place(self) -> Place:
        place, _ = self._placed.result()
        offered = [n["Resources"] for n in ray.nodes() if n["NodeManagerHostname"] == place.node]
        cpus = sum(resources.get("CPU", 0) for resources in offered)
        return Place(place.node, min(place.cores, int(cpus) or place.cores))

    def call(self, function: Callable[[R], T]) -> Future[T]:
        with self._sending:
            return self._watch(self._actor.call.remote(next(self._numbers), function))

    def drain(self) -> Future[list[Any]]:
        return self._watch(self._actor.drain.remote())

    def close(self) -> None:
        with contextlib.suppress(TimeoutError, RunError, InputError):
            self.call(lambda role: role.close()).result(_CLOSE_TIMEOUT_S)
        ray.kill(self._actor)

    def _watch(self, reference: Any) -> Future[Any]:
        """A future of the result, whose errors are Headrace's own."""
        outer: Future[Any] = Future()

        def settle(inner: Future[Any]) -> None:
            if (error := inner.exception()) is None:
                outer.set_result(inner.result())
            else:
                outer.set_exception(self._translate(error))

        reference.future().add_done_callback(settle)
        return outer

    def _translate(self, error: BaseException) -> BaseException:
        cause = getattr(error, "cause", None)
        if isinstance(cause, InputError | RunError):
            return cause
        failure = Failure(
            "worker_died",
            f"{self.name} (node {self._node}) died" if self._node else f"{self.name} did not start",
            role=self.name,
            node=self._node,
            cause=Cause(type(error).__name__, str(error)),
            log=self._log,
        )
        translated = RunError(failure)
        translated.__cause__ = error
        return translated
