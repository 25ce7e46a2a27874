"""Reading rows from text files: JSON Lines, JSON, CSV and TSV.

The readers hold little more than one row in memory, and name the line of whatever they refuse.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from headrace.errors import InputError
from headrace.llm.data.fields import MESSAGES
from headrace.llm.data.header import HEADER_WITHIN, header_by_shape, header_with
from headrace.llm.limits import TOO_DEEP
from headrace.llm.types import Row
from headrace.text import folded

LARGEST_ROW = 10_000_000
_TABLES, _JSON_LINES = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson")
_JSON = (".json", *_JSON_LINES)
_ONE_A_LINE = "a JSONL file has one JSON object on each line"
_JSON_BUFFER = 1 << 18
_SPACE = re.compile(r"\s*")

Numbered = Iterator[tuple[int, Row]]
"""Rows, each with the number of its line, or of its place in a source that has no lines."""


class Keys(NamedTuple):
    """The names of the fields that hold a row's prompt and its answer."""

    prompt: str
    answer: str
    needs_prompt: bool = True
    """If false, the prompt's field is like any other: a row may lack it, or have anything in it."""
    completion: str | None = None
    """For SFT, the field of the reply. A row may have `messages` in place of it and the prompt."""
    needs_completion: bool = False

    @property
    def prompt_columns(self) -> list[str]:
        """The fields by any one of which a row, or a table's header, is recognised."""
        return [
            self.prompt,
            self.prompt.partition(".")[0],
            *([MESSAGES] if self.completion else []),
        ]


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: the row is larger than {LARGEST_ROW // 10**6} MB; look for an unclosed quote, "
        "save rows that one object wraps as JSONL, or keep large things in files that the row names"
    )


def _bounded_lines(file: TextIO, source: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise too_large(f"{source}, line {number}")
        # Files joined with `cat` keep a byte-order mark at each seam.
        yield line.removeprefix("\ufeff")


def tidy_names(names: tuple[str, ...], keys: Keys) -> tuple[str, ...]:
    """Strip stray spaces from field names, and spell the prompt's and answer's as `keys` does."""
    tidy = [name.strip() for name in names]
    wanted = [*(keys.prompt_columns if keys.needs_prompt else []), keys.answer, keys.completion]
    for key in filter(None, wanted):
        if key not in tidy:
            tidy = [key if folded(name) == folded(key) else name for name in tidy]
    for name in filter(None, tidy):
        if tidy.count(name) > 1:
            twins = " and ".join(repr(n) for n, new in zip(names, tidy, strict=True) if new == name)
            raise ValueError(f"the fields {twins} could each be {name!r}; rename one")
    return tuple(tidy)


def read_rows(file: TextIOWrapper, source: str, keys: Keys, *, legacy: bool) -> Numbered:
    """Read a file as JSON or as a table, by its suffix or else by its first character."""
    suffix = Path(source).suffix.lower()
    is_json = suffix in _JSON or (suffix not in _TABLES and file.read(99).lstrip()[:1] in "{[")
    file.seek(0)
    if is_json:
        return _read_json(file, source, keys)
    if not legacy:
        file.reconfigure(newline="")  # a line end inside a quoted cell is a part of its text
    return _read_table(file, source, keys)


def _read_json(file: TextIO, source: str, keys: Keys) -> Numbered:
    """Read JSON Lines, an array of rows, or one object after another, whatever the file's name."""
    head = file.read(_JSON_BUFFER).lstrip()
    file.seek(0)
    first, newline, rest = head.partition("\n")
    may_wrap = Path(source).suffix.lower() not in _JSON_LINES
    is_alone = may_wrap and not rest.strip()
    if head.startswith("{") and newline and _is_a_row(first, keys, is_alone):
        return _json_lines(file, source)
    return _json_values(_JsonStream(file, source), keys, may_wrap)


def _is_a_row(line: str, keys: Keys, is_alone: bool) -> bool:
    try:
        return _wrapped(json.loads(line), keys, is_alone) is None
    except (ValueError, RecursionError):
        return False


def _json_lines(file: TextIO, source: str) -> Numbered:
    for number, line in enumerate(_bounded_lines(file, source), 1):
        if not line or line.isspace():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            message = f"{source}, line {number}: not valid JSON ({_reason(error)}); {_ONE_A_LINE}"
            raise InputError(message) from None
        if not isinstance(row, dict):
            raise InputError(f"{source}, line {number}: not an object; {_ONE_A_LINE}")
        yield number, row


def _json_values(stream: "_JsonStream", keys: Keys, may_wrap: bool) -> Numbered:
    while stream.peek():
        if stream.take("["):
            while not stream.take("]"):
                yield stream.row()
                if not stream.take(",") and stream.peek() != "]":
                    raise stream.invalid("a comma or the closing ] is missing")
        else:
            line, row = stream.row()
            is_alone = may_wrap and not stream.peek()
            yield from ((line, inner) for inner in _wrapped(row, keys, is_alone) or [row])
        may_wrap = False


def _wrapped(value: dict[str, Any], keys: Keys, is_alone: bool) -> list[dict[str, Any]] | None:
    """The rows in an object such as `{"data": [...]}`, or None if it wraps no rows.

    With no prompt to know a row by, only an object that is alone in a JSON file may wrap rows.
    """

    columns = set(map(folded, keys.prompt_columns))

    def is_row(row: Any) -> bool:
        if not keys.needs_prompt:
            return isinstance(row, dict) and not {"role", "content"} <= row.keys()
        return isinstance(row, dict) and not columns.isdisjoint(map(folded, row))

    if is_row(value) if keys.needs_prompt else not is_alone:
        return None
    lists = [v for v in value.values() if v and isinstance(v, list) and all(map(is_row, v))]
    return lists[0] if len(lists) == 1 else None


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"it is {TOO_DEEP}"
    return str(getattr(error, "msg", "an integer has too many digits")).removesuffix(" at")


class _JsonStream:
    """A cursor in JSON text. It holds only a part of the file, and counts lines for messages."""

    def __init__(self, file: TextIO, source: str) -> None:
        self._file, self._source = file, source
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def row(self) -> tuple[int, dict[str, Any]]:
        if self.peek() != "{":
            raise self.invalid("a row should be an object, with its fields by name")
        while True:
            try:
                line, (row, end) = self._line, self._decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                place = getattr(error, "pos", self._at)
                # An error in a string, or near the end of the buffer, may only mean a cut row.
                is_cut = len(self._text) - place < 20 or "Unterminated" in str(error)
                if is_cut and len(self._text) - self._at > LARGEST_ROW:
                    raise too_large(f"{self._source}, line {self._line}") from None
                if not (is_cut and self._read()):
                    self._move(max(place, self._at))
                    raise self.invalid(_reason(error)) from None
            else:
                self._move(end)
                return line, row

    def invalid(self, reason: str) -> InputError:
        return InputError(f"{self._source}, line {self._line}: not valid JSON rows ({reason})")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        if more := self._file.read(max(_JSON_BUFFER, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _read_table(file: TextIO, source: str, keys: Keys) -> Numbered:
    """Read CSV or TSV, as spreadsheets save them. Every cell stays text."""
    lines = _bounded_lines(file, source)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not any(map(str.strip, top)):
        return
    if keys.needs_prompt:
        line, delimiter, names = header_with(
            keys.prompt_columns, keys.completion or keys.answer, top, source
        )
    else:
        line, delimiter, names = header_by_shape(top, source)
    # In a file typed as `a, b`, the space is not part of the cell.
    spaced = top[line - 1].count(f"{delimiter} ") == len(names) - 1 > 0
    rest = itertools.chain(top[line:], lines)
    reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    width = max(at for at, name in enumerate(names, 1) if name.strip())
    named = [(at, name) for at, name in enumerate(names) if name.strip()]
    if len({name for _, name in named}) < len(named):
        raise InputError(f"{source}, line {line}: two columns have the same name; rename one")
    lowered, number = {name.strip().lower() for _, name in named}, line + 1
    usual_limit = csv.field_size_limit(LARGEST_ROW)
    try:
        for cells in reader:
            if "".join(cells).strip():
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise _ragged(f"{source}, line {number}", len(cells), width, delimiter)
                row = {name: cells[at] for at, name in named}
                may_be_header = cells[width - 1].strip().lower() in lowered  # a quick first test
                if not (may_be_header and _repeats_header(row, f"{source}, line {number}")):
                    yield number, row
            number = line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{source}, line {number}") from None
        raise InputError(
            f"{source}, line {number}: a quote is unclosed or misplaced ({error}); put the whole "
            'cell in quotes, and double those inside it: "say ""hi"""'
        ) from None
    finally:
        csv.field_size_limit(usual_limit)


def _repeats_header(row: Row, where: str) -> bool:
    """Whether a row is the header again, as happens where files were joined."""
    cells, header = list(map(folded, row.values())), list(map(folded, row))
    if cells != header and sorted(cells) == sorted(header):
        raise InputError(f"{where}: a second header has the columns in another order; sort them")
    return cells == header


def _ragged(where: str, cells: int, columns: int, delimiter: str) -> InputError:
    fix = "complete the row, or remove it if it is a note"
    if cells > columns:
        fix = f"put a cell that holds {delimiter!r} in quotes, or name the column"
    return InputError(f"{where}: the header has {columns} columns, and this row {cells}; {fix}")
