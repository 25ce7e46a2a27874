"""The one path from episodes to the engine."""

import asyncio
import itertools
import time

from headrace.core import clock
from headrace.llm.engines.protocol import Engine, StopConditions
from headrace.llm.rollout.group import OpenGroup
from headrace.llm.types import Completion, Request, Turn


class Sampler:
    """Lets coroutines await an engine's completions. Its owner calls `step` while it is busy."""

    def __init__(self, engine: Engine, stopping: StopConditions) -> None:
        self._engine, self._stopping = engine, stopping
        self._request_ids = itertools.count()
        self._requests: dict[int, tuple[OpenGroup, Request, list[asyncio.Future[Completion]]]] = {}

    def __len__(self) -> int:
        """The number of unfinished requests."""
        return len(self._requests)

    async def generate(self, group: OpenGroup, request: Request, index: int) -> Turn:
        """Return the request's `index`th sample. Cancelling this cancels all of its samples.

        Episodes that pass the same `Request` object share one request to the engine, which then
        computes their prompt once.
        """
        if id(request) not in group.requests:
            group.requests[id(request)] = request_id = next(self._request_ids)
            loop = asyncio.get_running_loop()
            futures = [loop.create_future() for _ in range(request.samples)]
            self._requests[request_id] = group, request, futures
            self._engine.submit(request_id, request)
        request_id = group.requests[id(request)]
        try:
            completion = await self._requests[request_id][2][index]
        except asyncio.CancelledError:
            if self._requests.pop(request_id, None):
                del group.requests[id(request)]
                self._engine.cancel(request_id)
            raise
        text = self._stopping.of(request).text(completion.tokens)
        return Turn(request.prompt, completion, text)

    def step(self) -> None:
        began = clock.now()
        generating = {group.id: group for group, *_ in self._requests.values()}
        for request_id, index, completion in self._engine.step():
            group, request, futures = self._requests[request_id]
            group.last_completion_at = time.time()
            futures[index].set_result(completion)
            if all(future.done() for future in futures):
                del self._requests[request_id], group.requests[id(request)]
        seconds = clock.now() - began
        for group in generating.values():
            group.latency += seconds
            group.engine_share += seconds / len(generating)
