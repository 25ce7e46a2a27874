"""Generated rows, for the built-in recipes."""

import functools
import itertools
import json
import random

from headrace.config.section import BUILTIN
from headrace.llm.types import Row

_HELD_OUT_PAIRS = 200
_CITIES = ("Paris", "Rome", "Tokyo", "Cairo", "Lima", "Oslo", "Delhi", "Madrid", "Berlin", "Sydney")


def _pairs(split: str) -> list[tuple[int, int]]:
    """Pairs of two-digit numbers. No held-out pair is among the training pairs, in either order."""
    rng = random.Random(0)
    pairs = list(itertools.combinations_with_replacement(range(10, 100), 2))
    # Only `random()` is promised to give the same numbers in every Python release.
    pairs.sort(key=lambda _: rng.random())
    pairs = [(a, b) if rng.random() < 0.5 else (b, a) for a, b in pairs]
    return pairs[:_HELD_OUT_PAIRS] if split == "test" else pairs[_HELD_OUT_PAIRS:]


def sums(split: str) -> list[Row]:
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in _pairs(split)]


def products(split: str) -> list[Row]:
    """Products that a small model needs the calculator for. Each prompt shows it in use once."""
    call = {"name": "calculator", "arguments": {"expression": "12 * 34"}}
    shown = [
        {"role": "user", "content": "What is 12 times 34?"},
        {"role": "assistant", "content": f"<tool_call>{json.dumps(call)}</tool_call>"},
        {"role": "tool", "content": "408"},
        {"role": "assistant", "content": "It is 408."},
    ]
    pairs = _pairs(split)[: 50 if split == "test" else None]
    return [
        {
            "prompt": [*shown, {"role": "user", "content": f"What is {a} times {b}?"}],
            "answer": str(a * b),
        }
        for a, b in pairs
        if {a, b} != {12, 34}
    ]


def orders(split: str) -> list[Row]:
    """Orders that are on trucks. They have no prompt, since an agent writes that."""
    return [
        {"order": f"{'BCDE'[b % 4]}{a}", "truck": f"T{b}", "city": _CITIES[(a + b // 4) % 10]}
        for a, b in _pairs(split)[: 50 if split == "test" else None]
    ]


GENERATED = {
    f"{BUILTIN}{make.__name__}-{split}": functools.partial(make, split)
    for make in (sums, products, orders)
    for split in ("train", "test")
}
