"""Lending idle CPU cores between the learner and the rollout workers on one node.

This only tunes speed on CPUs: no result depends on it. The main thread sets the thread counts of
rollout and evaluation workers, and the buffer sets the learner's, one call at a time.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent import futures
from typing import Any

from headrace.loop.hosts import RoleHost
from headrace.loop.weight_sync import SLOW_WORKER_S
from headrace.loop.workers import Workers
from headrace.runtime.cpus import Threads, divide
from headrace.runtime.placement import reserved_cores
from headrace.runtime.roles import LEARNER, TEACHER
from headrace.runtime.worker import Worker


class CpuSharing:
    """Sets each worker's thread count by whether the other side is working."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._shares = _divide_cores(workers)
        self._counts: dict[Worker[Any], int] = {}
        self._set(workers.with_role(TEACHER), alone=False)

    def rollouts_working(self, working: bool) -> None:
        self._set(self._workers.learners.workers, alone=not working)

    def learner_working(self, working: bool) -> None:
        changes = self._set(self._workers.rollouts.ready, alone=not working)
        if working and changes:
            # Ray runs workers at low priority, so one that still used the learner's core would
            # starve there, and hold up its other threads for seconds.
            futures.wait(changes, SLOW_WORKER_S)

    def evaluating(self, *, beside_training: bool) -> None:
        self._set(self._workers.evaluators.ready, alone=not beside_training)

    def _set(self, workers: Iterable[Worker[Any]], *, alone: bool) -> list[futures.Future[None]]:
        changes = []
        for worker in workers:
            share = self._shares[worker.name]
            count = share.alone if alone else share.shared
            if self._counts.get(worker) != count:
                self._counts[worker] = count
                changes.append(worker.call(RoleHost.set_threads, count))
        return changes


def _divide_cores(workers: Workers) -> dict[str, Threads]:
    by_node: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for worker in workers.initial:
        place = worker.place
        by_node[place.node][worker.name] = place.cores
    shares = {}
    for here in by_node.values():
        cores = min(*here.values(), reserved_cores() or sys.maxsize)
        learners = [name for name in here if workers.roles[name].name == LEARNER]
        rollout, learner = divide(cores, len(here) - len(learners), len(learners))
        if not any(worker.is_actor for worker in workers.initial):
            rollout = learner = Threads(cores, cores)  # they take turns on one thread
        for name in here:
            share = learner if name in learners else rollout
            # A worker on a GPU gains too little from more cores to pay for the calls.
            limit = share.shared if workers.roles[name].gpus else None
            shares[name] = share.at_most(limit).at_most(workers.facts[name].max_threads)
    return shares
