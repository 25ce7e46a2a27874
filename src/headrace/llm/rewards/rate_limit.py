"""Dividing `llm.rate_limit` among a run's workers.

Each worker keeps to its own share, so workers never wait for each other, and one that dies takes
nothing from the rest.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.errors import InputError, suggest

if TYPE_CHECKING:
    from headrace.config.judge import RateLimitConfig

DEFAULT_CONCURRENCY = 64


@dataclass(frozen=True)
class RateLimit:
    """One worker's share of the limits."""

    rewards: frozenset[str] = frozenset()
    """The names of the rewards that share it."""
    per_second: float | None = None
    concurrency: int = DEFAULT_CONCURRENCY
    retry_s: float = 0.0


def divide(
    limit: "RateLimitConfig", workers: int, names: Collection[str], by_default: Collection[str]
) -> RateLimit:
    """Return a worker's share. `by_default` are those of the rewards that may call a server."""
    chosen = [name.rpartition(":")[2] for name in limit.rewards]
    for name in chosen:
        if name not in names:
            raise InputError(
                f"llm.rate_limit.rewards: llm.reward has no {name!r}; {suggest(name, names)}"
            )
    if not (limit.per_second or limit.max_concurrency):
        return RateLimit(retry_s=limit.retry_s)
    if not (rewards := frozenset(chosen or by_default)):
        raise InputError(
            "llm.rate_limit applies to the judge and to your own functions in llm.reward, "
            "and there are none; remove it"
        )
    concurrency = limit.max_concurrency // workers if limit.max_concurrency else DEFAULT_CONCURRENCY
    if not concurrency:
        raise InputError(
            f"llm.rate_limit.max_concurrency is {limit.max_concurrency}, and each of the {workers} "
            "rollout and evaluation workers needs at least 1; raise it, or use fewer workers"
        )
    per_second = limit.per_second and limit.per_second / workers
    if per_second and per_second > 1 and workers > 1:
        per_second = math.floor(per_second)  # at 2.5 each, two workers start 6 in some seconds
    return RateLimit(rewards, per_second, concurrency, limit.retry_s)
