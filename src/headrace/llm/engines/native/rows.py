"""The built-in engine's record of a sequence, and the interface of what runs the model on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from headrace.llm.engines.native.cache import NO_SLOTS
from headrace.llm.model.packing import Ints
from headrace.llm.types import Completion, Request


@dataclass
class OpenSample:
    """One of a request's completions, with its own source of random numbers."""

    index: int
    rng: np.random.Generator
    completion: Completion = field(default_factory=Completion)


@dataclass(eq=False)
class Row:
    """Those samples of one request whose tokens are identical so far."""

    request_id: int
    request: Request
    samples: list[OpenSample]
    tokens: list[int]
    """The prompt, and then what has been sampled."""
    slots: Ints = field(default_factory=lambda: NO_SLOTS)
    """The cache slot of each token that is computed, or is about to be. Never changed in place."""
    computed: int = 0
    state: Any = None
    """Whatever else the decoder needs in order to continue. Only the decoder reads it."""
    is_current: bool = True
    """Whether the current weights computed all of it, so that others may reuse it."""
    key: bytes = b""
    """The tokens that it had when it was queued, for the cache."""
    forks: set[int] = field(default_factory=set)
    """The lengths at which its recurrent state is to be saved, since other prompts part there."""

    @property
    def is_decoding(self) -> bool:
        """Whether only its last token is left to compute."""
        return self.computed == len(self.tokens) - 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_new_tokens - self.generated


Chunk = tuple[Row, int]
"""A row that is being prefilled, and the number of its tokens to compute now."""


class Decoder(Protocol):
    """Runs the model on rows. It reads their `computed`, which the engine advances."""

    bytes_per_token: int
    bytes_per_state: int
    """The size of one row's recurrent state, or 0 if the model has none."""
    reuses_prefixes: bool
    """Whether a row can start from another's slots, and be prefilled in chunks."""
    steps_at_once: int
    """The most tokens that `decode` should be asked for in one call."""

    def reserve(self, slots: int, most_slots: int, most_rows: int) -> None:
        """Make room for this many slots. With 0, free the cache."""

    def arranged(self, rows: list[Row]) -> list[Row]:
        """Take all of the decoding rows, and return them in the order to pass them in."""

    def forward(self, decoding: Sequence[Row], chunks: Sequence[Chunk]) -> Tensor:
        """Return the logits of each decoding row, and then of each chunk that ends its row."""

    def decode(self, rows: Sequence[Row], steps: int, sample: Callable[[Tensor], Tensor]) -> None:
        """Compute several tokens of each row. `sample` turns each step's logits into tokens."""

    def saved_state(self, row: Row) -> Any:
        """Return the row's recurrent state in a form that later steps leave unchanged."""

    def forked_state(self, row: Row) -> Any:
        """Return the `state` for a second row that continues this one."""
