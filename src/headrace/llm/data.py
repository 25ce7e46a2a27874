"""Reading rows, and refusing the ones that could not be trained on."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.config.section import BUILTIN
from headrace.errors import InputError, suggest
from headrace.llm.sums import sums
from headrace.llm.types import Row
from headrace.text import is_unicode, read_lines

_GENERATED = {f"{BUILTIN}sums-train": "train", f"{BUILTIN}sums-test": "test"}
_ONE_A_LINE = "a JSONL file has one JSON object on each line"


@dataclass(frozen=True)
class Dataset:
    source: str
    rows: list[Row]
    lines: list[int]

    def where(self, index: int) -> str:
        return f"{self.source}, line {self.lines[index]}"

    def column(self, key: str, setting: str) -> Iterator[tuple[int, Any]]:
        for index, row in enumerate(self.rows):
            if key not in row:
                raise InputError(
                    f"{self.where(index)}: the row has no field {key!r}; "
                    f"fix the row or set {setting}: {suggest(key, row)}"
                )
            yield index, row[key]


def read_dataset(source: str, setting: str, prompt_key: str) -> Dataset:
    if source in _GENERATED:
        numbered = list(enumerate(sums(_GENERATED[source]), 1))
    elif source.startswith(BUILTIN):
        raise InputError(f"{setting}: no data set {source}; {suggest(source, _GENERATED)}")
    else:
        numbered = list(_read_jsonl(Path(source), setting))
    if not numbered:
        raise InputError(f"{setting}: {source} has no rows")
    dataset = Dataset(source, [row for _, row in numbered], [line for line, _ in numbered])
    for index, prompt in dataset.column(prompt_key, "llm.prompt_key"):
        if problem := _prompt_problem(prompt):
            raise InputError(f"{dataset.where(index)}: {prompt_key!r} {problem}")
    return dataset


def _read_jsonl(path: Path, setting: str) -> Iterator[tuple[int, Row]]:
    for number, line in read_lines(path, setting):
        # Files joined with `cat` keep a byte-order mark at each seam.
        if not (line := line.removeprefix("\ufeff").rstrip()):
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = str(error).replace("line 1 ", "").partition(" (char")[0]
            message = f"{path}, line {number}: not valid JSON ({reason}); {_ONE_A_LINE}"
            raise InputError(message) from None
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}: not an object; {_ONE_A_LINE}")
        yield number, row


def _prompt_problem(prompt: Any) -> str | None:
    if not isinstance(prompt, str | list):
        return f"should be a string or a list of chat messages, not {json.dumps(prompt)[:40]}"
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        return "is empty"
    for number, message in enumerate(prompt if isinstance(prompt, list) else [], 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            return f'has no "role" in message {number}'
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            return f'has no text under "content" in message {number}'
    if not is_unicode(
        prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
    ):
        return "holds half of a surrogate pair, which no tokenizer reads"
    return None
