"""Starting an embedded Ray that listens on loopback only, or attaching to a running cluster."""

import ipaddress
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from headrace.checks.check import Check
from headrace.core.signals import interrupts_deferred
from headrace.diagnose.ray_internals import (
    RayChangedError,
    printing_through,
    running_ray,
    starting_locally,
)
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.runtime.cpus import cpu_limit
from headrace.runtime.liveness import RECONNECT_TIMEOUT
from headrace.text import release

_EMBEDDED_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind to loopback on any system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    # Ray frees once a second, so each version of the weights would fault in new shared memory.
    "RAY_free_objects_period_milliseconds": "0",
}
# By default, Ray ends a process 60 s after it loses the head, which may be in the middle of a save.
_OUTLIVE_THE_HEAD = {RECONNECT_TIMEOUT: str(24 * 3600)}
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OLDEST_PRIVATE_RAY = (2, 61)
_CONNECT_TIMEOUT_S = 5
_LONGEST_SOCKET = "/ray/session_2026-01-01_00-00-00_000000_0000000/sockets/plasma_store"
_LONGEST_TEMP_FOLDER = 107 - len(_LONGEST_SOCKET)


@contextmanager
def ray_session(address: str | None = None, **embedded_options: Any) -> Iterator[None]:
    """Connect to Ray for the block. A Ray that the caller started is used, and left running."""
    if running_ray():
        yield
        return
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(_environment(_EMBEDDED_ENV))
        import ray

        stack.enter_context(printing_through(_to_log))
        with _own_sigterm_handler(), _environment(_OUTLIVE_THE_HEAD):
            if address is None:
                _start_embedded(embedded_options, stack)
            else:
                stack.callback(ray.shutdown)
                _attach(address)
        yield


def _start_embedded(options: dict[str, Any], stack: ExitStack) -> None:
    import ray

    yourself = "or start Ray yourself and set cluster.address"
    if release(ray.__version__) < _OLDEST_PRIVATE_RAY and set(psutil.net_if_addrs()) != {"lo"}:
        raise InputError(
            f"Ray {ray.__version__} may listen on every interface, with no token; upgrade to "
            f"2.61 or later, {yourself}"
        )
    options = {"num_cpus": cpu_limit(), "include_dashboard": False} | _QUIET | options
    if folder := _shorter_temp_folder():
        stack.enter_context(_environment({"RAY_TMPDIR": folder}))

    # Even with the dashboard and usage statistics off, Ray starts an API server that asks the
    # cloud metadata service where it is, unless a file in its home folder tells it.
    def quietly(start_api_server: Callable[[], None]) -> None:
        if options["include_dashboard"]:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-home-"))
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            token = os.environ.get("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray/auth_token"))
            with _environment({"HOME": home, "RAY_AUTH_TOKEN_PATH": token}):
                start_api_server()

    try:
        with starting_locally(quietly), _ending_its_processes(stack):
            if not ipaddress.ip_address(address := ray.util.get_node_ip_address()).is_loopback:
                raise RayChangedError(f"it would listen on {address}")
            stack.callback(ray.shutdown)
            # An exception while Ray makes its client of the GCS can deadlock that one's destructor.
            with interrupts_deferred():
                ray.init(address="local", **options)
    except RayChangedError as error:
        raise InputError(
            f"Headrace cannot keep Ray {ray.__version__} to this machine ({error}), so it does not "
            f"start it; install Ray 2.61 or a newer Headrace, {yourself}"
        ) from None


@contextmanager
def _ending_its_processes(stack: ExitStack) -> Iterator[None]:
    """Have `stack` kill what is left of the Ray processes that the block starts.

    `ray.shutdown` knows nothing of a start that was interrupted, and leaves the raylet's agents to
    notice its death, which takes them up to a minute, or for ever without the head.
    """
    import ray

    started: list[psutil.Process] = []
    stack.callback(_kill, started)
    before, package = psutil.Process().children(), str(Path(ray.__file__).parent)
    try:
        yield
    finally:
        for child in psutil.Process().children():
            with ignoring(psutil.Error, because="it has ended already"):
                if child not in before and any(package in word for word in child.cmdline()):
                    started += [child, *child.children(recursive=True)]


def _kill(processes: list[psutil.Process]) -> None:
    """Kill these processes and their descendants."""
    for process in processes:
        with ignoring(psutil.Error, because="it has ended already"):
            children = process.children()  # listed first, as its death gives them another parent
            process.kill()
            _kill(children)


def check_temp_folder() -> Check:
    name = "RAY_TMPDIR" if os.environ.get("RAY_TMPDIR") else "TMPDIR"
    if not _is_too_long(folder := os.environ.get(name, "")):
        return Check("temp_folder", "ok", "its path is short enough for Ray's sockets")
    found = (
        f"{name} has {len(os.fsencode(folder))} characters, and Ray's sockets fit under at most "
        f"{_LONGEST_TEMP_FOLDER}"
    )
    if name == "RAY_TMPDIR":
        return Check("temp_folder", "fail", found, "set it to a shorter folder, such as /tmp")
    return Check(
        "temp_folder", "warn", found, "Headrace uses /tmp; for your own Ray, set RAY_TMPDIR=/tmp"
    )


def _shorter_temp_folder() -> str | None:
    check = check_temp_folder()
    if check.status == "fail":
        raise InputError(f"{check.found}; {check.fix}")
    return "/tmp" if check.status == "warn" else None


def _is_too_long(folder: str) -> bool:
    """Ray's sockets lie deep in its temp folder, and a socket's path has a limit."""
    return sys.platform != "win32" and len(os.fsencode(folder)) > _LONGEST_TEMP_FOLDER


def _to_log(lines: list[str]) -> None:
    """Send Ray's guesses about a dead worker to the run's log, and not to the user's stdout."""
    with ignoring(OSError, because="the log's disk may be full"):
        os.write(2, "".join(f"{line}\n" for line in lines).encode(errors="replace"))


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
    except ray.exceptions.RuntimeEnvSetupError as error:
        raise InputError(
            f"Ray could not send this job's files to the cluster: {error}\n"
            "Under `uv run`, Ray uploads the working directory: name `runs/` and other large "
            "folders in a .rayignore file there. If every node has Headrace installed, set "
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 instead."
        ) from None
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        source = "RAY_ADDRESS" if address == os.environ.get("RAY_ADDRESS") else "cluster.address"
        raise InputError(
            f"{source}: cannot attach to Ray at {address}: {error}\n"
            "Set cluster.address=local to start Ray on this machine."
        ) from None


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
