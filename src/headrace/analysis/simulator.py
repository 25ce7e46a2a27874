"""Simulates a run, by passing its recorded durations through the real schedule.

Each activity is a number of seconds that drains at some rate. A worker that batches shares its time
among its groups, and everything slows down when more cores are wanted than exist.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from headrace.analysis.profile import RunLayout
from headrace.core.schedule import Outcome, Schedule

_EPSILON = 1e-9
_CONTENTION = 0.25  # the time that busy cores add to their neighbours, through caches and memory


@dataclass(frozen=True)
class Work:
    """One activity of the learner: how long it takes alone, and how many cores it uses."""

    seconds: float
    cores: float = 1


@dataclass(frozen=True)
class SimulatedGroup:
    """The time that one group needs, and whether it gives a gradient."""

    seconds: float
    """How long a worker that has nothing else to do takes to generate the group."""
    rewards: Sequence[float]
    """The seconds of each of its reward calls."""
    outcome: Outcome
    waiting: float = 0
    """How long it then waits for its agents or environments, which keeps no other group waiting."""


@dataclass(frozen=True)
class Timings:
    """The durations that a simulation uses. It cycles through `groups` and `training`."""

    groups: Sequence[SimulatedGroup]
    training: Sequence[Work]
    sending: Work
    loading: float
    """The seconds that a worker takes to load one version of the weights."""
    between_steps: float
    worker_cores: float
    reward_cores: float
    marginal: float = 1
    """What each further group adds to the time of a worker's batch, from 0 (nothing) to 1."""
    max_open: int = 0
    """The most groups that a worker has open at once, or 0 if there is no limit."""


@dataclass
class _RewardCall:
    group: int
    left: float


@dataclass
class _Worker:
    unopened: deque[int] = field(default_factory=deque)
    generating: dict[int, float] = field(default_factory=dict)
    """The seconds of generation that each group has left."""
    waiting: dict[int, float] = field(default_factory=dict)
    """The seconds for which each group has still to wait for its agents or environments."""
    paused_for: float = 0
    queued: deque[_RewardCall] = field(default_factory=deque)
    scoring: list[_RewardCall] = field(default_factory=list)
    load: int = 0


class Simulator:
    """A discrete-event simulation of `steps` training steps. Each instance runs once."""

    def __init__(self, layout: RunLayout, timings: Timings, steps: int) -> None:
        self._layout, self._timings = layout, timings
        self._schedule = Schedule(
            groups_per_step=layout.groups_per_step,
            max_staleness=layout.max_staleness,
            steps=steps,
            replace_zero_variance=layout.sample_full_batch,
            drop_stale=layout.drop_stale,
        )
        self._steps = steps
        self._workers = [_Worker() for _ in range(max(layout.workers, 1))]
        self._recorded_groups = itertools.cycle(timings.groups)
        self._in_flight: dict[int, tuple[_Worker, SimulatedGroup]] = {}
        self._unscored: dict[int, int] = {}
        self._admitting = False

    def seconds(
        self, pause: Work | None = None, every: int = 1, *, evaluates: bool = False
    ) -> float:
        """Run the simulation, and return its duration.

        The learner does the work `pause` after each `every` steps. If the pause is an evaluation,
        the workers pause too.
        """
        total = 0.0
        for work in self._learner_work(pause, every, evaluates):
            left = work.seconds if work else float("inf")
            while left > _EPSILON:
                elapsed, progress = self._advance(work, left)
                total += elapsed
                left = left - progress if work else 0
        return total

    def _learner_work(
        self, pause: Work | None, every: int, evaluates: bool
    ) -> Iterator[Work | None]:
        """Yield the learner's activities in the order of `Loop.step`. None means that it waits."""
        schedule, timings = self._schedule, self._timings
        self._admit()
        for step, training in zip(range(1, self._steps + 1), itertools.cycle(timings.training)):
            while schedule.take() is None:
                yield None
            yield training
            self._admitting = False
            for ended in schedule.advance():
                self._drop(ended.id)
            yield timings.sending
            due = pause if step % every == 0 else None
            evaluation = due.seconds if due and evaluates else 0
            if self._layout.workers:  # a worker in the driver does both within the learner's time
                for worker in self._workers:
                    worker.paused_for += timings.loading + evaluation
            if due and evaluates:
                yield Work(due.seconds, 0 if self._layout.workers else due.cores)
            self._admit()
            if due and not evaluates:
                yield due
            yield Work(timings.between_steps)

    def _admit(self) -> None:
        self._admitting = True
        for group in self._schedule.admit():
            worker = min(self._workers, key=lambda worker: worker.load)
            self._in_flight[group] = worker, next(self._recorded_groups)
            worker.load += 1
            worker.unopened.append(group)
            self._open(worker)

    def _open(self, worker: _Worker) -> None:
        limit = self._timings.max_open or math.inf
        while worker.unopened and worker.load - len(worker.unopened) < limit:
            group = worker.unopened.popleft()
            worker.generating[group] = self._in_flight[group][1].seconds

    def _drop(self, group: int) -> None:
        if group in self._in_flight:
            worker, _ = self._in_flight.pop(group)
            worker.load -= 1
            worker.generating.pop(group, None)
            worker.waiting.pop(group, None)
            if group in worker.unopened:
                worker.unopened.remove(group)
            self._open(worker)

    def _advance(self, work: Work | None, left: float) -> tuple[float, float]:
        """Advance until something finishes. Return the seconds passed, and those of `work` done."""
        layout, timings = self._layout, self._timings
        # A worker in the driver runs only while the driver waits.
        running = self._workers if layout.workers or layout.remote_learner or not work else []
        busy = [worker for worker in running if worker.generating or worker.paused_for > _EPSILON]
        calls = [call for worker in self._workers for call in worker.scoring]
        learner_rate, worker_rate, reward_rate = _rates(
            layout.cores,
            (work.cores if work else 0, 1),
            (timings.worker_cores, len(busy)),
            (timings.reward_cores, len(calls)),
        )
        # `active` lists each generating worker, with the groups in its batch and their rate.
        active, waits = [], [left / learner_rate, *(call.left / reward_rate for call in calls)]
        for worker in busy:
            if worker.paused_for > _EPSILON:
                waits.append(worker.paused_for)
                continue
            batch = list(worker.generating)[: 1 if layout.splits_batch else None]
            rate = worker_rate / (1 + timings.marginal * (len(batch) - 1))
            active.append((worker, batch, rate))
            waits.append(min(worker.generating[group] for group in batch) / rate)
        elapsed = min(waits + [left for worker in running for left in worker.waiting.values()])
        for worker in running:
            worker.waiting = {group: left - elapsed for group, left in worker.waiting.items()}
        for worker in busy:
            worker.paused_for = max(worker.paused_for - elapsed, 0)
        for worker, batch, rate in active:
            for group in batch:
                worker.generating[group] -= elapsed * rate
        for call in calls:
            call.left -= elapsed * reward_rate
        for worker in self._workers:
            self._complete_finished(worker)
        return elapsed, elapsed * learner_rate

    def _complete_finished(self, worker: _Worker) -> None:
        """Move each group that is ready on to its next activity, or hand it to the schedule."""
        scored = [call.group for call in worker.scoring if call.left <= _EPSILON]
        worker.scoring = [call for call in worker.scoring if call.left > _EPSILON]
        for group in _pop_finished(worker.generating):
            worker.waiting[group] = self._in_flight[group][1].waiting
        for group in _pop_finished(worker.waiting):
            rewards = self._in_flight[group][1].rewards
            self._unscored[group] = len(rewards) or 1
            worker.queued += [_RewardCall(group, seconds) for seconds in rewards]
            if not rewards:
                scored.append(group)
        while worker.queued and len(worker.scoring) < max(self._layout.reward_processes, 1):
            worker.scoring.append(worker.queued.popleft())
        for group in scored:
            self._unscored[group] -= 1
            if not self._unscored[group] and group in self._in_flight:
                outcome = self._in_flight[group][1].outcome
                self._drop(group)
                self._schedule.accept(group, outcome, self._schedule.in_flight[group])
                if self._admitting:
                    self._admit()


def _pop_finished(seconds_left: dict[int, float]) -> list[int]:
    finished = [group for group, left in seconds_left.items() if left <= _EPSILON]
    for group in finished:
        del seconds_left[group]
    return finished


def _rates(cores: float, *kinds: tuple[float, int]) -> list[float]:
    """Return the rate of progress of each kind of job, given as (cores for each job, jobs).

    A job that mostly sleeps is hardly slowed.
    """
    wanted = sum(use * count for use, count in kinds)
    if not wanted:
        return [1.0] * len(kinds)
    rates = [1 / (1 + min(use, 1) * (slowdown(cores, wanted, use) - 1)) for use, _ in kinds]
    used = sum(rate * use * count for rate, (use, count) in zip(rates, kinds, strict=True))
    return [rate * min(cores / used, 1) for rate in rates]


def slowdown(cores: float, wanted: float, use: float = 1) -> float:
    """Return how many times longer a job of `use` cores takes, when all jobs want `wanted`."""
    others_busy = max(min(wanted, cores) - use, 0) / max(cores - use, 1)
    return max(wanted / cores, 1) * (1 + _CONTENTION * others_busy)
