"""Choosing a process for each of an agent's episodes.

One lock guards everything here. The threads of the processes take it too, to report a change.
"""

import functools
import math
import threading
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.diagnose.failure import Cause
from headrace.llm.agents import global_keys
from headrace.llm.agents.global_keys import KeyInGlobal
from headrace.llm.agents.plan import AgentPlan
from headrace.llm.agents.results import without_key
from headrace.llm.agents.types import AgentResult, Endpoint, RunningAgent
from headrace.llm.types import Row
from headrace.posix import allowed_cpus
from headrace.sandbox.code_upload import current_bundle
from headrace.sandbox.dispatcher import PROCESS_LOST
from headrace.sandbox.shared_process import Call, SharedProcess, SharedThread
from headrace.watchdog import heartbeat, stacks
from headrace.watchdog.state import Deadline

_MOST_SHARING = 512
"""Each episode holds a socket in the worker, and many systems allow a process 1,024 files."""
_ENOUGH_FOR_A_PROCESS = 32
"""Fewer episodes than this do not repay the second that another process takes to import an SDK."""
_PROGRAMS_PER_PROCESS = 4
"""Episodes with a process each, for each of `rollout.reward_processes`. They mostly wait, so memory
is the limit: the default of 16 programs that import an SDK takes 1 to 1.5 GB."""


@dataclass(eq=False, kw_only=True)
class _Episode(Call):
    """A `RunningAgent`. Its request is the row and the endpoint."""

    agents: "Agents"
    is_alone: bool = False

    @property
    def has_started(self) -> bool:
        return self.began is not None

    def stop(self, why: str) -> None:
        self.agents._stop(self, why)

    def finish(self, answer: Any) -> None:
        if isinstance(answer, KeyInGlobal):
            answer = self.agents._on_key_in_global(self, answer)
        key = self.request[1].api_key
        super().finish(without_key(answer, key) if isinstance(answer, Cause) else answer)


@dataclass
class _Lane:
    """The episodes that wait for one kind of process, and the processes of that kind."""

    waiting: deque[Any] = field(default_factory=deque)
    processes: list[SharedProcess] = field(default_factory=list)
    retired: list[SharedProcess] = field(default_factory=list)
    """Those that take no more episodes. Each is killed once its own have ended."""

    @property
    def all(self) -> list[SharedProcess]:
        return [*self.processes, *self.retired]


class Agents:
    """Runs a worker's episodes in processes that start on demand. No method but `close` blocks.

    With `processes=0`, a function runs on threads of this process.
    """

    def __init__(self, plan: AgentPlan, processes: int, timeout_s: float, warn_s: float) -> None:
        self._plan, self._processes = plan, max(processes, 1)
        in_place = not processes and not plan.command
        self._most_alone = 1 if in_place else _PROGRAMS_PER_PROCESS * self._processes
        self._lock = threading.RLock()
        deadline = Deadline.under("in the agent", "rollout.call_timeout_s", timeout_s, warn_s)
        self._new_process = functools.partial(
            SharedThread if in_place else SharedProcess,
            *(plan.service, current_bundle(), deadline, self._lock),
        )
        self._shared, self._alone = _Lane(), _Lane()
        self._closed = self._has_noted_blocking = False

    @property
    def max_episodes(self) -> int:
        """How many episodes can run at once. Further ones wait."""
        shares = self._plan.shares_process and not self._plan.command
        return _MOST_SHARING if shares else self._most_alone

    def start(self, row: Row, endpoint: Endpoint, *, alone: bool = False) -> RunningAgent:
        """Start an episode. With `alone`, no other runs in its process at the same time.

        If the agent does not load, the episode's future has an `InputError`.
        """
        episode = _Episode((row, endpoint), agents=self)
        with self._lock:
            # A command has a process of its own anyway.
            alone = (alone or not self._plan.shares_process) and not self._plan.command
            lane = self._alone if alone else self._shared
            lane.waiting.append(episode)
            self._on_change(lane, [])
        return episode

    def close(self) -> None:
        """Kill the processes, with whatever they started."""
        with self._lock:
            self._closed = True
            for process in (processes := [*self._shared.all, *self._alone.all]):
                process.kill()
        for process in processes:
            process.join()

    def _stop(self, episode: _Episode, why: str) -> None:
        with self._lock:
            for lane in (self._shared, self._alone):
                if episode in lane.waiting:
                    lane.waiting.remove(episode)
                    episode.finish(Cause("TimeoutError", why))
                for process in lane.all:
                    if episode.id in process.calls:
                        process.stop(episode, why)
                        # What is left of the episode could use the next one's key.
                        process.is_retired |= episode.is_alone

    def _on_key_in_global(self, episode: _Episode, found: KeyInGlobal) -> AgentResult:
        """Stop sharing processes. Episodes that did may have used one another's keys."""
        if episode.is_alone:
            return found.result
        if self._plan.shares_process:
            self._plan = replace(self._plan, shares_process=False)
            heartbeat.notify(f"llm.agent {global_keys.described(found.where)}; {global_keys.FIX}")
            for process in self._shared.all:
                process.kill()
        return PROCESS_LOST

    def _on_change(self, lane: _Lane, not_begun: list[Call]) -> None:
        if self._closed:
            return
        lane.waiting.extendleft(reversed(not_begun))
        for process in [one for one in lane.processes if one.is_retired or one.has_ended]:
            lane.processes.remove(process)
            lane.retired.append(process)
            while process.load_error and lane.waiting:
                lane.waiting.popleft().finish(process.load_error)
        for process in lane.retired:
            if not (process.calls or process.has_ended):
                process.kill()
        lane.retired = [process for process in lane.retired if not process.is_gone]
        if not self._plan.shares_process:
            self._alone.waiting += self._shared.waiting
            self._shared.waiting.clear()
        self._assign_alone(self._alone)
        self._assign_shared(self._shared)
        self._note_blocking(self._shared)

    def _assign_alone(self, lane: _Lane) -> None:
        for number, process in enumerate(lane.processes):
            if not process.has_loaded or process.is_retired or process.has_ended or process.calls:
                continue
            if lane.waiting:
                lane.waiting[0].is_alone = True
                process.submit(lane.waiting.popleft())
                process.is_retired = not self._plan.reuses_process
            elif self._plan.shares_process and number >= self._processes:
                process.kill()  # so many are needed only just after a crash
        room = self._most_alone - sum(not process.has_ended for process in lane.all)
        loading = sum(not process.has_loaded for process in lane.processes)
        # Only a few load at once, since those that are running may soon be free.
        self._add(lane, min(min(len(lane.waiting), allowed_cpus()) - loading, room))

    def _assign_shared(self, lane: _Lane) -> None:
        if not lane.waiting:
            return
        running = sum(len(process.calls) for process in lane.all)
        usable = [process for process in lane.processes if not process.blocked_in]
        # The other half of the cores is left to the engine and the endpoint.
        most = 1 if self._plan.command else max(allowed_cpus() // 2, 1)
        wanted = min(math.ceil((running + len(lane.waiting)) / _ENOUGH_FOR_A_PROCESS), most)
        self._add(lane, min(wanted - len(usable), self._processes - len(lane.processes)))
        ready = [process for process in usable if process.has_loaded]
        is_loading = not all(process.has_loaded for process in lane.processes)
        while ready and lane.waiting and running < self.max_episodes:
            process = min(ready, key=lambda process: len(process.calls))
            if is_loading and len(process.calls) >= _ENOUGH_FOR_A_PROCESS:
                break
            process.submit(lane.waiting.popleft())
            running += 1

    def _add(self, lane: _Lane, count: int) -> None:
        on_change = functools.partial(self._on_change, lane)
        lane.processes += [self._new_process(on_change) for _ in range(count)]

    def _note_blocking(self, lane: _Lane) -> None:
        for process in lane.processes:
            # A library may take that long once, to set itself up.
            is_habit = process.blocked_in and process.times_blocked > 1
            if is_habit and not self._has_noted_blocking:
                self._has_noted_blocking = True
                heartbeat.notify(
                    "llm.agent blocks its event loop, so the other episodes in its process wait; "
                    "await an async client there, or make the agent a plain `def`, which runs on "
                    f"threads\nit is in\n{stacks.outline(process.blocked_in)}"
                )
