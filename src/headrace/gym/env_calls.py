"""The record of `Trainer.call_envs`, from which new environments catch up with a curriculum."""

import ast
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from headrace.config.objects import UNREADABLE
from headrace.log import ignoring

MOST_CALLS = 1_000


class EnvCall(NamedTuple):
    """One call of a method of every training environment."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class EnvCalls:
    """The latest calls that succeeded. A checkpoint holds those whose arguments are literals."""

    def __init__(self, stored: list[list[Any]]) -> None:
        self.made: deque[EnvCall] = deque(maxlen=MOST_CALLS)
        """A worker's factory holds this very object, so a replacement gets every call so far."""
        self._stored: deque[list[Any]] = deque(maxlen=MOST_CALLS)
        self.lost = sorted({name for name, arguments in stored if arguments is None})
        """The methods whose calls the checkpoint could not hold."""
        for name, arguments in stored:
            if arguments is not None:
                self.add(EnvCall(name, *ast.literal_eval(arguments)))

    def add(self, call: EnvCall) -> None:
        self.made.append(call)
        arguments = tuple(map(_plain, call.args)), {k: _plain(v) for k, v in call.kwargs.items()}
        text = None
        with ignoring(*UNREADABLE, because="a resume says that this call is not repeated"):
            ast.literal_eval(repr(arguments))
            text = repr(arguments)
        self._stored.append([call.name, text])

    def state(self) -> list[list[Any]]:
        return list(self._stored)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
