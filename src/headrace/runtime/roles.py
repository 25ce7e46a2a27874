"""The roles of a run: how many workers each has, and what each worker needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from headrace.config import Config

ROLLOUT, EVAL, LEARNER, TEACHER = "rollout", "eval", "learner", "teacher"


@dataclass(frozen=True)
class RoleSpec:
    """A set of identical workers, such as the rollout workers or the learner's ranks."""

    name: str
    count: int
    """The number of Ray actors. With 0, one worker runs in the driver instead."""
    gpus: float
    """The GPUs that each worker uses."""
    section: str
    """The section of the settings that holds the role's `gpus_per_worker`."""
    colocated: bool = False
    """Whether the role takes turns on one GPU with the other colocated role."""
    factory: Callable[..., Any] | None = None
    """Creates a worker in its own process, so it must be picklable. Unset during preflight."""
    has_short_steps: bool = False
    """Whether a step may take only milliseconds, so that the cost of a call through Ray matters."""

    @property
    def workers(self) -> list[str]:
        """The name of each worker, in messages and in the names of log files."""
        return [f"{self.name}-{index}" for index in range(max(self.count, 1))]

    @property
    def reserved_gpus(self) -> float:
        """The GPUs to ask Ray for. Two colocated roles reserve half of their GPU each."""
        return self.gpus / 2 if self.colocated else self.gpus


def plan_roles(config: Config) -> list[RoleSpec]:
    """List the roles that the settings ask for. This needs no torch, so preflight can use it."""
    rollout, learner = config.rollout, config.learner
    roles = [
        RoleSpec(ROLLOUT, rollout.workers, rollout.gpus_per_worker, "rollout", rollout.colocate),
        RoleSpec(LEARNER, learner.workers, learner.gpus_per_worker, "learner", rollout.colocate),
    ]
    if config.evaluators:
        roles.insert(1, RoleSpec(EVAL, config.evaluators, rollout.gpus_per_worker, "rollout"))
    if (teacher := config.teacher).workers:
        roles.append(RoleSpec(TEACHER, teacher.workers, teacher.gpus_per_worker, "teacher"))
    return roles


def with_factories(config: Config, **factories: Callable[..., Any]) -> list[RoleSpec]:
    """Complete the planned roles with a workload's factories, which are given by section."""
    return [replace(role, factory=factories[role.section]) for role in plan_roles(config)]
