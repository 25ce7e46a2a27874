"""The inside of an actor: one thread that owns the role, and the calls that reach it."""

import asyncio
import contextlib
import faulthandler
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import cloudpickle

from headrace.cluster.cpus import compute_cores
from headrace.cluster.worker import Place, Producer, role_error
from headrace.posix import prefer_huge_pages

_DRAIN_WAIT_S = 5.0

_Call = tuple[Callable[[Any], Any], Future[Any]]


class Shell:
    def __init__(self, name: str, log: str) -> None:
        self._name = name
        # A node that does not share the run directory keeps the output in Ray's own logs.
        self._log = log if Path(log).parent.is_dir() else None
        if self._log:
            with Path(log).open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        faulthandler.enable(2)
        prefer_huge_pages()
        self._role: Any = None
        self._error: Exception | None = None
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._early: dict[int, _Call] = {}
        self._next_number = 0
        self._finished: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    async def place(self) -> tuple[Place, str | None]:
        return Place(socket.gethostname(), compute_cores()), self._log

    async def start(self, pickled_factory: bytes) -> None:
        def build(_: None) -> None:
            # Unpickled here, so that an import error is reported like any other.
            self._role = cloudpickle.loads(pickled_factory)()

        await self.call(0, build)

    async def call(self, number: int, function: Callable[[Any], Any]) -> Any:
        result: Future[Any] = Future()
        # Ray does not keep an asynchronous actor's calls in order.
        self._early[number] = (function, result)
        while self._next_number in self._early:
            self._calls.put(self._early.pop(self._next_number))
            self._next_number += 1
        return await asyncio.wrap_future(result)

    async def drain(self) -> list[Any]:
        items: list[Any] = []
        with contextlib.suppress(queue.Empty):
            items += await asyncio.to_thread(self._finished.get, timeout=_DRAIN_WAIT_S)
            while True:
                items += self._finished.get_nowait()
        if self._error:
            raise self._error
        return items

    def _serve(self) -> None:
        producing = False
        while True:
            result: Future[Any] = Future()
            try:
                if producing and self._calls.empty():
                    if items := self._role.advance():
                        self._finished.put(items)
                else:
                    function, result = self._calls.get()
                    if self._error:
                        result.set_exception(self._error)
                        continue
                    result.set_result(function(self._role))
                    del function  # its arguments may pin a model's weights in the object store
                producing = isinstance(self._role, Producer) and self._role.busy
            except Exception as error:
                traceback.print_exc()
                sys.stderr.flush()
                producing = False
                self._error = role_error(self._name, error, self._log)
                result.set_exception(self._error)
                self._finished.put([])
