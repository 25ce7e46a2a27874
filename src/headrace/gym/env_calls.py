"""The record of `Trainer.call_envs`, from which new environments catch up with a curriculum."""

import ast
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from headrace.config.objects import UNREADABLE
from headrace.log import ignoring

_MOST_CALLS = 1_000


class EnvCall(NamedTuple):
    """One call of a method of every training environment."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class EnvCalls:
    """The latest calls that succeeded. A checkpoint holds those whose arguments are literals."""

    def __init__(self, stored: list[list[Any]]) -> None:
        self.made: list[EnvCall] = []
        """A worker's factory holds this very object, so a replacement gets every call so far."""
        self._stored: list[list[Any]] = []
        self.lost = sorted({name for name, arguments in stored if arguments is None})
        """The methods whose calls the checkpoint could not hold."""
        for name, arguments in stored:
            if arguments is not None:
                self.add(EnvCall(name, *ast.literal_eval(arguments)))

    def add(self, call: EnvCall) -> None:
        arguments = tuple(map(_plain, call.args)), {k: _plain(v) for k, v in call.kwargs.items()}
        text = None
        with ignoring(*UNREADABLE, because="a resume says that this call is not repeated"):
            ast.literal_eval(repr(arguments))
            text = repr(arguments)
        self.made.append(call)
        self._stored.append([call.name, text])
        if len(self.made) > _MOST_CALLS:  # reading a value at every step must not evict the rest
            names = [each.name for each in self.made]
            oldest = names.index(Counter(names).most_common(1)[0][0])
            del self.made[oldest], self._stored[oldest]

    def state(self) -> list[list[Any]]:
        return list(self._stored)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
