"""Starting a run's workers, each on the right device, and stopping them."""

import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from headrace.checkpoint.manifest import Checkpoint
from headrace.checkpoint.rundir import next_file
from headrace.loop.context import RunContext
from headrace.loop.hosts import RoleHost, ScorerHost, TimedLearner, TimedRollout
from headrace.runtime import gpus
from headrace.runtime.address import FIXED_TIMEOUT_S
from headrace.runtime.distributed import ProcessGroup, Rendezvous, open_rendezvous
from headrace.runtime.gpus import GpuAssignment
from headrace.runtime.liveness import RayLiveness
from headrace.runtime.placement import actor_options, local_gpus
from headrace.runtime.roles import EVAL, LEARNER, ROLLOUT, TEACHER, RoleSpec
from headrace.runtime.worker import Deaths, LocalWorker, Worker, WorkerSpec

_AT_EVERY_STEP = TimedRollout.load_weights.__name__, TimedRollout.submit.__name__


class WorkerLauncher:
    """Creates the workers of a workload's roles. `stack` stops them."""

    def __init__(
        self,
        context: RunContext,
        start: Checkpoint | None,
        stack: ExitStack,
        preloaded: dict[str, Any] | None = None,
    ) -> None:
        """Actors that were started in advance are taken out of `preloaded`."""
        self._preloaded = preloaded or {}
        self.roles = {name: role for role in context.workload.roles() for name in role.workers}
        """Each worker's role, by the worker's name."""
        self.deaths = Deaths()
        self._context, self._start, self._stack = context, start, stack
        self._actors = context.watchdog.monitor.workers
        """The live actors. The monitor polls this list."""
        self._rendezvous: Rendezvous | None = None
        config = context.config
        self.liveness = stack.enter_context(closing(RayLiveness(watch=config.has_actors)))
        if lost := self.liveness.lost():
            raise lost
        self._options = actor_options(config, stack) if config.has_actors else {}
        if config.learner.workers > 1:
            self._rendezvous = open_rendezvous(config.learner.gpus_per_worker, stack)
        stack.callback(self._stop_all)
        # Workers in the driver change the thread count of the user's own process.
        stack.callback(torch.set_num_threads, torch.get_num_threads())

    def launch(self) -> list[Worker[Any]]:
        """Create every worker, and check the GPUs that they land on."""
        config, roles = self._context.config, self.roles
        # Actors come first, so that they load while the workers in the driver do.
        for name, role in roles.items():
            if role.count:
                if role.name == LEARNER:
                    self._await_colocated()
                self._start_actor(name)
        self._await_colocated()
        # Which GPU is left for the driver is known only once the actors have been placed.
        driver_gpus = local_gpus(config)
        taken = [actor.await_placement() for actor in self._actors] if driver_gpus else []
        with gpus.avoiding(taken, but=self._colocated(taken)):
            local = [self._start_local(name) for name in reversed(roles) if not roles[name].count]
            uuids = gpus.own_uuids(driver_gpus)
        driver = GpuAssignment("the driver", socket.gethostname(), uuids, min(driver_gpus, 1))
        taken = [actor.await_placement() for actor in self._actors]
        if "placement" not in config.checks.skip:
            gpus.refuse_double_booking([driver, *taken])
        if config.rollout.colocate:
            gpus.require_one_gpu([driver, *self._colocated(taken)])
        return [*self._actors, *local]

    def respawn(self, dead: Worker[Any]) -> Worker[Any]:
        self._stop(dead)
        if self.roles[dead.name].name == EVAL and (options := self._options[dead.name]):
            # Training waits for an evaluation, so it is skipped long before a node could boot.
            timeout_s = self._context.config.cluster.start_timeout_s or FIXED_TIMEOUT_S
            self._options[dead.name] = replace(options, timeout_s=timeout_s)
        return self._start_actor(dead.name)

    def _spec(self, name: str) -> WorkerSpec[Any]:
        role, deadlines = self.roles[name], self._context.watchdog.deadlines
        working = deadlines.training if role.name == LEARNER else deadlines.generating
        working = deadlines.scoring if role.name == TEACHER else working
        make = self._host(role, name)
        frequent = _AT_EVERY_STEP if role.has_short_steps else ()
        return WorkerSpec(name, make, deadlines.starting, working, deadlines.by_method, frequent)

    def _host(self, role: RoleSpec, name: str) -> Callable[[], RoleHost[Any]]:
        assert role.factory is not None
        if role.name in (ROLLOUT, EVAL):
            return partial(TimedRollout, role.factory, role.gpus, in_driver=not role.count)
        if role.name == LEARNER:
            return partial(
                TimedLearner,
                role.factory,
                role.gpus,
                ranks=ProcessGroup(role.workers.index(name), len(role.workers)),
                rendezvous=self._rendezvous,
                checkpoints=self._context.checkpoints.folder,
                start=self._start,
            )
        return partial(ScorerHost if role.name == TEACHER else RoleHost, role.factory, role.gpus)

    def _colocated(self, taken: list[GpuAssignment]) -> list[GpuAssignment]:
        return [assigned for assigned in taken if self.roles[assigned.worker].colocated]

    def _await_colocated(self) -> None:
        """Start an engine before the learner on its GPU: vLLM sizes its cache by what is free."""
        for actor in self._actors:
            if (role := self.roles[actor.name]).colocated and role.name == ROLLOUT:
                actor.await_placement()
                actor.started.result()

    def _start_local(self, name: str) -> Worker[Any]:
        watchdog = self._context.watchdog
        worker = LocalWorker(self._spec(name), watchdog.log, self.deaths)
        self._stack.callback(watchdog.close_local, worker)
        worker.started.result()
        return worker

    def _start_actor(self, name: str) -> Worker[Any]:
        from headrace.runtime.remote import RemoteWorker  # a run without actors never loads Ray

        context = self._context
        worker = RemoteWorker(
            self._spec(name),
            next_file(context.out / "logs", name, ".log"),
            self.deaths,
            options=self._options[name],
            env_vars=context.workload.env_vars,
            code=context.code,
            liveness=self.liveness,
            actor=self._preloaded.pop(name, None),
        )
        self._actors.append(worker)
        return worker

    def _stop(self, worker: Worker[Any]) -> None:
        self._context.watchdog.monitor.remove(worker)
        worker.close()

    def _stop_all(self) -> None:
        with ExitStack() as stopping:
            for worker in list(self._actors):
                stopping.callback(self._stop, worker)
