"""Rewards that compare a completion with the row's answer."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

# A minus is a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\$?)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def last_number(text: str) -> Decimal | None:
    if not (found := _NUMBER.findall(text)):
        return None
    sign, digits = found[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def _stripped(text: str) -> str | None:
    return text.strip() or None


@dataclass(frozen=True)
class Builtin:
    extract: Callable[[str], object]
    needs: str

    def expected(self, answer: Any) -> object:
        """None for an answer that no completion could match."""
        if isinstance(answer, float) and math.isfinite(answer):
            return self.extract(f"{Decimal(repr(answer)):f}")  # 1e-05 is not the number 5
        return self.extract(str(answer)) if type(answer) in (str, int) else None

    def score(self, answer_key: str, completion: str, row: dict[str, Any]) -> float:
        return float(self.extract(completion) == self.expected(row[answer_key]))


BUILTINS = {
    "last_number": Builtin(last_number, "a number"),
    "exact_match": Builtin(_stripped, "some text"),
}
