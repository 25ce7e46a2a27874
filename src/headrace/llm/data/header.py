"""Finding the header and the delimiter of a table, which may have a title above it."""

import csv
import itertools
import statistics
from typing import NamedTuple

from headrace.errors import InputError, suggest
from headrace.log import ignoring
from headrace.text import folded

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # lines
_NO_DELIMITER = "\x1f"


class Header(NamedTuple):
    """The number of a table's header line, its delimiter and its cells."""

    line: int
    delimiter: str
    cells: list[str]


def header_with(prompts: list[str], answer: str, top: list[str], source: str) -> Header:
    """Find the first line with a prompt's column, passing over a title that names it too."""
    candidates = []
    for (number, line), delimiter in itertools.product(enumerate(top, 1), DELIMITERS):
        with ignoring(csv.Error, because="a line that does not parse is not the header"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            candidates.append(Header(number, delimiter, cells))

    def likeness(header: Header) -> tuple[bool, bool, int]:
        names = [folded(cell) for cell in header.cells if cell.strip()]
        return (
            any(folded(prompt) in names for prompt in prompts),
            folded(answer) in names,
            len(names),
        )

    best = max(candidates, key=likeness, default=Header(1, ",", []))
    if not likeness(best)[0]:
        cells = [cell.strip()[:40] for cell in best.cells if cell.strip()]
        raise InputError(
            f"{source}: no header in its first {HEADER_WITHIN} lines has a column "
            f"{prompts[0]!r}; add one or set llm.prompt_key: {suggest(prompts[0], cells)}"
        )
    first = min(header.line for header in candidates if likeness(header)[0])
    earliest = max((header for header in candidates if header.line == first), key=likeness)
    _, has_answer, names = likeness(earliest)
    is_title = (names == 1 and earliest.cells[0].strip()) or likeness(best)[1] > has_answer
    return _undivided_if_single(best if is_title else earliest)


def header_by_shape(top: list[str], source: str) -> Header:
    """Find the header of a table whose columns may have any names.

    The delimiter is the one that divides the most lines as it divides their header.
    """
    tables = [table for delimiter in DELIMITERS if (table := _untitled(top, delimiter))]
    if not tables:
        raise InputError(f"{source}: its first {HEADER_WITHIN} lines have no header; add one")

    def regularity(table: list[Header]) -> tuple[bool, int, int]:
        columns = len(table[0].cells)
        return columns > 1, sum(len(record.cells) == columns for record in table), columns

    return _undivided_if_single(max(tables, key=regularity)[0])


def _untitled(top: list[str], delimiter: str) -> list[Header]:
    """Return the records in `top`, less the narrow ones around a regular table."""
    reader = csv.reader(top, delimiter=delimiter, skipinitialspace=True)
    records, widths, line = [], [], 1
    with ignoring(csv.Error, because="the records above this one are enough to find the header"):
        for cells in reader:
            if filled := [at for at, cell in enumerate(cells, 1) if cell.strip()]:
                records.append(Header(line, delimiter, cells))
                widths.append(filled[-1])
            line = reader.line_num + 1
    if not records:
        return []
    usual = statistics.median_high(widths)
    wide = [at for at, width in enumerate(widths) if width >= usual]
    table = records[wide[0] : wide[-1] + 1]  # a note below a table is refused when it is read
    whole = table[:-1] if len(top) == HEADER_WITHIN else table  # the last record may be cut
    is_regular = len(table) > 1 and len({len(record.cells) for record in whole}) == 1
    return table if is_regular else records


def _undivided_if_single(header: Header) -> Header:
    return header._replace(delimiter=_NO_DELIMITER) if len(header.cells) == 1 else header
