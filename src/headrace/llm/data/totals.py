"""Finding the rows in which a spreadsheet totals its columns.

A closing row with a label such as "Total" and otherwise only figures is left out. A row that may be
a total, but has other text or is not at the end, is kept. The user is told of both.
"""

import re
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from headrace.llm.data.rows import Keys, Numbered
from headrace.llm.types import Row

_CLOSING_ROWS = 4  # such as a subtotal, a total, an average and a count
_LONGEST_CELL = 48
_NUMBER = r"[^\w\s]{0,3} ?\d+(?:[.,'\u00a0\u202f]\d+| \d{3})*(?:e[-+]?\d+)? ?[^\w\s]{0,2}"
_THINGS = r"(?:rows?|items?|records?|entries|questions?|prompts?|answers?|count|sum|result)"
_TOTAL = (
    r"(?:(?:grand|sub|overall|column)[\s_-]*)?tot(?:als?|ale|aal)|total g[eé]n[eé]ral"
    r"|gesamt(?:summe|ergebnis)?|summe|итого|合计|总计|合計|総計"
)
# "Sum 12" may be a prompt, so only the words for a total may have its figure in the same cell.
_LABEL = re.compile(
    rf"(?:(?:{_TOTAL})(?: {_THINGS})?(?:[\s:=,;(]+(?:n ?= ?)?{_NUMBER}(?: ?{_THINGS})?)?"
    r"|sums?|sum total|[∑Σ]|average|mean|count)",
    re.IGNORECASE,
)
_DECORATION = " \t\r\n\u00a0\u200b:=*_.-()[]#'\""
_FIGURE = re.compile(rf"{_NUMBER}(?: ?{_THINGS})?|=[a-z]+\(.*\)|#[a-z/0]+[!?]?|n/a|\W*", re.I)


def without_totals(
    rows: Numbered, keys: Keys, note: Callable[[int, str], None], *, keep: bool = False
) -> Numbered:
    """Yield one file's rows, less its closing totals unless `keep` is set.

    `note` is given a row's number, and a message about that row.
    """
    last: deque[tuple[int, Row]] = deque()
    has_noted = False

    def kept(number: int, row: Row) -> tuple[int, Row]:
        nonlocal has_noted
        if keys.needs_prompt and not has_noted and _is_label(prompt := row.get(keys.prompt)):
            has_noted = True
            note(number, _doubt(prompt))
        return number, row

    for numbered in rows:
        last.append(numbered)
        if len(last) > _CLOSING_ROWS + 1:
            yield kept(*last.popleft())
    closing: list[tuple[int, Row]] = []
    while len(last) > 1 and (label := _label_of_total(last[-1][1], last[0][1], keys)):
        closing.insert(0, last.pop())
        why = "is kept, since this run began with it" if keep else "is left out"
        note(closing[0][0], f"the closing row {label!r} totals the others, and {why}")
    if len(last) > 1 and not closing:
        (number, row), before = last[-1], last[-2][1]
        name, first = next(iter(row.items()))
        is_answer = name == keys.answer
        if _is_label(first) and not (is_answer or has_noted or _is_label(before.get(name))):
            has_noted = True
            note(number, _doubt(first))
    yield from (kept(*numbered) for numbered in last)
    yield from closing if keep else ()


def _doubt(label: Any) -> str:
    return f"the row {label.strip()!r} is used like any other; delete it if it totals the others"


def _label_of_total(row: Row, earlier: Row, keys: Keys) -> str | None:
    """The row's label if it is a total. `earlier` is a row above it, to compare with."""
    labels = [cell for cell in row.values() if _is_label(cell)]
    if not labels or not all(_is_label(cell) or _is_figure(cell) for cell in row.values()):
        return None
    if not keys.needs_prompt:  # a row such as {"operation": "sum", "a": 1, "b": 2} is a task
        totals = [cell for cell in labels if re.match(_TOTAL, cell.strip(_DECORATION), re.I)]
        is_total = totals and totals[0] != row.get(keys.answer)
        return totals[0].strip() if is_total and not any(map(_is_label, earlier.values())) else None
    # Where prompts are numbers, a number beside "sum" is one more of them.
    prompt = row.get(keys.prompt)
    if str(prompt or "").strip() and _is_figure(prompt) and _is_figure(earlier.get(keys.prompt)):
        return None
    return str(labels[0].strip())


def _is_label(cell: Any) -> bool:
    is_short = isinstance(cell, str) and len(cell) <= _LONGEST_CELL
    return is_short and bool(_LABEL.fullmatch(cell.strip(_DECORATION)))


def _is_figure(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell) <= _LONGEST_CELL and bool(_FIGURE.fullmatch(cell.strip()))
    return cell is None or isinstance(cell, int | float | Decimal)
