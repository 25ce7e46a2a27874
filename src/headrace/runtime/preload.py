"""Starting actors ahead of the slow checks, so that they import libraries while the driver does."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headrace.config import Config
from headrace.log import ignoring
from headrace.runtime.cpus import cpu_limit
from headrace.runtime.placement import ActorOptions, node_resources, resource_requests


@contextmanager
def gc_paused() -> Iterator[None]:
    """Importing torch and transformers makes little garbage, and a quarter of its time is GC."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def import_ahead(module: str | None) -> None:
    """Import a module before it is needed."""
    if module:
        with gc_paused(), ignoring(Exception, because="its first use will meet the same error"):
            importlib.import_module(module)


def new_actor(options: ActorOptions, preload: str | None = None) -> Any:
    """Create a `WorkerActor` that has no worker yet. It first imports the module `preload`."""
    import ray

    from headrace.runtime.actor import WorkerActor

    actor_class: Any = ray.remote(WorkerActor)
    return actor_class.options(
        num_cpus=options.cpus, num_gpus=options.gpus, scheduling_strategy=options.strategy
    ).remote(preload)


def preloaded_actors(config: Config, module: str) -> dict[str, Any]:
    """Return the first actors of a job that needs no placement group, by their workers' names."""
    requests = resource_requests(config, node_resources(free=False))
    return {
        request.name: new_actor(ActorOptions(request.cpus, request.gpus, 0), module)
        for request in requests[: max(cpu_limit() - 1, 1)]  # the driver needs a core too
    }
