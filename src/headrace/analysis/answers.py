"""The answers of each evaluation, in `evals/step-N.jsonl`, and their change since step 0."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from headrace.analysis.intervals import paired_interval, with_interval
from headrace.core.types import Metrics
from headrace.posix import replacing
from headrace.telemetry.jsonl import JsonlWriter, read_jsonl

EVALS = "evals"
NOT_COMPARABLE = (
    "there is no eval/accuracy_change, because step 0 was evaluated on other rows, or with other "
    "settings"
)

Answer = dict[str, Any]
"""One held-out row's line."""


def answers_file(run: Path, step: int) -> Path:
    return run / EVALS / f"step-{step}.jsonl"


def answered_steps(run: Path) -> list[int]:
    return steps_of_files(run / EVALS, ".jsonl")


def steps_of_files(folder: Path, suffix: str) -> list[int]:
    """List each N for which the folder has `step-N` with this suffix."""
    pattern = re.compile(rf"step-(0|[1-9][0-9]*){re.escape(suffix)}")
    return sorted(int(match[1]) for p in folder.glob("*") if (match := pattern.fullmatch(p.name)))


def write_answers(path: Path, answers: Sequence[Answer]) -> None:
    """Write a file of answers whole or not at all."""
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as draft, closing(JsonlWriter(draft)) as writer:
        for answer in answers:
            writer.write(answer)
        writer.flush_to_disk()


def accuracy_change(start: Path, answers: Sequence[Answer], sets: Collection[str]) -> Metrics:
    """Compare answers with those in the file `start`, over all rows and in each of the named sets.

    Rows are paired by their `key`, so those that only one of the two has are left out.
    """
    before: dict[str, deque[float]] = defaultdict(deque)  # a row may be there twice
    for line in read_jsonl(start):
        if "key" in line:
            before[line["key"]].append(fmean(line["correct"]))
    changes: dict[str, list[float]] = defaultdict(list)
    for answer in answers:
        if earlier := before[answer["key"]]:
            change = fmean(answer["correct"]) - earlier.popleft()
            changes["eval/"].append(change)
            if answer["set"] in sets:
                changes[f"eval/{answer['set']}/"].append(change)
    metrics = Metrics()
    for prefix, rows in changes.items():
        metrics |= with_interval(f"{prefix}accuracy_change", fmean(rows), paired_interval(rows))
        metrics[f"{prefix}paired_rows"] = len(rows)
    return metrics
