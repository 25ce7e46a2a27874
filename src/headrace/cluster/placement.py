"""What each actor asks Ray for, on its own or inside a Tune trial's placement group."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from headrace.config import Config
from headrace.errors import InputError

_SMALLEST_SHARE = 1e-4  # Ray's resolution
_own_group: ContextVar[Any] = ContextVar("own_group", default=None)


@dataclass(frozen=True)
class Claim:
    cpus: float
    gpus: float
    strategy: Any = None


def claims(config: Config) -> dict[str, Claim]:
    """By the actor's name."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    gpus = _actor_gpus(config)
    if (group := _own_group.get()) is None:
        cpus = _cpu_share(len(gpus), sum(gpus.values()))
        return {name: Claim(cpus, own) for name, own in gpus.items()}
    return {
        name: Claim(
            group.bundle_specs[index]["CPU"], own, PlacementGroupSchedulingStrategy(group, index)
        )
        for index, (name, own) in enumerate(gpus.items(), 1)
    }


def trial_bundles(config: Config) -> list[dict[str, float]]:
    """The trial's own process, which holds the local roles, then one for each actor."""
    local = max(
        role.gpus_per_worker * (not role.workers) for role in (config.rollout, config.learner)
    )
    gpus = [local, *_actor_gpus(config).values()]
    cpus = _cpu_share(len(gpus), sum(gpus))
    return [{"CPU": cpus, "GPU": own} for own in gpus]


@contextmanager
def in_own_bundles() -> Iterator[None]:
    """Within a trial that reserved `trial_bundles`."""
    from ray.util import get_current_placement_group

    token = _own_group.set(get_current_placement_group())
    try:
        yield
    finally:
        _own_group.reset(token)


def reserved_cores() -> int | None:
    """A trial's share, which keeps it off the cores of the trials beside it."""
    group = _own_group.get()
    return group and math.ceil(sum(bundle["CPU"] for bundle in group.bundle_specs) - 0.01)


def _actor_gpus(config: Config) -> dict[str, float]:
    rollout, learner = config.rollout, config.learner
    return {
        f"{role}-{index}": gpus
        for role, count, gpus in [
            ("rollout", rollout.workers, rollout.gpus_per_worker),
            ("eval", config.evaluators, rollout.gpus_per_worker),
            ("learner", learner.workers, learner.gpus_per_worker),
        ]
        for index in range(count)
    }


def _cpu_share(processes: int, gpus: float) -> float:
    """A CPU each, or an equal share where there are more processes than CPUs."""
    import ray

    total = ray.cluster_resources()
    if gpus > total.get("GPU", 0) + 1e-9:
        raise InputError(
            f"gpus_per_worker asks for {gpus:g} GPU(s) in all, and Ray has "
            f"{total.get('GPU', 0):g}; lower it, or use fewer workers"
        )
    share = total.get("CPU", 0) / processes
    return 1.0 if share >= 1 or share == 0 else float(share // _SMALLEST_SHARE * _SMALLEST_SHARE)
