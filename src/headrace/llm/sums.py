"""Generated two-digit sums, for the `arithmetic` recipe."""

import itertools
import random

from headrace.llm.types import Row

_HELD_OUT_PAIRS = 200


def sums(split: str) -> list[Row]:
    """No held-out pair of numbers is among the training rows, in either order."""
    rng = random.Random(0)
    pairs = list(itertools.combinations_with_replacement(range(10, 100), 2))
    # Only `random()` is promised to give the same numbers in every Python release.
    pairs.sort(key=lambda _: rng.random())
    pairs = [(a, b) if rng.random() < 0.5 else (b, a) for a, b in pairs]
    chosen = pairs[:_HELD_OUT_PAIRS] if split == "test" else pairs[_HELD_OUT_PAIRS:]
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in chosen]
