"""A run's workers: starting them, dividing the cores, and keeping their weights current."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

import torch

from headrace.cluster.cpus import Threads, divide
from headrace.cluster.devices import pick_device
from headrace.cluster.launch import ray_session
from headrace.cluster.weights import publish
from headrace.cluster.worker import LocalWorker, R, Worker
from headrace.config import Config
from headrace.loop.protocol import Learner, Part, Rollout, Workload


class Crew:
    def __init__(self, config: Config, workload: Workload, logs: Path, stack: ExitStack) -> None:
        """Start every worker; `stack` stops them."""
        rollout, learner = config.rollout, config.learner
        self.remote_rollouts = rollout.workers > 0
        self.remote_learner = learner.workers > 0
        self._stack = stack
        self._logs = logs
        self._placements: list[Callable[[float], None]] = []
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if not self.remote_rollouts:
            pick_device(rollout.gpus_per_worker, "rollout")
        if not self.remote_learner:
            pick_device(learner.gpus_per_worker, "learner")
        if actors := rollout.workers + learner.workers:
            stack.enter_context(ray_session(config.cluster.address))
            from headrace.cluster.actors import cpus_per_actor

            gpus = sum(role.workers * role.gpus_per_worker for role in (rollout, learner))
            self._cpus = cpus_per_actor(actors, gpus)

        # Actors first, so that they load while the local roles do.
        make_rollout, make_learner = workload.rollout_factory(), workload.learner_factory()
        self.rollouts: list[Worker[Rollout]] = [
            self._actor(f"rollout-{index}", make_rollout, rollout.gpus_per_worker)
            for index in range(rollout.workers)
        ]
        self.learner: Worker[Learner] = (
            self._actor("learner-0", make_learner, learner.gpus_per_worker)
            if self.remote_learner
            else self._local("learner-0", make_learner)
        )
        if not self.remote_rollouts:
            self.rollouts.append(self._local("rollout-0", make_rollout))
        for await_placement in self._placements:
            await_placement(config.cluster.start_timeout_s)
        self._workers: list[Worker[Part]] = [*self.rollouts, self.learner]
        self._threads = self._divide_cores()
        self._threads_now: dict[str, int] = {}
        self._loading: list[Future[None]] = []
        dtypes = [each.call(lambda role: role.dtype) for each in self.rollouts]
        self._sent_dtype = min((each.result() for each in dtypes), key=lambda dtype: dtype.itemsize)

    def notes(self) -> list[str]:
        """Waits until every worker has started."""
        asked = [worker.call(lambda role: role.notes) for worker in self._workers]
        return list(dict.fromkeys(note for notes in asked for note in notes.result()))

    def set_generating(self, generating: bool) -> None:
        """The learner borrows the rollout workers' cores while they have nothing to do."""
        self._give_threads(self.learner, alone=not generating)

    def set_training(self, training: bool) -> None:
        """The rollout workers borrow the learner's cores while it waits."""
        changes = [self._give_threads(worker, alone=not training) for worker in self.rollouts]
        if training:
            # Ray runs workers at low priority, so one that still used the learner's core would
            # starve there, and hold up its other threads for seconds.
            for change in filter(None, changes):
                change.result()

    def sync_weights(self) -> None:
        """Send the learner's version. Each worker takes it before any task that is sent later."""
        self.await_weights()
        dtype = self._sent_dtype
        if self.remote_learner or self.remote_rollouts:
            weights = self.learner.call(lambda learner: publish(learner.weights(dtype))).result()
        else:
            weights = self.learner.call(lambda learner: learner.weights(dtype)).result()
        self._loading = [w.call(lambda role: role.load_weights(weights)) for w in self.rollouts]

    def await_weights(self) -> None:
        """Return once every rollout worker has verified the version last sent."""
        for loaded in self._loading:
            loaded.result()

    def _give_threads(self, worker: Worker[Part], *, alone: bool) -> Future[None] | None:
        share = self._threads[worker.name]
        count = share.alone if alone else share.shared
        if self._threads_now.get(worker.name) == count:
            return None
        self._threads_now[worker.name] = count
        return worker.call(lambda role: role.set_threads(count))

    def _local(self, name: str, make: Callable[[], R]) -> Worker[R]:
        worker = LocalWorker(name, make)
        self._stack.callback(worker.close)
        return worker

    def _actor(self, name: str, make: Callable[[], R], gpus: float) -> Worker[R]:
        from headrace.cluster.actors import ActorWorker

        log = self._logs / f"{name}.0.log"
        worker = ActorWorker(name, make, cpus=self._cpus, gpus=gpus, log=log)
        self._stack.callback(worker.close)
        self._placements.append(worker.await_placement)
        return worker

    def _divide_cores(self) -> dict[str, Threads]:
        places = {worker.name: worker.place for worker in self._workers}
        if not self.remote_learner and not self.remote_rollouts:
            # They take turns on one thread.
            return {name: Threads(place.cores, place.cores) for name, place in places.items()}
        threads: dict[str, Threads] = {}
        for node in {place.node for place in places.values()}:
            here = [name for name, place in places.items() if place.node == node]
            learners = here.count(self.learner.name)
            cores = min(places[name].cores for name in here)
            rollout, learner = divide(cores, len(here) - learners, learners)
            threads |= {name: learner if name == self.learner.name else rollout for name in here}
        return threads
