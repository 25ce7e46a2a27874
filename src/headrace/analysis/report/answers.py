"""Pairs each held-out row's answer in a run's first evaluation with its answer in the last.

Only those two files of `evals/` are read, and only the rows that are shown are kept whole.
"""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from headrace.analysis.answers import answered_steps, answers_file
from headrace.analysis.report.completions import completion, has_completions, label, prompt
from headrace.analysis.report.sampling import evenly_spaced
from headrace.log import ignoring
from headrace.telemetry.events import Record
from headrace.telemetry.jsonl import read_jsonl

# By whether a row was right before and after: the filter's name, and how many rows it shows.
_FILTERS = {
    (True, False): ("Right to wrong", 200),
    (False, True): ("Wrong to right", 100),
    (False, False): ("Still wrong", 50),
    (True, True): ("Still right", 50),
}
_FILTERS_OF_ONE_EVALUATION = {(False, False): ("Wrong", 100), (True, True): ("Right", 50)}


class _Key(NamedTuple):
    """What a row must share with a row of another evaluation for the two to be paired."""

    set: str
    row: str
    prompt_hash: int


class _Evaluation(NamedTuple):
    step: int
    path: Path
    is_right: dict[_Key, bool]


def read_answers(folder: Path) -> Record | None:
    """Return the page's data on held-out answers, or None if the run saved none."""
    files = [(step, answers_file(folder, step)) for step in answered_steps(folder)]
    if not (first := _first_readable(files)):
        return None
    last = _first_readable(file for file in reversed(files) if file[0] > first.step)
    evaluations = [first, last] if last else [first]
    before, after = first.is_right, evaluations[-1].is_right
    keys: dict[tuple[bool, bool], list[_Key]] = {outcome: [] for outcome in _FILTERS}
    for key in after:
        if key in before:
            keys[before[key], after[key]].append(key)

    filters = _FILTERS if last else _FILTERS_OF_ONE_EVALUATION
    shown = {outcome: evenly_spaced(keys[outcome], most) for outcome, (_, most) in filters.items()}
    wanted = {key for chosen in shown.values() for key in chosen}
    lines = [_lines_of(wanted, evaluation.path) for evaluation in evaluations]
    return {
        "steps": [evaluation.step for evaluation in evaluations],
        "unpaired": len(before.keys() ^ after.keys()),
        "filters": [
            {"name": name, "count": len(keys[outcome]), "rows": _rows(shown[outcome], lines)}
            for outcome, (name, _) in filters.items()
        ],
    }


def _first_readable(files: Iterable[tuple[int, Path]]) -> _Evaluation | None:
    for step, path in files:
        if is_right := {key: _is_right(line) for key, line in _lines(path)}:
            return _Evaluation(step, path, is_right)
    return None


def _lines(path: Path) -> Iterator[tuple[_Key, Record]]:
    """Yield the lines of an evaluation that have an answer and say whether it is correct."""
    with ignoring(OSError, because="the report does without a file that it cannot read"):
        for line in read_jsonl(path):
            correct = line.get("correct")
            if "row" in line and has_completions(line) and correct and isinstance(correct, list):
                names = str(line.get("set", "eval")), str(line["row"])
                yield _Key(*names, hash(str(line.get("prompt")))), line


def _lines_of(keys: Collection[_Key], path: Path) -> dict[_Key, Record]:
    return {key: line for key, line in _lines(path) if key in keys}


def _is_right(line: Record) -> bool:
    """A row with several completions is right if most of them are."""
    return 2 * sum(map(bool, line["correct"])) > len(line["correct"])


def _rows(keys: list[_Key], evaluations: list[dict[_Key, Record]]) -> list[Record]:
    return [
        {
            "set": label(key.set),
            "row": label(key.row),
            "prompt": prompt(evaluations[0][key]),
            "answers": [_answer(lines[key]) for lines in evaluations],
        }
        for key in keys
        if all(key in lines for lines in evaluations)  # a live run may have replaced a file
    ]


def _answer(line: Record) -> Record:
    """Return a completion that is right if the row is, and how many of the row's are."""
    correct = list(map(bool, line["correct"]))
    typical = completion(line, correct.index(_is_right(line)))
    return typical | {"right": sum(correct), "samples": len(correct)}
