"""Reading the completions of a range of steps from `groups.jsonl`, however large that is."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from headrace.analysis.learning.series import Steps, number
from headrace.diagnose.failure import shorten
from headrace.log import ignoring

_MOST_GROUPS = 200
_PROMPT_CHARACTERS, _COMPLETION_CHARACTERS = 80, 200


@dataclass(frozen=True)
class LoggedCompletion:
    """One scored completion from training."""

    step: int
    row: int
    prompt: str
    text: str
    """Everything that the model wrote in the episode."""
    reward: float
    parts: dict[str, float]
    correct: bool | None
    """None unless a reward said so."""
    is_cut: bool
    source: str = ""

    @property
    def row_name(self) -> str:
        return f"{self.row} of {self.source}" if self.source else str(self.row)

    def __str__(self) -> str:
        prompt = shorten(self.prompt, _PROMPT_CHARACTERS)
        verdict = {None: "", True: ", correct", False: ", wrong"}[self.correct]
        about = f"step {self.step}, row {self.row_name}, reward {number(self.reward)}{verdict}"
        return f"{prompt!r} -> {shorten(self.text, _COMPLETION_CHARACTERS)!r} ({about})"


def read_groups(path: Path, steps: Steps) -> list[list[LoggedCompletion]]:
    """Return the groups that ended in these steps, or an even sample of them if there are many."""
    if not path.is_file():
        return []
    with path.open("rb") as file:
        offsets = range(path.stat().st_size)
        start, end = (
            bisect_left(offsets, step, key=lambda offset: _step_from(file, offset))
            for step in map(float, (steps.first, steps.last + 1))
        )
        groups, stride, offset = [], (end - start) // _MOST_GROUPS, start
        while offset < end and (record := next(_records_from(file, offset), None)):
            offset = max(file.tell(), offset + stride)
            with ignoring(LookupError, TypeError, ValueError, because="the line was edited"):
                if record["step"] <= steps.last and record["ending"] != "unfinished":
                    groups.append(_samples(record))
    return [group for group in groups if group]


def _step_from(file: BinaryIO, offset: int) -> float:
    return float(next(_records_from(file, offset), {}).get("step", "inf"))


def _records_from(file: BinaryIO, offset: int) -> Iterator[dict[str, Any]]:
    """Yield the records whose lines begin at `offset` or later."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    for line in file:
        record = None
        with ignoring(ValueError, because="a crash cut the line short"):
            record = json.loads(line)
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record


def _samples(record: dict[str, Any]) -> list[LoggedCompletion]:
    texts = [
        "\n".join(message["content"] for message in messages if message["role"] == "assistant")
        for messages in record.get("messages", [])
    ] or record.get("completions", [])
    parts, correct = dict(record.get("reward_parts", {})), record.get("correct")
    return [
        LoggedCompletion(
            step=record["step"],
            row=int(record["row"]),
            prompt=str(record.get("prompt", "")),
            text=str(text),
            reward=float(reward),
            parts={name: float(v[at]) for name, v in parts.items() if v[at] is not None},
            correct=None if not correct or correct[at] is None else bool(correct[at]),
            is_cut=record["finish_reasons"][at] == "length",
            source=str(record.get("source", "")),
        )
        for at, (text, reward) in enumerate(zip(texts, record["rewards"], strict=False))
        if reward is not None
    ]
