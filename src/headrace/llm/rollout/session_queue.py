"""Making episodes wait their turn while an OpenEnv server has no free session.

They wait here, and not in the environment's process, where each call has a deadline.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from headrace.core import clock
from headrace.llm.envs.openenv import is_full
from headrace.watchdog import heartbeat

_RETRY_S = 0.02


class SessionQueue:
    """A worker's waiting episodes. Only the first asks the server again, for up to `limit_s`."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s, self._first, self._has_noted = limit_s, asyncio.Lock(), False

    async def open(self, ask: Callable[[], Awaitable[Any]]) -> tuple[Any, float]:
        """Open an episode with `ask`. Returns the answer, and the seconds spent in the queue."""
        began = clock.now()
        if not self._first.locked() and not is_full(reply := await ask()):
            return reply, 0
        async with self._first:
            give_up_at = clock.now() + self._limit_s
            while is_full(reply := await ask()) and clock.now() < give_up_at:
                if not self._has_noted:
                    self._has_noted = True
                    heartbeat.notify(
                        f"{reply.message}, so episodes wait their turn; to run more at once, raise "
                        "max_concurrent_envs in the server's create_app(), and set "
                        "SUPPORTS_CONCURRENT_SESSIONS = True on its environment"
                    )
                await asyncio.sleep(_RETRY_S)
        return reply, clock.now() - began
