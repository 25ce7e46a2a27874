"""Whether Ray is running, and every use of a name that Ray does not promise to keep.

No other module touches Ray's private names. If a release lacks one, its feature is lost with a
warning. The exception is a name that keeps an embedded Ray on this machine: without it, Ray is not
started. This module is in `diagnose` because it is sent to nodes that lack Headrace.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

_CHANGED = AttributeError, ImportError, KeyError, TypeError


class RayChangedError(Exception):
    """This release of Ray lacks a name that Headrace cannot do without."""


class RayProcess(NamedTuple):
    """One of Ray's worker processes."""

    name: str
    pid: int
    node_id: str


def running_ray() -> Any:
    """Return the `ray` module if this process is part of a running Ray, and otherwise None.

    This never imports Ray. A Ray Client is not part of the cluster that it talks to.
    """
    ray = sys.modules.get("ray")
    # Another thread may be halfway through importing Ray.
    is_up = getattr(ray, "is_initialized", lambda: False)
    return ray if is_up() and not is_ray_client() else None


def is_ray_client() -> bool:
    client = getattr(sys.modules.get("ray.util.client"), "ray", None)
    return client is not None and bool(client.is_connected())


def in_ray_worker() -> bool:
    """Whether this is a task or an actor, and not a driver."""
    if ray := running_ray():
        with _optional("tell a worker from a driver"):
            return bool(ray._private.worker.global_worker.mode == ray.WORKER_MODE)
    return False


def started_by_this_process() -> bool:
    """Whether `ray.init` started the Ray that it is connected to."""
    with _optional("tell whether more nodes may join"):
        node = _private("worker")._global_node
        return bool(node and node.head)
    return False


def log_folder() -> Path | None:
    with _optional("find Ray's logs"):
        return Path(_private("worker")._global_node.get_logs_dir_path())
    return None


def free_resources() -> dict[str, dict[str, float]] | None:
    """Return each node's unused resources, by the node's id."""
    with _optional("tell how much of each node is in use"):
        return dict(_private("state").available_resources_per_node())
    return None


def requires_token() -> bool:
    with _optional("ask Ray whether it requires a token"):
        return bool(_private("authentication.authentication_utils").is_token_auth_enabled())
    return os.environ.get("RAY_AUTH_MODE", "").lower() == "token"


def actor_process(actor_id: str) -> RayProcess | None:
    with _optional("find the log of a dead actor"):
        if (actor := _private("state").actors(actor_id)) and actor["Pid"]:
            return RayProcess(actor["ActorClassName"], actor["Pid"], actor["Address"]["NodeID"])
    return None


def failed_workers(since: float) -> list[RayProcess]:
    """List the workers that have exited with an error since that time, latest first."""
    with _optional("find the log of a dead worker"):
        common, gcs = (import_module(f"ray.core.generated.{n}_pb2") for n in ("common", "gcs"))
        import_module("ray").nodes()  # This connects the accessor.
        state = _private("state").state
        accessor = getattr(state, "_global_state_accessor", None) or state.global_state_accessor
        workers = map(gcs.WorkerTableData.FromString, accessor.get_worker_table())
        failed = common.SYSTEM_ERROR, common.USER_ERROR
        dead = [
            w
            for w in workers
            if not w.is_alive and w.exit_type in failed and w.end_time_ms > 1000 * since
        ]
        dead.sort(key=lambda worker: worker.end_time_ms, reverse=True)
        return [RayProcess("a worker", w.pid, w.worker_address.node_id.hex()) for w in dead]
    return []


@contextmanager
def printing_through(write: Callable[[list[str]], None]) -> Iterator[None]:
    """Give `write` the lines that Ray would print on the driver's stdout."""

    def to_stream(message: dict[str, Any], *_: Any, **__: Any) -> None:
        write(message["lines"])

    with ExitStack() as stack:
        with _optional("keep Ray's messages off the terminal"):
            stack.enter_context(_replaced(_private("worker"), "print_to_stdstream", to_stream))
        yield


@contextmanager
def starting_locally(around_api_server: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """Make a `ray.init` in the block bind to loopback, and upload nothing.

    `around_api_server` is given the function that starts Ray's API server, and need not call it.
    Ray reads the variables for the other two choices on import, which the caller may have done.
    """
    with ExitStack() as stack:
        try:
            constants, node = _private("ray_constants"), _private("node").Node
            start = node.start_api_server

            def start_api_server(*arguments: Any, **named: Any) -> None:
                around_api_server(lambda: start(*arguments, **named))

            stack.enter_context(_replaced(constants, "ENABLE_RAY_CLUSTER", False))
            stack.enter_context(_replaced(node, "start_api_server", start_api_server))
        except _CHANGED as error:
            raise RayChangedError(str(error)) from error
        with _optional("stop Ray from uploading the working directory under `uv run`"):
            stack.enter_context(_replaced(constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # It only copies the workers' output to the driver, which Headrace turns off.
        with _optional("leave out Ray's log monitor, which slows its start"):
            stack.enter_context(_replaced(node, "start_log_monitor", lambda _: None))
        # A closed terminal signals the driver's whole process group, and actors must live to save.
        # Only on Linux do Ray's processes end with the driver without being in its group.
        if sys.platform == "linux":
            with _optional("keep Ray alive through a signal to the run's process group"):
                services = _private("services")
                apart = partial(services.ConsolePopen, process_group=0)
                stack.enter_context(_replaced(services, "ConsolePopen", apart))
        yield


def _private(module: str) -> Any:
    return import_module(f"ray._private.{module}")


@contextmanager
def _optional(feature: str) -> Iterator[None]:
    try:
        yield
    except _CHANGED as error:
        version = getattr(sys.modules.get("ray"), "__version__", "")
        message = f"Headrace cannot {feature} with Ray {version}, and goes on without that: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
