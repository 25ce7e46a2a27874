"""A kept step as a replay reads it, and what the replay finds."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from headrace.analysis.settings import read_settings

MOST_SHOWN = 10
"""The number of tokens or transitions that a result lists."""

Entry = dict[str, Any]
"""A group, a token or a transition. Its `share` is NaN where the gradient is not finite."""


@dataclass(frozen=True)
class KeptStep:
    """A verified folder in a run's `replay/`."""

    run: Path
    folder: Path
    manifest: dict[str, Any]

    def groups(self, *keys: str) -> list[Entry]:
        """Return these keys of each of the batch's groups, as `groups.jsonl` has them."""
        return [{key: group[key] for key in keys} for group in self.manifest["groups"]]

    def current_setting(self, name: str) -> str | None:
        """Read a setting from the run's `config.toml`, which knows where a file has moved to."""
        value = read_settings(self.run).get(name)
        return None if value is None else str(value)


class Explanation(NamedTuple):
    """Why a gradient is large or is not finite, and what to change."""

    cause: str
    fix: str


@dataclass(frozen=True)
class Attribution:
    """What a workload found by running a kept step again."""

    grad_norm: float
    tolerance: float
    """The relative difference from the logged norm that rounding can explain."""
    advice: Explanation
    groups: list[Entry]
    tokens: list[Entry] = field(default_factory=list)
    transitions: list[Entry] = field(default_factory=list)


@dataclass(frozen=True)
class Replay:
    """The result of `headrace replay`. Its fields are the keys of the JSON."""

    step: int
    reason: str
    grad_norm: float
    logged_grad_norm: float
    usual_grad_norm: float
    reproduced: bool
    update: dict[str, float] | None
    """Which of a language model's several updates was run again: `number`, `of`, `grad_norm`."""
    groups: list[Entry]
    tokens: list[Entry]
    transitions: list[Entry]
    cause: str
    fix: str


def number(stored: float | None) -> float:
    """Read a number from JSON, where null stands for one that is not finite."""
    return math.nan if stored is None else stored


def largest_first(entries: list[Entry]) -> list[Entry]:
    """Sort by the size of the share, after those that make the gradient non-finite."""

    def rank(entry: Entry) -> tuple[bool, float]:
        return entry["finite"], -abs(entry["share"]) if math.isfinite(entry["share"]) else 0

    return sorted(entries, key=rank)


def row_name(entry: Entry) -> str:
    return f"{entry['row']} of {entry['source']}" if "source" in entry else str(entry["row"])
