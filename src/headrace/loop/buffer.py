"""The groups of a run, from admission to a batch.

`GroupState` is all that the driver knows about one group. `Dispatcher` sends groups to a pool and
collects them, and `RolloutBuffer` drives the schedule with it.

With rollout workers in actors, the `buffer` thread accepts finished groups and starts new ones
while the learner trains. With a worker in the driver there is no thread: waiting runs the worker.

Locks are taken in this order: `_admitting`, then `_changed` or the dispatcher's. `_changed` covers
bookkeeping only, so that tokenising, pickling or writing a file never delays a ready batch.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from headrace.core.clock import now as monotonic
from headrace.core.schedule import GroupEnd, Schedule
from headrace.core.types import Group, Task
from headrace.loop.context import RunContext
from headrace.loop.cpu_sharing import CpuSharing
from headrace.loop.group_log import GroupLog, StepStats
from headrace.loop.hosts import TimedRollout
from headrace.loop.token_scoring import TokenScoring
from headrace.loop.weight_sync import WeightSync
from headrace.loop.workers import RolloutHandle, WorkerPool
from headrace.telemetry.events import Events

T = TypeVar("T")

_COLLECT_WAIT_S = 0.2
_WAKE_S = 0.25
_NAMED_IN_A_WAIT = 3


@dataclass(eq=False)
class GroupState:
    """One group, from the creation of its task until it ends."""

    id: int
    task: Task
    worker: RolloutHandle | None = None
    """The worker that has the task. None while the pool has no ready worker."""
    sent_at: float = 0.0
    result: Group | None = None

    def take_given(self, version: int) -> Group | None:
        """If the task came with its result, make that the group's, and return it."""
        if given := self.task.result:
            self.result = replace(given, id=self.id, oldest_version=version, about=self.task.about)
        return self.result if given else None


class Dispatcher:
    """Gives each task to the least loaded worker of a pool, and again if that worker dies."""

    def __init__(self, pool: WorkerPool, events: Events) -> None:
        self._pool, self._events = pool, events
        self._lock = threading.Lock()
        self._in_flight: dict[int, GroupState] = {}
        self._unassigned: list[GroupState] = []
        self._load: dict[RolloutHandle, int] = {}
        self._undrained: list[RolloutHandle] = []
        self._drained = queue.SimpleQueue[tuple[RolloutHandle, Future[list[Group]]]]()
        self._ready: tuple[RolloutHandle, ...] = ()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def submit(self, states: Iterable[GroupState]) -> None:
        with self._lock:
            for state in states:
                self._in_flight[state.id] = state
                self._unassigned.append(state)
            self._assign()

    def cancel(self, ids: Iterable[int]) -> None:
        with self._lock:
            for group in ids:
                if (state := self._remove(group)) and state.worker:
                    state.worker.call(TimedRollout.cancel, [group])

    def collect(self, *, wait: bool = True) -> list[GroupState]:
        """Return the groups that have finished. Only one thread may call this.

        It waits briefly for an actor, and lets a worker in the driver do a slice of work.
        """
        with self._lock:
            self._assign()
            undrained, self._undrained = self._undrained, []
        for worker in undrained:
            self._drain(worker)
        finished: list[GroupState] = []
        while wait or not self._drained.empty():
            try:
                worker, drained = self._drained.get(timeout=_COLLECT_WAIT_S)
            except queue.Empty:
                break
            wait = False
            with self._lock:
                if drained.exception():
                    self._reassign_lost(worker)
                    continue
                self._undrained.append(worker)
                arrived = [(self._remove(group.id), group) for group in drained.result()]
            for state, group in arrived:
                if state:  # or it has been cancelled
                    _record_work(self._events, worker.name, state.task, group)
                    state.result = group
                    finished.append(state)
        return finished

    def describe_oldest(self) -> str:
        now, states = monotonic(), list(self._in_flight.values())
        named = [
            f"{', '.join(f'{key} {value}' for key, value in state.task.about.items())} "
            f"(on {worker.name} for {now - state.sent_at:.0f} s)"
            for state in states[:_NAMED_IN_A_WAIT]
            if (worker := state.worker)
        ]
        if not named:
            return "a dead worker's replacement to start"
        more = len(states) - len(named)
        return "; ".join(named) + (f"; and {more} more" if more else "")

    def _assign(self) -> None:
        if self._ready is not self._pool.ready:
            self._ready = self._pool.ready
            joined = [w for w in self._ready if w not in self._load and not w.error]
            self._undrained += joined
            self._load |= dict.fromkeys(joined, 0)
        if not (self._unassigned and (workers := [w for w in self._ready if w in self._load])):
            return
        shares: dict[RolloutHandle, dict[int, Task]] = defaultdict(dict)
        states, self._unassigned = self._unassigned, []
        for state in states:
            if state.id in self._in_flight:
                state.worker = min(workers, key=self._load.__getitem__)
                state.sent_at = monotonic()
                self._load[state.worker] += 1
                shares[state.worker][state.id] = state.task
        for worker, tasks in shares.items():
            worker.call(TimedRollout.submit, tasks)

    def _remove(self, group: int) -> GroupState | None:
        if (state := self._in_flight.pop(group, None)) and state.worker:
            self._load[state.worker] -= 1
        return state

    def _reassign_lost(self, dead: RolloutHandle) -> None:
        del self._load[dead]
        for state in self._in_flight.values():
            if state.worker is dead:
                state.worker = None
                self._unassigned.append(state)
        self._assign()

    def _drain(self, worker: RolloutHandle) -> None:
        worker.drain().add_done_callback(lambda drained: self._drained.put((worker, drained)))


def _record_work(events: Events, worker: str, task: Task, group: Group) -> None:
    about: dict[str, Any] = {}
    if group.cost and not task.is_evaluation:
        about["cost"] = vars(group.cost) | {"outcome": group.outcome.name}
    for span in group.spans:
        events.span(worker, span, group=group.id, **about)
        about = {}
    if group.usage:
        events.note("account", worker, "account", **group.usage)
    for name, message in group.incidents.items():
        events.incident(name, message, worker)
    if group.error and not any(str(group.error) in said for said in group.incidents.values()):
        message = f"a sample could not be scored: {group.error}"
        events.incident("reward_failed", message, worker)


class RolloutBuffer:
    """Keeps the rollout workers supplied with tasks, and hands the learner its batches."""

    def __init__(
        self,
        context: RunContext,
        schedule: Schedule,
        weights: WeightSync,
        cores: CpuSharing,
        scoring: TokenScoring,
    ) -> None:
        self.scoring = scoring
        self.position = schedule.start
        """Where a resumed run would go on from, as of the last finished step."""
        self.dispatcher = Dispatcher(weights.pool, context.events)
        self._context, self._schedule = context, schedule
        self._weights, self._cores = weights, cores
        self.log = GroupLog(context.out / "groups.jsonl", context.workload.blank_record)
        self._groups: dict[int, GroupState] = {}
        self._changed = threading.Condition()
        self._admitting = threading.Lock()
        self._is_open = self._is_closing = False
        self._last_arrival = 0.0
        self._thread: threading.Thread | None = None
        is_remote = any(worker.is_actor for worker in weights.pool.members)
        # A local, synchronous run accepts groups only when all have finished, so that it repeats
        # exactly whichever reward call happens to return first.
        self._in_waves = not is_remote and schedule.max_staleness == 0
        self._wave: list[Group] = []
        if is_remote:
            self._thread = threading.Thread(target=self._run, name="buffer", daemon=True)
            self._thread.start()

    def admit(self) -> None:
        """Start groups, now and as room frees up. The workers must have the current weights."""
        self._is_open = True
        self._top_up()

    def next_batch(self) -> list[Group]:
        with self._changed:
            self._context.first_error.raise_if_set()
            batch = self._schedule.take()
        if batch is None:
            self._cores.learner_working(False)
            batch = self.wait_for(self._schedule.take)
        self._cores.learner_working(True)
        self._context.telemetry.buffer(len(self._schedule.buffer))
        return [result for group in batch if (result := self._groups[group].result)]

    def generate_until(self, work: Future[T]) -> T:
        """Keep a worker in the driver generating until `work`, which runs in an actor, is done."""
        first_error = self._context.first_error
        while not (self._thread or first_error.error or work.done()) and self.dispatcher.busy:
            self._collect()
        return work.result()

    def finish_step(self) -> StepStats:
        """End the trained batch. No group starts until `admit` is called again."""
        with self._admitting, self._changed:
            self._is_open = False
            self.position = self._schedule.after_batch()
            ended = self._schedule.advance()
            self._end(ended)
            stats = self.log.pop_stats(self._schedule.version)
        self.dispatcher.cancel(end.id for end in ended)
        self.log.write_pending()
        return stats

    def wait_for(self, ready: Callable[[], T | None]) -> T:
        """Collect groups until `ready` returns a value. Warns if none arrives for a long time."""
        context = self._context
        self._last_arrival, warn_after = monotonic(), context.config.deadlines.warn_s
        while True:
            self._weights.catch_up()
            if (quiet := monotonic() - self._last_arrival) > warn_after:
                warn_after *= 2
                message = f"no group has finished for {quiet:.0f} s; waiting for "
                message += self.dispatcher.describe_oldest()
                context.events.incident("long_wait", message, repeat=True)
            with self._changed:
                context.first_error.raise_if_set()
                if (result := ready()) is not None:
                    return result
                if self._thread:
                    self._changed.wait(_WAKE_S)
                    continue
            self._collect()

    def close(self) -> None:
        self._is_closing = True
        if self._thread:
            self._thread.join()
        # A group has no state if building its task failed or was interrupted.
        self._end(end for end in self._schedule.close() if end.id in self._groups)
        self.log.close()

    def _run(self) -> None:
        while not (self._is_closing or self._context.first_error.error):
            self._collect()

    def _collect(self) -> None:
        try:
            if finished := self.dispatcher.collect():
                self._accept(finished)
        except Exception as error:
            self._context.first_error.record(error)

    def _accept(self, finished: list[GroupState]) -> None:
        self._last_arrival = monotonic()
        self._wave += [s.result for s in finished if s.result and not s.task.is_evaluation]
        if self._in_waves and self.dispatcher.busy:
            return
        arrived, self._wave = sorted(self._wave, key=lambda group: group.id), []
        self.scoring.begin(arrived)
        with self._changed:
            for group in arrived:
                if group.id not in self._groups:  # it became stale just as it arrived
                    self.scoring.forget(group.id)
                    continue
                if end := self._schedule.accept(group.id, group.outcome, group.oldest_version):
                    self._end([end])
                try:
                    self._context.workload.check(group)
                except Exception as error:  # recorded before the main thread can take the batch
                    self._context.first_error.record(error)
                    break
            self._changed.notify()
        self._context.telemetry.buffer(len(self._schedule.buffer))
        self.log.write_pending()
        self._top_up()

    def _top_up(self) -> None:
        context = self._context
        with self._admitting:
            if self._is_open and not context.first_error.error:
                with self._changed:
                    ids = self._schedule.admit()
                states = {group: GroupState(group, context.workload.task(group)) for group in ids}
                self._groups |= states
                self.dispatcher.submit(s for s in states.values() if not s.task.result)
                with self._changed:
                    for state in states.values():
                        if group := state.take_given(self._schedule.version):
                            self._schedule.accept(group.id, group.outcome, group.oldest_version)
            self._cores.rollouts_working(self.dispatcher.busy)

    def _end(self, ends: Iterable[GroupEnd]) -> None:
        for end in ends:
            state = self._groups.pop(end.id)
            self.scoring.forget(end.id)
            self.log.add(end, state.task, state.result)
