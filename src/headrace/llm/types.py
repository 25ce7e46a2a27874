"""The vocabulary of the language-model workload."""

from dataclasses import dataclass, field
from typing import Any, Literal

Row = dict[str, Any]
Message = dict[str, Any]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """For `samples` completions of one prompt."""

    prompt: list[int]
    samples: int
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    seed: tuple[int, ...]


@dataclass
class Completion:
    """Includes the token that stopped it. The three lists have an entry for each token."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Problem:
    """A task's payload."""

    request: Request
    row: Row
    messages: list[Message]


@dataclass(frozen=True)
class Scored:
    """A group's payload."""

    prompt: list[int]
    completions: list[Completion]
    advantages: list[float | None]
    """None for a completion that is left out of the loss and of its denominator."""
