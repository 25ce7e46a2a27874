"""A Unix socket from the driver to an actor on its own node, for calls that are made at every step.

A call through Ray costs each side over a millisecond, and a small network's whole step takes
twenty. The socket carries only requests and their results. Ray still starts the actor, reports its
errors and its death, and carries any call that the socket cannot.

Each end has a thread that reads and one that writes, so a stopped process never blocks the other.
"""

import functools
import io
import itertools
import pickle
import queue
import secrets
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any, NamedTuple, NoReturn

import ray

from headrace.log import ignoring

_BROKEN = OSError, EOFError, AuthenticationError


class SocketAddress(NamedTuple):
    """Where an actor listens, and the key that a client must hold."""

    name: str
    key: bytes


def listen(answer: Callable[[Any], Future[Any]]) -> SocketAddress | None:
    """Serve one client in the background. Only Linux has sockets that leave no file behind."""
    if sys.platform != "linux":
        return None
    address = SocketAddress(f"\0headrace-{secrets.token_hex(16)}", secrets.token_bytes(32))
    listener = Listener(address.name, "AF_UNIX", authkey=address.key)

    def serve() -> None:
        with ignoring(*_BROKEN, because="the driver then calls through Ray, or has ended"):
            with listener:
                connection = listener.accept()
            outgoing = _start_writer(connection)

            def reply(number: int, result: Future[Any]) -> None:
                message = None if result.exception() else (number, result.result())
                outgoing.put(pickle.dumps(message))

            while True:
                number, request = connection.recv()
                answer(request).add_done_callback(functools.partial(reply, number))

    threading.Thread(target=serve, name="socket", daemon=True).start()
    return address


class SocketClient:
    """The driver's end. If a request fails or the actor dies, it only calls `ask_ray`."""

    def __init__(self, address: SocketAddress, ask_ray: Callable[[], Any]) -> None:
        self._outgoing: queue.SimpleQueue[bytes] | None = None
        self._open: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        arguments = address, ask_ray
        threading.Thread(target=self._read, args=arguments, name="socket", daemon=True).start()

    def request(self, request: Any) -> Future[Any] | None:
        """Send a request. Returns None if it must go through Ray instead."""
        if not (outgoing := self._outgoing):
            return None
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {ray.ObjectRef: _refuse}
        try:
            pickler.dump((number := next(self._numbers), request))
        except _HoldsReferenceError:
            return None
        result = self._open[number] = Future[Any]()
        outgoing.put(file.getvalue())
        return result

    def _read(self, address: SocketAddress, ask_ray: Callable[[], Any]) -> None:
        with ignoring(*_BROKEN, because="the actor is on another node, or has ended"):
            connection = Client(address.name, "AF_UNIX", address.key)
            self._outgoing = outgoing = _start_writer(connection)
            try:
                while reply := connection.recv():
                    self._open.pop(reply[0]).set_result(reply[1])
            finally:
                self._outgoing = None
                outgoing.put(b"")
                ask_ray()


class _HoldsReferenceError(Exception):
    """Ray keeps an object only for the references that it has itself carried."""


def _refuse(_: object) -> NoReturn:
    raise _HoldsReferenceError


def _start_writer(connection: Any) -> queue.SimpleQueue[bytes]:
    """Return a queue of messages to send. An empty one closes the connection."""
    outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def write() -> None:
        with ignoring(OSError, because="the reading thread notices that the other end has gone"):
            while message := outgoing.get():
                connection.send_bytes(message)
            connection.close()

    threading.Thread(target=write, name="socket writer", daemon=True).start()
    return outgoing
