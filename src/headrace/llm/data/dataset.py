"""Reading a data source into a `Dataset`, whatever its format."""

import bisect
import functools
import json
import pickle
import tempfile
import threading
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from headrace.config.section import BUILTIN, EPISODES, HUB, REASONING_GYM
from headrace.diagnose.redact import redact
from headrace.errors import InputError, suggest
from headrace.llm.data import arrow
from headrace.llm.data.data_sets import is_data_set, open_split
from headrace.llm.data.generated import GENERATED
from headrace.llm.data.messages import EXTRA_FIELDS, shown
from headrace.llm.data.reasoning_tasks import generate_rows
from headrace.llm.data.rows import LARGEST_ROW, Keys, Numbered, read_rows, tidy_names, too_large
from headrace.llm.data.totals import without_totals
from headrace.llm.limits import TOO_DEEP, is_too_deep
from headrace.llm.types import Message, Row
from headrace.text import read_text

_SCALARS = {str, int, float, bool, type(None)}
_TRAINING_SEEDS, _HELD_OUT_SEEDS = range(10_000), range(10_000, 10_050)

Validator = Callable[[Any], str | None]
"""Returns what is wrong with a row's answer, or None if a reward can use it."""


class Dataset:
    """A source's rows, checked once and then kept in a temporary file. Any thread may read.

    A `legacy` data set has the rows and the checksum that release 0.1.0 gave, which the runs that
    it began need in order to resume. That release kept closing totals, changed the line ends inside
    cells, and let the datasets package choose the types in a folder.
    """

    def __init__(
        self, source: str, keys: Keys, check: Validator | None = None, *, legacy: bool = False
    ) -> None:
        self.source, self.legacy, self.keys, self._check = source, legacy, keys, check
        self.notes: list[str] = []
        self.prompt_bytes = array("I")
        self.prompt_hashes = array("q")
        """Equal for prompts that differ only in case and spacing, or for such rows if they need no
        prompt. Valid only in this process.
        """
        self.conversations = array("Q")
        """The indices of the rows that have chat messages, or fields that may add to a prompt."""
        self._numbers, self._ends = array("Q"), array("Q", [0])
        self._places: list[tuple[int, str]] = []  # each file's first row, and how to cite a row
        self._file = tempfile.TemporaryFile(prefix="headrace-rows-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._checksum = 0
        self.fields: set[str] = set()
        """The name of every field that at least one row has."""

    @classmethod
    def of_prompts(cls, prompts: Iterable[Any], keys: Keys) -> "Dataset":
        """Return rows that have only a prompt. None is left out, even if it is blank."""
        dataset = cls("the prompts", keys)
        dataset._places.append((0, "the prompt at index"))
        for index, prompt in enumerate(prompts):
            dataset._numbers.append(index)
            dataset._append({keys.prompt: prompt})
        return dataset

    def add(self, rows: Numbered, name: str, unit: str) -> None:
        """Check and append the rows of one file. `unit` is what their numbers count."""
        self._places.append((len(self), place := f"{name}, {unit}"))

        def note(number: int, message: str) -> None:
            self.notes.append(f"{place} {number}: {message}")

        tidy = self._with_tidy_names(rows, place)
        for number, row in without_totals(tidy, self.keys, note, keep=self.legacy):
            self._numbers.append(number)
            self._append(row)

    def _with_tidy_names(self, rows: Numbered, place: str) -> Numbered:
        """Yield the rows that are not blank, with their field names tidied."""

        @functools.lru_cache(256)
        def tidy(given: tuple[str, ...]) -> tuple[str, ...]:
            self.fields.update(names := tidy_names(given, self.keys))
            return names

        for number, row in rows:
            if not any(row.values()) and all(value in (None, "") for value in row.values()):
                continue
            try:
                names = tidy(given := tuple(row))
            except ValueError as problem:
                raise InputError(f"{place} {number}: {problem}") from None
            if names != given:
                renamed = dict(zip(names, row.values(), strict=True))
                if isinstance(row, arrow.DecodedRow):
                    stored = dict(zip(names, row.stored.values(), strict=True))
                    renamed = arrow.DecodedRow(stored, renamed)
                row = renamed
            yield number, row

    def _append(self, given: Row) -> None:
        row, keys = dict(given), self.keys
        try:
            self.prompt_bytes.append(_check_row(row, keys, self._check))
        except ValueError as problem:
            raise InputError(f"{self.where(len(self) - 1)}: {problem}") from None
        prompt = row[keys.prompt] if keys.needs_prompt else _as_text(row)
        self.prompt_hashes.append(_prompt_hash(prompt))
        if keys.needs_prompt and (isinstance(prompt, list) or not EXTRA_FIELDS.isdisjoint(row)):
            self.conversations.append(len(self) - 1)
        if len(packed := pickle.dumps(row)) > LARGEST_ROW:
            raise too_large(self.where(len(self) - 1))
        self._ends.append(self._ends[-1] + self._file.write(packed))
        if isinstance(given, arrow.DecodedRow):  # the legacy checksum is of the unparsed rows
            row = given.stored
            if isinstance(messages := row.get(keys.prompt), list):
                row[keys.prompt] = [_without_nulls(message) for message in messages]
        self._checksum = zlib.crc32(ascii(row).encode(), self._checksum)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        with self._lock:
            self._file.seek(self._ends[index])
            row: Row = pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index]))
        return row

    @property
    def identity(self) -> str:
        """Describes the content, so that a resumed run can tell whether its data changed."""
        return f"{len(self):,} rows with the checksum {self._checksum:08x}"

    def where(self, index: int) -> str:
        """The file and line of a row, for a message."""
        file = bisect.bisect_right(self._places, index, key=lambda place: place[0]) - 1
        return f"{self._places[file][1]} {self._numbers[index]}"


def read_dataset(
    source: str, setting: str, keys: Keys, check: Validator | None = None, *, legacy: bool = False
) -> Dataset:
    dataset = Dataset(source, keys, check, legacy=legacy)

    def add_file(name: str, path: Path) -> None:
        def add_text(file: TextIOWrapper) -> None:
            dataset.add(read_rows(file, name, keys, legacy=legacy), name, "line")

        if arrow.is_parquet(path):
            dataset.add(arrow.read_parquet(path, name, legacy=legacy), name, "row")
        else:
            read_text(path, setting, add_text, dataset.notes)

    is_held_out = setting != "llm.data"
    if source.startswith(REASONING_GYM):
        rows = generate_rows(source, setting, keys, is_held_out=is_held_out)
        dataset.add(enumerate(rows, 1), source, "row")
    elif source == EPISODES:
        seeds = _HELD_OUT_SEEDS if is_held_out else _TRAINING_SEEDS
        dataset.add(enumerate(({"seed": seed} for seed in seeds), 1), source, "row")
    elif source.startswith(BUILTIN):
        if source not in GENERATED:
            hint = suggest(source, [*GENERATED, EPISODES])
            raise InputError(f"{setting}: no data set {source}; {hint}")
        dataset.add(enumerate(GENERATED[source](), 1), source, "row")
    elif is_data_set(source):
        if isinstance(split := open_split(source, setting, legacy=legacy), list):
            for name, path in split:
                add_file(name, Path(path))
        else:
            dataset.add(split, source, "row")
    elif "://" in source:
        fix = f"download it, or name a data set on the hub as {HUB}OWNER/NAME"
        raise InputError(f"{setting}: {redact(source)} is a URL, not a file; {fix}")
    else:
        add_file(source, Path(source))
    if not len(dataset):
        raise InputError(f"{setting}: {source} has no rows")
    return dataset


def _check_row(row: Row, keys: Keys, check: Validator | None) -> int:
    """Check a row, tidy its messages in place, and return the prompt's size in bytes."""
    is_flat = _SCALARS.issuperset(map(type, row.values()))  # most rows are, and this is quicker
    if not is_flat and is_too_deep(row):
        raise ValueError(f"the row is {TOO_DEEP}; flatten it, or keep that field as text")
    prompt = _field(row, keys.prompt, "llm.prompt_key") if keys.needs_prompt else None
    if check and (problem := check(_field(row, keys.answer, "llm.answer_key"))):
        raise ValueError(problem)
    if not keys.needs_prompt:
        return 0
    if not isinstance(prompt, str | list):
        given = json.dumps(prompt, default=str)[:40]
        if isinstance(prompt, dict):
            given += '; from pandas, save with orient="records"'
        wanted = "a string or a list of chat messages"
        raise ValueError(f"{keys.prompt!r} should be {wanted}, not {given}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError(f"{keys.prompt!r} is empty")
    if isinstance(prompt, list):
        row[keys.prompt] = [_message(m, n, keys.prompt) for n, m in enumerate(prompt, 1)]
        prompt = json.dumps(prompt, ensure_ascii=False, default=str)
    try:
        return len(prompt.encode())
    except UnicodeEncodeError:
        problem = "holds half of a surrogate pair, which no tokenizer reads"
        raise ValueError(f"{keys.prompt!r} {problem}") from None


def _as_text(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, sort_keys=True, skipkeys=True, default=str)


def _prompt_hash(prompt: str | list[Message]) -> int:
    """Hash a prompt's words. Its system message is left out, as only one file may have it."""
    if not isinstance(prompt, str):
        asked = [message for message in prompt if message["role"] not in ("system", "developer")]
        prompt = " ".join(map(shown, asked or prompt))
    return hash(" ".join(prompt.casefold().split()))


def _message(message: Any, number: int, key: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{key!r} has no "role" in message {number}')
    is_result = message["role"] in ("tool", "function") and message.get("content") is not None
    has_more = is_result or any(map(message.get, ("tool_calls", "function_call", "refusal")))
    if not isinstance(message.get("content"), str | list) and not has_more:
        raise ValueError(f'{key!r} has no text under "content" in message {number}')
    return dict(_without_nulls(message))


def _without_nulls(message: Any) -> Any:
    """Arrow fills in null for a field that only other messages have, and templates would see it."""
    if not isinstance(message, dict):
        return message
    return {
        name: value for name, value in message.items() if value is not None or name == "content"
    }


def _field(row: Row, key: str, setting: str) -> Any:
    if key not in row:
        fix = f"fix the row or set {setting}: {suggest(key, [name[:40] for name in row][:50])}"
        raise ValueError(f"the row has no field {key!r}; {fix}")
    return row[key]
