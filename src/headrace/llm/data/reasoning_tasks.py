"""Generating rows from reasoning-gym's tasks: `reasoning-gym:TASK[,TASK...][?OPTION=VALUE&...]`.

The library is imported only in a child process, since it is slow to import, and since some tasks
give the same rows twice only if string hashes are fixed.
"""

import ast
import dataclasses
import functools
import importlib.util
import itertools
import random
import zlib
from collections.abc import Iterator
from typing import Any

from headrace.config.objects import UNREADABLE
from headrace.config.section import REASONING_GYM
from headrace.errors import InputError, suggest
from headrace.llm.data.rows import Keys
from headrace.llm.types import Row
from headrace.sandbox.pool import run_once
from headrace.sandbox.user_code import as_input_error

_INSTRUCTION = "Put your final answer between <answer> and </answer>."
_TRAINING_ROWS, _HELD_OUT_ROWS, _MOST_ROWS = 500, 100, 1_000_000
_HELD_OUT_ONE_IN = 5
_MOST_MISSES = 200
_TIMEOUT_S = 3600


def scorer(*, is_sandboxed: bool) -> str:
    """Name the function behind the `reasoning_gym` reward, without importing it."""
    _require_library("llm.reward")
    if not is_sandboxed:
        raise InputError(
            "reasoning-gym's scorers may run the model's text as Python, so they need a process of "
            "their own; set rollout.reward_processes to 1 or more"
        )
    return "headrace.llm.rewards.reasoning_gym:score"


def _require_library(setting: str) -> None:
    if not importlib.util.find_spec("reasoning_gym"):
        raise InputError(f"{setting} needs reasoning-gym; install headrace[reasoning-gym]")


def generate_rows(source: str, setting: str, keys: Keys, *, is_held_out: bool) -> list[Row]:
    _require_library(setting)
    names, _, query = source.removeprefix(REASONING_GYM).partition("?")
    options = dict(_option(part, setting) for part in query.split("&") if part.strip())
    size = options.pop("size", _HELD_OUT_ROWS if is_held_out else _TRAINING_ROWS)
    seed = options.pop("seed", 0)
    if type(size) is not int or not 1 <= size <= _MOST_ROWS:
        raise InputError(f"{setting}: size should be from 1 to {_MOST_ROWS:,}, not {size!r}")
    if type(seed) is not int:
        raise InputError(f"{setting}: seed should be a whole number, not {seed!r}")
    tasks = list(dict.fromkeys(name.strip() for name in names.split(",")))
    work = functools.partial(_generate, tasks, options, size, seed, is_held_out, setting)
    return [
        {keys.prompt: f"{entry['question'].rstrip()}\n\n{_INSTRUCTION}"}
        | {keys.answer: entry["answer"], "task": task, "options": own, "entry": entry}
        for task, own, entry in run_once(work, setting, _TIMEOUT_S, env={"PYTHONHASHSEED": "0"})
    ]


def _option(text: str, setting: str) -> tuple[str, Any]:
    """Read `name=value`. The value is a Python literal, `true`, `false`, or else text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        example = f"{REASONING_GYM}chain_sum?max_terms=3&size=200"
        raise InputError(f"{setting}: the option {name!r} has no value; write as in {example}")
    try:
        return name, ast.literal_eval(value.title() if value in ("true", "false") else value)
    except UNREADABLE:
        return name, value


def _generate(
    tasks: list[str], options: dict[str, Any], size: int, seed: int, is_held_out: bool, setting: str
) -> list[tuple[str, dict[str, Any], Row]]:
    """Return each row's task, that task's options, and its entry. The tasks take turns."""
    with as_input_error(f"{setting}: reasoning-gym failed to load"):
        own = _options_by_task(tasks, options, setting)
    entries = {task: _entries(task, own[task], size, seed, is_held_out, setting) for task in tasks}
    turns = itertools.islice(itertools.cycle(tasks), size)
    return [(task, own[task], next(entries[task])) for task in turns]


def _options_by_task(
    tasks: list[str], options: dict[str, Any], setting: str
) -> dict[str, dict[str, Any]]:
    """Check the names, and give each option to the tasks that have it."""
    from reasoning_gym.factory import DATASETS

    known = {}
    for task in tasks:
        if task == "composite":
            example = f"{REASONING_GYM}chain_sum,leg_counting"
            raise InputError(f"{setting}: to mix tasks, list them, as in {example}")
        if task not in DATASETS:
            hint = suggest(task, DATASETS.keys() - {"composite"})
            raise InputError(f"{setting}: reasoning-gym has no task {task!r}; {hint}")
        known[task] = {field.name for field in dataclasses.fields(DATASETS[task][1])}
    every = set().union(*known.values())
    for name in options:
        if name not in every:
            hint = suggest(name, every)
            raise InputError(f"{setting}: {' or '.join(tasks)} has no option {name!r}; {hint}")
    return {task: {k: v for k, v in options.items() if k in known[task]} for task in tasks}


def _entries(
    task: str, options: dict[str, Any], size: int, seed: int, is_held_out: bool, setting: str
) -> Iterator[Row]:
    """Yield a task's entries for training, or those that are held out.

    A question's own text decides which it is, so the two never share one, whatever their options.
    """
    import reasoning_gym

    # The library seeds entry i with seed + i, so neighbouring seeds would give the same entries.
    first = zlib.crc32(str(seed).encode()) // 2
    attempts, misses = 2 * _HELD_OUT_ONE_IN * size + _MOST_MISSES, 0
    with as_input_error(f"{setting}: {task} cannot generate its rows; check its options"):
        dataset = reasoning_gym.create_dataset(task, size=attempts, seed=first, **options)
        for index in range(attempts):
            random.seed(first + index)  # some tasks also draw from the global generator
            entry = dataset[index]
            words = " ".join(entry["question"].casefold().split())
            if (zlib.crc32(words.encode()) % _HELD_OUT_ONE_IN == 0) == is_held_out:
                misses = 0
                yield entry
            elif (misses := misses + 1) == _MOST_MISSES:
                break
    raise InputError(f"{setting}: {task} has too few questions to hold some out; widen its options")
