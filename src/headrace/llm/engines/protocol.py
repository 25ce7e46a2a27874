"""What every generation engine shares: its interface, and the rule for where a completion ends."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from headrace.llm.types import Completion, Request
from headrace.runtime.weights import Weights

Finished = tuple[int, int, Completion]
"""A request's id, the index of one of its samples, and that sample's completion."""


class Engine(Protocol):
    """Generates completions for many requests at once, and accepts new weights while it does.

    The rollout worker calls these methods from one thread. `test_engine_contract.py` tests what
    they promise.
    """

    notes: list[str]
    """Messages to show the user at the start, such as a warning that a slow path is in use."""
    dtype: torch.dtype
    """The dtype that the engine computes in, and in which the learner should send weights."""
    max_sequences: int
    """The largest number of completions that the engine decodes at once."""

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""

    def submit(self, request_id: int, request: Request) -> None:
        """Queue a request, and return at once."""

    def cancel(self, request_id: int) -> None:
        """Drop a request's unfinished completions. Its id may then be used again."""

    def step(self) -> list[Finished]:
        """Work or wait briefly, and return the completions that have finished.

        The engine must call `heartbeat.beat()` whenever it samples tokens.
        """

    def load_weights(self, weights: Weights) -> None:
        """Load and verify weights, and use them from the next token on. Wakes a sleeping engine."""

    def clear_cache(self) -> None:
        """Let go of the prefixes that it has kept, if that is cheap. Never called when busy."""

    def sleep(self) -> None:
        """Free as much memory as possible until the next `load_weights`. Never called when busy."""

    def set_threads(self, count: int) -> None:
        """Set the number of CPU threads to compute with."""

    def close(self) -> None: ...


class StopConditions:
    """The end tokens and stop strings of a run. A tokenizer is needed for strings and `text`."""

    def __init__(self, tokens: frozenset[int], strings: Sequence[str] = (), tokenizer: Any = None):
        self.tokens, self.strings, self._tokenizer = tokens, strings, tokenizer
        # A token is at least one byte. The extra token keeps a leading space from being trimmed.
        self._tail_tokens = max((len(string.encode()) for string in strings), default=0) + 1

    def of(self, request: Request) -> "StopConditions":
        """These conditions, with the request's own stop strings."""
        if not request.stop:
            return self
        return StopConditions(self.tokens, [*self.strings, *request.stop], self._tokenizer)

    def has_stopped(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.tokens:
            return True
        if not self.strings:
            return False
        tail = self._decode(tokens[-self._tail_tokens :])
        return any(string in tail for string in self.strings)

    def text(self, tokens: list[int]) -> str:
        """Decode a completion, without its end token or any text after a stop string."""
        text = self._decode(tokens[:-1] if tokens[-1] in self.tokens else tokens)
        ends = [text.index(string) + len(string) for string in self.strings if string in text]
        return text[: min(ends, default=len(text))]

    def _decode(self, tokens: list[int]) -> str:
        # Special tokens are kept, because tags such as <think> are special in some vocabularies.
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
