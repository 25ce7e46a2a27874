"""Starting an embedded Ray that keeps to this machine, or attaching to another."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from headrace.cluster.cpus import cpu_limit
from headrace.errors import InputError

_EMBEDDED_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind to loopback on any system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_CONNECT_TIMEOUT_S = 5


@contextmanager
def ray_session(address: str | None = None, **embedded_options: Any) -> Iterator[None]:
    """Be connected to Ray. A Ray that the caller started is used, and left running."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(_environment(_EMBEDDED_ENV))
        import ray

        stack.callback(ray.shutdown)
        with _own_sigterm_handler():
            if address is None:
                _start_embedded(embedded_options)
            else:
                _attach(address)
        yield


def _start_embedded(options: dict[str, Any]) -> None:
    import ray
    from ray._private import node, ray_constants

    with (
        # Ray reads the loopback variable when it is imported, which the caller may have done.
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, Ray starts an API server whose only
        # work is to ask the cloud metadata service where it is. No option prevents that.
        _replaced(node.Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        defaults: dict[str, Any] = {"num_cpus": cpu_limit(), "include_dashboard": False}
        ray.init(address="local", **(defaults | _QUIET | options))


def _attach(address: str) -> None:
    import ray

    try:
        if address != "auto":
            # Ray retries an address where nothing listens for many minutes.
            url = urlsplit(address if "//" in address else f"//{address}")
            if url.port is None or url.scheme:
                raise ValueError("write it as auto, or as the head node's host:port")
            socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_S).close()
        ray.init(address=address, **_QUIET)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"cluster.address: cannot attach to Ray at {address}: {error}\n"
            "Leave cluster.address unset to start Ray on this machine."
        ) from None


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    # If a Ray release renames it, this raises, and Ray is not started.
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    original = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(original)


@contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """`ray.init` takes SIGTERM over; give it back to a caller that was handling it."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
