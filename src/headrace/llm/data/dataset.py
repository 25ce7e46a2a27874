"""`Dataset`, which holds the checked rows of one source."""

import bisect
import functools
import hashlib
import itertools
import json
import pickle
import tempfile
import threading
import weakref
import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from headrace.errors import InputError
from headrace.llm.data import arrow
from headrace.llm.data.fields import WholeConversation
from headrace.llm.data.messages import EXTRA_FIELDS, shown
from headrace.llm.data.row_checks import (
    Validator,
    check_row,
    is_trained,
    optional_prompt,
    without_nulls,
)
from headrace.llm.data.rows import LARGEST_ROW, Keys, Numbered, tidy_names, too_large
from headrace.llm.data.totals import without_totals
from headrace.llm.types import Message, Row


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
        prompt.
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
            self.prompt_bytes.append(check_row(row, keys, self._check))
        except ValueError as problem:
            raise InputError(f"{self.where(len(self) - 1)}: {problem}") from None
        prompt = row[keys.prompt] if keys.needs_prompt else _as_text(row)
        self.prompt_hashes.append(_prompt_hash(_first_prompt(row, keys) or prompt))
        if keys.needs_prompt and (isinstance(prompt, list) or not EXTRA_FIELDS.isdisjoint(row)):
            self.conversations.append(len(self) - 1)
        try:
            packed = pickle.dumps(row)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.where(len(self) - 1)}: a field cannot be sent to another process "
                f"({error}); keep only data in a row"
            ) from None
        if len(packed) > LARGEST_ROW:
            raise too_large(self.where(len(self) - 1))
        self._ends.append(self._ends[-1] + self._file.write(packed))
        if isinstance(given, arrow.DecodedRow):  # the legacy checksum is of the unparsed rows
            row = given.stored
            if isinstance(messages := row.get(keys.prompt), list):
                row[keys.prompt] = [without_nulls(message) for message in messages]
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

    def own_prompt_hashes(self) -> Sequence[int]:
        """Like `prompt_hashes`, but a row that needs no prompt and has one is hashed by it."""
        if self.keys.needs_prompt:
            return self.prompt_hashes
        prompts = (optional_prompt(self[index], self.keys) for index in range(len(self)))
        pairs = zip(prompts, self.prompt_hashes, strict=True)
        return [_prompt_hash(prompt) if prompt else whole for prompt, whole in pairs]

    def where(self, index: int) -> str:
        """The file and line of a row, for a message."""
        file = bisect.bisect_right(self._places, index, key=lambda place: place[0]) - 1
        return f"{self._places[file][1]} {self._numbers[index]}"


def _as_text(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, sort_keys=True, skipkeys=True, default=str)


def _first_prompt(row: Row, keys: Keys) -> list[Message]:
    """The messages before a demonstrated conversation's first reply. Other rows have none."""
    if not (keys.completion and isinstance(messages := row[keys.completion], WholeConversation)):
        return []
    return list(itertools.takewhile(lambda message: not is_trained(message), messages))


def _prompt_hash(prompt: str | list[Message]) -> int:
    """Hash a prompt's words. Its system message is left out, as only one file may have it."""
    if not isinstance(prompt, str):
        asked = [message for message in prompt if message["role"] not in ("system", "developer")]
        prompt = " ".join(map(shown, asked or prompt))
    words = " ".join(prompt.casefold().split()).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest(), signed=True)
