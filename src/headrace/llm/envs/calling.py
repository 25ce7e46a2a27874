"""Calling an environment's methods and tools, which may be plain or `async`."""

import inspect
from collections.abc import Callable
from typing import Any

from headrace.llm.rollout.event_loop import outside_any_loop


async def call_or_await(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain function runs on this thread, and may run an event loop of its own."""
    with outside_any_loop():
        result = function(*args, **kwargs)
    return await result if inspect.iscoroutine(result) else result
