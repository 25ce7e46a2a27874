"""Rewards that compare a completion with the row's answer."""

import itertools
import math
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from headrace.llm.data.fields import answer_of
from headrace.llm.rewards.numbers import NOT_PLAIN, last_number
from headrace.log import ignoring

# A spreadsheet saves a long number like this, after rounding it.
_ROUNDED = re.compile(r"\dE\+\d+\D*\Z")
_MATHS_TIMEOUT_S = 5
_DELIMITED = re.compile(r"(?<!\\)(?:\$.*[^\\]\$|\\[(\[])|\\boxed", re.DOTALL)
_ROW_SPACING = re.compile(r"\\\\\[[-\d. ]+(?:pt|em|ex|mm|cm|in)\]")  # math-verify reads 2*p*t
_COMMAND = re.compile(r"\\[a-zA-Z]+(?:\{[a-zA-Z* ]*\})*")
_WORD = re.compile(r"[^\W\d_]{3}")


def _stripped(text: str) -> str | None:
    return text.strip() or None


def _latex(text: str) -> str | None:
    """Make LaTeX of an answer that is bare, in a worked solution, or after GSM8K's `####`."""
    if not (text := _ROW_SPACING.sub(r"\\\\", text.rpartition("####")[2].strip())):
        return None
    if _DELIMITED.search(text):
        return text
    # Inline maths ends at a line's end. From lines of prose, math-verify takes the last number.
    is_prose = _WORD.search(_COMMAND.sub("", text))
    return f"${text if is_prose else ' '.join(text.split())}$"


def _same_maths(completion: str, expected: Any) -> bool:
    """Compare with math-verify. Left to itself, it would count a timeout as a wrong answer."""
    import math_verify

    if _latex(completion) == expected:  # even if math-verify cannot read it
        return True
    # Its timeout uses a signal. On other threads, only `rollout.call_timeout_s` ends a call.
    limit_s = _MATHS_TIMEOUT_S if threading.current_thread() is threading.main_thread() else None

    def parse(text: str) -> list[Any]:
        with ignoring(Exception, because="text that is not maths equals no answer"):
            return list(math_verify.parse(text, parsing_timeout=limit_s, raise_on_error=True))
        return []

    def is_equal(gold: Any, given: Any) -> bool:
        with ignoring(Exception, because="values that cannot be compared are not equal"):
            options = {"timeout_seconds": limit_s, "raise_on_error": True}
            return bool(math_verify.verify(gold, given, **options))
        return False

    try:
        gold = parse(expected) or parse(rf"\boxed{{{expected.strip('$')}}}")
        given = parse(_ROW_SPACING.sub(r"\\\\", completion))
        return any(itertools.starmap(is_equal, itertools.product(gold, given)))
    except math_verify.errors.TimeoutException:  # which is not an `Exception`
        raise TimeoutError(f"math-verify gave up after {limit_s} s") from None


@dataclass(frozen=True)
class Builtin:
    """A built-in reward, which gives 1 if the completion matches the row's answer and 0 if not."""

    extract: Callable[[str], object]
    """Finds the value to compare in a text, or returns None."""
    needs: str
    """What a row's answer must hold, as messages put it."""
    matches: Callable[[str, Any], bool] | None = None
    """Compares a completion with the expected value. By default, the extracts must be equal."""

    def expected(self, answer: Any) -> object:
        """The value to compare with, or None for an answer that no completion could match."""
        if isinstance(answer, float | Decimal) and math.isfinite(answer):
            return self.extract(f"{Decimal(str(answer)):f}")  # 1e-05 is not the number 5
        return self.extract(str(answer)) if type(answer) in (str, int) else None

    def score(self, answer_key: str, completion: str, row: dict[str, Any]) -> float:
        expected = self.expected(answer_of(row, answer_key))
        if self.matches:
            return float(self.matches(completion, expected))
        return float(self.extract(completion) == expected)


def ambiguous_number(answer: Any) -> bool:
    """Whether a row's answer ends with digits that `last_number` cannot take as its value."""
    if not isinstance(answer, str):
        return False
    return last_number(answer) is NOT_PLAIN or bool(_ROUNDED.search(answer))


BUILTINS = {
    "last_number": Builtin(last_number, "a number"),
    "exact_match": Builtin(_stripped, "some text"),
    "math": Builtin(_latex, "a number or an expression", _same_maths),
}
