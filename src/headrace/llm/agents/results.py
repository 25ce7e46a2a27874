"""Reading what an agent gave back."""

from collections.abc import Mapping
from typing import Any

from headrace.diagnose.failure import Cause
from headrace.llm import limits
from headrace.llm.agents.types import AgentResult
from headrace.llm.rewards.results import as_result

_HIDDEN = "[redacted]"


def as_agent_result(value: Any, longest: int) -> AgentResult:
    if value is None:
        return None
    if isinstance(value, str):
        if len(value) > longest:
            return too_long(longest)
        return limits.valid_text(str.__str__(value))  # the worker may not know a subclass
    if isinstance(value, Mapping) or hasattr(value, "__float__"):
        return as_result(value, "the agent returned")
    return Cause(
        "TypeError",
        f"the agent returned {limits.excerpt(value)}, of type {type(value).__name__}; "
        'return a reward (a number, or a dict with a "score"), the final answer as text, or None',
    )


def without_key(cause: Cause, key: str) -> Cause:
    """Hide the episode's key, and the secrets that this process knows of."""
    message, stack = cause.message.replace(key, _HIDDEN), cause.traceback
    return Cause(cause.type, message, stack and stack.replace(key, _HIDDEN)).redacted()


def too_long(longest: int) -> Cause:
    message = f"the agent's answer has more than {longest:,} characters"
    return Cause("ValueError", f"{message}; shorten it, or raise llm.max_episode_tokens")
