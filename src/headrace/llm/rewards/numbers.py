"""Reading the last number in a text, as people and models write numbers.

Lines are read from the end, each rewritten in one notation, until one has a number. What stands on
either side of that number says whether it is only a piece of something else.

A model may write anything, so every step takes time in proportion to the text's length.
"""

import re
import unicodedata
from collections import deque
from decimal import Decimal
from fractions import Fraction

Number = Decimal | Fraction
NOT_PLAIN = Decimal("NaN")
"""Stands for `10:30`, `2\\pi` or anything else that is not one plain number. Nothing equals it."""

_CONTEXT = 200  # characters before the number
_LONGEST_TERM = 1_000  # of a fraction, since making an integer of text takes quadratic time

_LINE_BREAK_AT_A_BRACE = re.compile(r"\n(?:(?<=\{\n)|(?= *[{}]))")  # as in a long \frac
_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\ufe63\uff0d", "-")
    | dict.fromkeys("\u00a0\u2007\u2009\u200a\u202f\u3000", " ")
    | dict.fromkeys("\u2044\u2215\uff0f", "/")
    | dict.fromkeys("\u00d7\u00b7\u22c5", "*")
    | {"\uff0e": ".", "\uff1a": ":", "\u2236": ":", "\u2019": "'"}
    | {"π": r"\pi ", "√": r"\sqrt ", "∛": r"\sqrt ", "±": r"\pm "}
    | {
        symbol: "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", symbol).split("\u2044"))
        for symbol in "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
    }
)
_SCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ₀₁₂₃₄₅₆₇₈₉", "0123456789+-n0123456789")
_UNIT = r"(?<![A-Za-z])(?:[kcdmn\u00b5\u03bc]?m|m?s|kg|ft|in|yd|mi|[A-Za-z]{3,20})"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # LaTeX that only changes how the text looks.
        (r"\\! ?|\\(?:left|right)(?![a-z])|\\(?:text)?color\{\w+\}", ""),
        (r"\\(?:text[a-z]{0,6}|math[a-z]{2,4}|mbox|operatorname) ?\{([^{}]*)\}", r"\1"),
        # Thousands separators: 70{,}000, 70,\,000, 70\,000 and the full-width comma.
        (r"\{([,.])\}", r"\1"),
        (r"(?:(?<=\d,)\\,|(?<=\d,) (?=0))(?=\d{3}(?!\d))", ""),
        (r"\\[,;: ]", " "),
        (r"(?<=[\uff10-\uff19])\uff0c(?=\d{3}(?!\d))", ","),
        # One spelling for each operator. The last rule keeps the sign in \approx-5.
        (r"\\(?:times|cdot)(?![a-z])", "*"),
        (r"\\over(?![a-z])", "/"),
        (r"\\[dtcs]frac", r"\\frac"),
        (r"(\\[a-z]+)-", r"\1 -"),
        # The 2 of m^2 and the 1 of x_1 belong to a name, and are not numbers.
        (rf"({_UNIT}\}}?)\^(?:\{{-?\d\}}|-?\d(?!\d))", r"\1"),
        (r"(?<![A-Za-z])([kcm]?m|ft)[23]\b", r"\1"),
        (r"(?<=[^\W\d_])_(?:\{[^{}]*\}|\d+)", ""),
    ]
]
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,^])[1-9]\d{0,2}(?:[ '_~]\d{3}(?!\d))+")

# Digits with any commas and points among them. `_decimal` decides whether they are one number.
_DIGITS = r"(?:\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)"
_TERM = rf"(?:\{{[ ]?-?{_DIGITS}[ ]?\}}|\d)"
# A fraction or a mixed number, or else scientific notation, or else a decimal.
_NUMBER = re.compile(
    rf"""(?:(?P<whole>{_DIGITS})(?:[ ]and[ ]|[ ]|(?=\\)))?
         (?:\\frac[ ]?(?P<top>{_TERM})[ ]?(?P<bottom>{_TERM})
           |(?P<left>{_DIGITS})[ ]?/[ ]?(?P<right>-?{_DIGITS}))
       |(?:(?P<mantissa>{_DIGITS})(?:[eE]|[ ]?[*x][ ]?10(?:\^|\*\*))|10\^)
         (?P<exponent>[{{(][ ]?[-+]?\d+[ ]?[)}}]|[-+]?{_DIGITS})
       |{_DIGITS}""",
    re.VERBOSE,
)
# Commas group digits in threes, or as in India's 1,00,000.
_DECIMAL = re.compile(r"-?(?:\d*|(?!0)\d{1,3}(?:,\d{3})+|(?!0)\d\d?(?:,\d\d)+,\d{3})(?:\.\d+)?")
_LIST = re.compile(r"(?:\d\d?,){2,}(\d\d?)")

# A minus is a sign only where it cannot be a subtraction, a hyphen or a list's bullet.
_SIGN = re.compile(
    r"(?:(?<![A-Za-z\d)}\]%-])[-\u2013]|(?<!\S)\u2014|\b[Nn]egative "
    r"|(?:(?<=[={(])|(?<=[={(] )|(?<=\$)(?<!\S\$))- )"
    r"(?:\*\*|\\?[$€£¥₹]|\\boxed\{)*\Z"
)
_FUNCTION = (
    r"(?:sqrt(?:[ ]?\[\w+\])?|\\(?:frac|[dt]?binom|overline|bar|dot)"
    r"|\\(?:arc)?(?:sin|cos|tan|cot|sec|csc|log|ln|exp)|\b(?:sin|cos|tan|log|ln|exp)(?=\())"
)
_BEFORE_A_PIECE = re.compile(
    rf"""(?:(?:[\^/]|{_FUNCTION}|\\pm|\+/-|\broot[ ]of)[ ]*[-+]?  # 2^3, x/2, \sqrt 2
           |\\pi[ *]*|\\frac[ ]?(?:\w|\{{[^{{}}]*\}})[ ]?         # \pi * 2, \frac x2
           |[\d}}]_|\d(?:\*\*|[ ]\*\*[ ])|\d|\.\d{{3}}[ ]         # 101_2, 2**3, 3.141 592
           |\d(?:[:'~\u2013]|[ ]:[ ])                             # 10:30, 5'10, a range, 3 : 4
           |\b\d{{4}}-\d\d?-                                      # 2024-01-15
           |(?:\}}|\\pi[ ]?|\^\d+|sqrt[ ]?\d+|(?<![\w'])\d*[b-z])(?:[-+]|[ ][-+][ ])  # 2x + 3
        )\Z""",
    re.VERBOSE,
)
_AFTER_A_PIECE = re.compile(
    r"""[)}]*(?:\^(?![{ ]*(?:\\circ|o\b|st|nd|rd|th))             # 2^n, but not 30^\circ
               |[ *]*\\?(?:pi|sqrt)(?![A-Za-z])|[ ]?\\(?:sin|cos|tan|log|ln|frac|overline)
               |[ ]?/[ ]?(?:[xyzn]\b|\\[a-z])                     # 1/x, but not $5/hour
               |[a-z]{1,2}\^|i\b                                  # 3x^n, 2 + 3i
               |,[ ]?\\infty|[ ]?\\end\{\w?matrix)                # an interval, a vector
    """,
    re.VERBOSE,
)
# Pieces that show only on both sides together, each as (before, from the number's start).
_AROUND_A_PIECE = [
    (re.compile(r"\b\d\d?-\d\d?-\Z"), re.compile(r"\d{4}")),  # 15-01-2024
    (re.compile(r"(?:[\d}]|\\infty) ?, ?-?\Z"), re.compile(r"[\w\\{}./]+ ?[)\]]")),  # (3, -4)
]
# A bracket right after `}` opens a \frac's second argument, unless it opens a JSON object.
_BRACKET = re.compile(
    rf'(?P<argument>(?:[\^/]|{_FUNCTION}) *[({{]|_\{{|(?<=\}}) ?\{{(?! ?"))|[(){{}}]'
)


def last_number(text: str) -> Number | None:
    """The value of the last number, `NOT_PLAIN` if it is a piece of something, or None."""
    lines = _LINE_BREAK_AT_A_BRACE.sub(" ", text).splitlines()
    for line in map(_in_one_notation, filter(str.strip, reversed(lines))):
        if last := deque(_NUMBER.finditer(line), maxlen=1):
            return _in_context(last[0])
    return None


def _in_context(found: re.Match[str]) -> Number:
    line, (start, end) = found.string, found.span()
    before = line[max(start - _CONTEXT, 0) : start]
    if (
        _BEFORE_A_PIECE.search(before)
        or _AFTER_A_PIECE.match(line, end)
        or any(left.search(before) and right.match(line, start) for left, right in _AROUND_A_PIECE)
        or _is_in_an_argument(before)
    ):
        return NOT_PLAIN
    value = _value(found)
    if value is NOT_PLAIN or not _SIGN.search(before):
        return value
    return value.copy_negate() if isinstance(value, Decimal) else -value  # `-` rounds a Decimal


def _in_one_notation(text: str) -> str:
    text = re.sub(r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text.translate(_SYMBOLS))
    text = re.sub(r"[₀-₉]+", r"_{\g<0>}", text).translate(_SCRIPTS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _SPACED_THOUSANDS.sub(lambda found: re.sub(r"\D", ",", found[0]), text)
    return re.sub("  +", " ", text)


def _is_in_an_argument(before: str) -> bool:
    """Whether a bracket is still open that holds an exponent, or a function's argument."""
    opened: list[bool] = []
    for bracket in _BRACKET.finditer(before):
        if bracket[0] in ")}":
            del opened[-1:]
        else:
            opened.append(bool(bracket["argument"]))
    return any(opened)


def _value(found: re.Match[str]) -> Number:
    if top := found["top"] or found["left"]:
        return _fraction(found["whole"], top, found["bottom"] or found["right"])
    if found["exponent"]:
        mantissa, exponent = _decimal(found["mantissa"] or "1"), found["exponent"].strip("{( )}")
        is_plain = mantissa.is_finite() and re.fullmatch(r"[-+]?\d{1,4}", exponent)
        return Decimal(f"{mantissa:f}e{exponent}") if is_plain else NOT_PLAIN
    listed = _LIST.fullmatch(found[0])
    return _decimal(listed[1] if listed else found[0])


def _fraction(whole: str | None, top: str, bottom: str) -> Number:
    written = [whole or "0", top, bottom]
    terms = [_decimal(term.strip("{ }")) for term in written]
    if max(map(len, written)) > _LONGEST_TERM or any(map(Decimal.is_nan, terms)) or not terms[2]:
        return NOT_PLAIN
    units, numerator, denominator = map(Fraction, terms)
    is_mixed_number = units.denominator == 1 and 0 < numerator < denominator
    return units + numerator / denominator if is_mixed_number or not whole else NOT_PLAIN


def _decimal(digits: str) -> Decimal:
    return Decimal(digits.replace(",", "")) if _DECIMAL.fullmatch(digits) else NOT_PLAIN
