"""Finding an episode's key in a global, where other episodes of its process would use it."""

import os
import re
import sys
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from headrace.llm.agents.types import AgentResult
from headrace.log import ignoring

FIX = (
    "to run hundreds at once, build a client in each episode and pass it to what uses it; with "
    "OpenAI's Agents SDK, that is model=OpenAIResponsesModel(endpoint.model, client)"
)
_DEPTH = 4  # as in agent.model.client.api_key, with one to spare
_MOST_FIELDS = 200  # a larger dict is data
_KEY_FIELD = re.compile("key|token|auth|secret", re.IGNORECASE)


class KeyInGlobal(NamedTuple):
    """The result of an episode in whose process a key has been found, and where that was."""

    result: AgentResult
    where: str


def described(where: str) -> str:
    return f"keeps its key in {where}, so each episode needs a process to itself"


def in_environment(keys: Collection[str]) -> str | None:
    names = (name for name, value in os.environ.copy().items() if value in keys)
    return next((f"os.environ[{name!r}]" for name in names), None)


def in_modules(keys: Collection[str]) -> str | None:
    """Search each module's variables, and what they hold. This is not quick."""
    for module_name, module in list(sys.modules.items()):
        is_theirs = module_name.startswith("headrace_")
        for name, value in _items(module):
            if not str(name).startswith("__") and _holds(value, keys, _DEPTH if is_theirs else 1):
                if module_name.startswith("agents."):
                    return "the Agents SDK's default client"
                return f"the global `{name}`" if is_theirs else f"{module_name}.{name}"
    return None


def _holds(value: Any, keys: Collection[str], depth: int) -> bool:
    """Whether a value is a key, or has one where a client would: in a field named for it."""
    if type(value) is str:
        return value in keys
    if not depth or type(value) in (FunctionType, ModuleType) or issubclass(type(value), type):
        return False
    return any(
        _holds(part, keys, depth - 1)
        for name, part in _items(value)[:_MOST_FIELDS]
        if type(part) is not str or _KEY_FIELD.search(str(name))
    )


def _items(value: Any) -> list[tuple[Any, Any]]:
    """A dict's items, or an object's attributes. `vars` would wake a lazy module or a proxy."""
    if type(value) is dict:
        return list(value.items())
    if type(value).__dictoffset__:
        with ignoring(Exception, because="the class may define `__dict__` itself"):
            return list(object.__getattribute__(value, "__dict__").items())
    return []
