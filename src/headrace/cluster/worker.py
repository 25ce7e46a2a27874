"""A role behind a handle that is the same wherever the role runs."""

import socket
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from headrace.cluster.cpus import compute_cores
from headrace.diagnose.failure import Cause, Failure, RunError
from headrace.errors import InputError


class Role(Protocol):
    def close(self) -> None: ...


@runtime_checkable
class Producer(Protocol):
    """A role that has work of its own to do between calls."""

    @property
    def busy(self) -> bool: ...

    def advance(self) -> list[Any]:
        """Do a moment's work, and return whatever that finished."""


R = TypeVar("R", bound=Role)
R_co = TypeVar("R_co", bound=Role, covariant=True)
T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    node: str
    cores: int


class Worker(Protocol[R_co]):
    name: str

    @property
    def place(self) -> Place: ...

    def call(self, function: Callable[[R_co], T]) -> Future[T]:
        """Apply `function` to the role. Calls run one at a time, in the order made."""

    def drain(self) -> Future[list[Any]]:
        """What a `Producer` has finished; may be nothing. Fails if any call has failed."""

    def close(self) -> None: ...


def role_error(name: str, error: Exception, log: str | None = None) -> InputError | RunError:
    """The error to report for an exception inside a role."""
    if isinstance(error, InputError | RunError):
        return error
    node = socket.gethostname()
    summary = f"{name} (node {node}) failed"
    return RunError(Failure("exception", summary, name, node, cause=Cause.of(error), log=log))


class LocalWorker(Generic[R]):
    """Runs a role on the calling thread, so it works only while it is called or drained."""

    def __init__(self, name: str, make: Callable[[], R]) -> None:
        self.name = name
        self.place = Place(socket.gethostname(), compute_cores())
        self._role = self._guarded(make).result()

    def call(self, function: Callable[[R], T]) -> Future[T]:
        return self._guarded(lambda: function(self._role))

    def drain(self) -> Future[list[Any]]:
        assert isinstance(self._role, Producer)
        return self._guarded(self._role.advance)

    def close(self) -> None:
        self._role.close()
        del self._role

    def _guarded(self, function: Callable[[], T]) -> Future[T]:
        done: Future[T] = Future()
        try:
            done.set_result(function())
        except (InputError, RunError):
            raise
        except Exception as error:
            raise role_error(self.name, error) from error
        return done
