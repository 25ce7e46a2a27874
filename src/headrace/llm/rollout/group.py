"""The state of a group whose episodes are running, and the ways in which they wait.

An episode never submits work from a `finally` block. The garbage collector runs those too, perhaps
inside another executor's `submit`, and that deadlocks because all executors share one lock.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from headrace.core import clock
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.llm.types import PromptTask, Request, Turn
from headrace.sandbox.pool import ProcessPool


@dataclass
class OpenGroup:
    """A group whose episodes are running, and the time that they have used."""

    id: int
    task: PromptTask
    version: int
    requests: dict[int, int] = field(default_factory=dict)
    """The engine's id for each unfinished request, by the `id()` of the `Request`."""
    began: float = field(default_factory=time.time)
    last_completion_at: float = field(default_factory=time.time)
    latency: float = 0.0
    """The seconds of the engine's steps in which the group had a request."""
    engine_share: float = 0.0
    """The group's part of those seconds, which are split evenly among the groups in a step."""
    call_times: list[tuple[float, float]] = field(default_factory=list)
    """The wall and CPU seconds of each call to a sandbox process."""
    agent_times: list[tuple[float, float]] = field(default_factory=list)
    """The seconds that each episode's agent spent in its own code, and waiting for the model."""
    awaited_seconds: float = 0.0
    """The seconds of the calls that kept no other waiting, as an async environment's do not."""
    incidents: dict[str, str] = field(default_factory=dict)
    future: asyncio.Task[None] = field(init=False)


Generate = Callable[[OpenGroup, Request, int], Coroutine[Any, Any, Turn]]
"""`await generate(group, request, index)` gives the request's `index`th sample."""


async def call(loop: SteppedLoop, group: OpenGroup, pool: ProcessPool, request: Any) -> Any:
    """Await a sandbox's answer, and count its time as the group's."""
    times: list[tuple[float, float]] = []
    future = await loop.defer(lambda: pool.submit(request, times))
    if not future.done():
        began = clock.now()
        await asyncio.wrap_future(future)
        group.awaited_seconds += 0 if times else clock.now() - began
    group.call_times += times
    return future.result()
