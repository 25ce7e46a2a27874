"""Choosing a process for each of an agent's episodes.

One lock guards everything here. The threads of the processes take it too, to report a change.
"""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headrace.diagnose.failure import Cause
from headrace.llm.agents.plan import AgentPlan, plan_agent
from headrace.llm.agents.types import Endpoint, RunningAgent
from headrace.llm.types import Row
from headrace.posix import allowed_cpus
from headrace.sandbox.code_upload import current_bundle
from headrace.sandbox.shared_process import Call, SharedProcess, SharedThread
from headrace.watchdog import heartbeat, stacks
from headrace.watchdog.state import Deadline

__all__ = ["AgentPlan", "Agents", "plan_agent"]

_MOST_SHARING = 512
"""Each episode holds a socket in the worker, and many systems allow a process 1,024 files."""
_ENOUGH_FOR_A_PROCESS = 32
"""Fewer episodes than this do not repay the second that another process takes to import an SDK."""
_PROGRAMS_PER_PROCESS = 4
"""Episodes with a process each, for each of `rollout.reward_processes`. They mostly wait, so memory
is the limit: the default of 16 programs that import an SDK takes about 1.5 GB."""
_GRACE_S = 3
_HIDDEN = "[redacted]"


@dataclass(eq=False, kw_only=True)
class _Episode(Call):
    stopper: Callable[["_Episode", str], None]

    @property
    def has_started(self) -> bool:
        return self.began is not None

    def stop(self, why: str) -> None:
        self.stopper(self, why)

    def finish(self, answer: Any) -> None:
        if isinstance(answer, Cause):
            key = self.request[1].api_key
            message, stack = answer.message.replace(key, _HIDDEN), answer.traceback
            answer = Cause(answer.type, message, stack and stack.replace(key, _HIDDEN)).redacted()
        super().finish(answer)


@dataclass
class _Lane:
    """The episodes that wait for one kind of process, and the processes of that kind."""

    waiting: deque[Call] = field(default_factory=deque)
    processes: list[SharedProcess] = field(default_factory=list)


class Agents:
    """Runs a worker's episodes in processes that start on demand. No method but `close` blocks.

    With `processes=0`, a function runs on threads of this process.
    """

    def __init__(self, plan: AgentPlan, processes: int, timeout_s: float, warn_s: float) -> None:
        self._plan, self._processes = plan, max(processes, 1)
        self._in_place = not processes and not plan.command
        self._lock = threading.RLock()
        deadline = Deadline.under("in the agent", "rollout.call_timeout_s", timeout_s, warn_s)
        self._new_process = functools.partial(
            SharedThread if self._in_place else SharedProcess,
            *(plan.service, current_bundle(), deadline, self._lock),
            grace_s=_GRACE_S,
        )
        self._shared, self._alone = _Lane(), _Lane()
        self._retired: list[SharedProcess] = []
        self._closed = self._has_noted_blocking = False

    @property
    def max_episodes(self) -> int:
        """How many episodes can run at once. Further ones wait."""
        if self._plan.shares_process and not self._plan.command:
            return _MOST_SHARING
        return 1 if self._in_place else _PROGRAMS_PER_PROCESS * self._processes

    def start(self, row: Row, endpoint: Endpoint, *, alone: bool = False) -> RunningAgent:
        """Start an episode. With `alone`, no other runs in its process at the same time.

        If the agent does not load, the episode's future has an `InputError`.
        """
        # A command has a process of its own anyway.
        alone = (alone or not self._plan.shares_process) and not self._plan.command
        lane = self._alone if alone else self._shared
        episode = _Episode((row, endpoint), stopper=functools.partial(self._stop, lane))
        with self._lock:
            lane.waiting.append(episode)
            self._on_change(lane, [])
        return episode

    def close(self) -> None:
        """Kill the processes, with whatever they started."""
        with self._lock:
            self._closed = True
            processes = [*self._shared.processes, *self._alone.processes, *self._retired]
            for process in processes:
                process.kill()
        for process in processes:
            process.join()

    def _stop(self, lane: _Lane, episode: _Episode, why: str) -> None:
        with self._lock:
            if episode in lane.waiting:
                lane.waiting.remove(episode)
                episode.finish(Cause("TimeoutError", why))
            for process in (*lane.processes, *self._retired):
                if episode.id in process.calls:
                    process.stop(episode, why)
                    # What is left of the episode could use the next one's key.
                    process.is_retired |= lane is self._alone

    def _on_change(self, lane: _Lane, not_begun: list[Call]) -> None:
        lane.waiting.extendleft(reversed(not_begun))
        if self._closed:
            return
        for process in [one for one in lane.processes if one.is_retired or one.has_ended]:
            lane.processes.remove(process)
            self._retired.append(process)
            while process.load_error and lane.waiting:
                lane.waiting.popleft().finish(process.load_error)
        for process in self._retired:
            if not (process.calls or process.has_ended):
                process.kill()
        self._retired = [process for process in self._retired if not process.is_gone]
        if lane is self._alone:
            self._assign_alone(lane)
        else:
            self._assign_shared(lane)
            self._note_blocking(lane)

    def _assign_alone(self, lane: _Lane) -> None:
        for process in lane.processes:
            if lane.waiting and process.has_loaded and not process.calls:
                process.submit(lane.waiting.popleft())
        limit = self._processes if self._plan.shares_process else self.max_episodes
        loading = sum(not process.has_loaded for process in lane.processes)
        # Only a few load at once, since those that are running may soon be free.
        wanted = min(len(lane.waiting), allowed_cpus()) - loading
        self._add(lane, min(wanted, limit - len(lane.processes)))

    def _assign_shared(self, lane: _Lane) -> None:
        if not lane.waiting:
            return
        running = sum(len(process.calls) for process in (*lane.processes, *self._retired))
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
            if process.blocked_in and len(process.calls) > 1 and not self._has_noted_blocking:
                self._has_noted_blocking = True
                heartbeat.notify(
                    "llm.agent blocks its event loop, so the other episodes in its process wait; "
                    "await an async client there, or make the agent a plain `def`, which runs on "
                    f"threads\nit is in\n{stacks.outline(process.blocked_in)}"
                )
