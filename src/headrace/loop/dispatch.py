"""Handing tasks to rollout workers, and collecting their groups."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass

from headrace.cluster.worker import Worker
from headrace.loop.protocol import Group, Rollout, Task

_COLLECT_WAIT_S = 0.2
_NAMED_IN_A_WAIT = 3


@dataclass(frozen=True)
class Order:
    task: Task
    worker: Worker[Rollout]
    sent_at: float


class Dispatcher:
    def __init__(self, workers: Sequence[Worker[Rollout]]) -> None:
        self.orders: dict[int, Order] = {}
        """Tasks that are out, oldest first."""
        self._workers = workers
        self._load = Counter(dict.fromkeys(workers, 0))
        self._draining: dict[Worker[Rollout], Future[list[Group]]] = {}

    def submit(self, tasks: dict[int, Task]) -> None:
        """Give each task to the least loaded worker."""
        shares: dict[Worker[Rollout], dict[int, Task]] = defaultdict(dict)
        for group, task in tasks.items():
            worker = min(self._workers, key=self._load.__getitem__)
            self._load[worker] += 1
            self.orders[group] = Order(task, worker, time.monotonic())
            shares[worker][group] = task
        for worker, share in shares.items():
            _submit(worker, share)

    def cancel(self, groups: Iterable[int]) -> None:
        for group in groups:
            if order := self.settle(group):
                _cancel(order.worker, group)

    def settle(self, group: int) -> Order | None:
        """Close a group's order. None for one that was cancelled."""
        if order := self.orders.pop(group, None):
            self._load[order.worker] -= 1
        return order

    def collect(self, *, wait: bool = True) -> list[Group]:
        """Wait briefly for finished groups; a local worker does a moment's work instead."""
        for worker in self._workers:
            if worker not in self._draining:
                self._draining[worker] = worker.drain()
        futures.wait(self._draining.values(), _COLLECT_WAIT_S * wait, futures.FIRST_COMPLETED)
        ready = [worker for worker, drained in self._draining.items() if drained.done()]
        return [group for worker in ready for group in self._draining.pop(worker).result()]

    def describe_oldest(self) -> str:
        now = time.monotonic()
        named = [
            f"{', '.join(f'{key} {value}' for key, value in order.task.about.items())} "
            f"(on {order.worker.name} for {now - order.sent_at:.0f} s)"
            for order in list(self.orders.values())[:_NAMED_IN_A_WAIT]
        ]
        more = len(self.orders) - len(named)
        return "; ".join(named) + (f"; and {more} more" if more else "")


# Functions of their own, so that each closure holds only what has to travel.
def _submit(worker: Worker[Rollout], tasks: dict[int, Task]) -> None:
    worker.call(lambda rollout: rollout.submit(tasks))


def _cancel(worker: Worker[Rollout], group: int) -> None:
    worker.call(lambda rollout: rollout.cancel([group]))
