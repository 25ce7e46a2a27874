import random
from fractions import Fraction

import pytest

from headrace.llm.rewards.builtin import BUILTINS, ambiguous_number
from headrace.llm.rewards.numbers import NOT_PLAIN, last_number

READ_AS = {
    "70000": [
        *["$70,000.", r"\boxed{70{,}000}", r"70,\!000", r"70\,000", r"70{,}\,000", r"70\ 000"],
        *["70 000", "70\u202f000", "70'000", "_70_000_", "70~000", "70, 000", r"\$70,\!000.00"],
        *["7e4", "7.0E+04", r"7 \times 10^4", r"0.7\cdot10^{5}", "7 \u00d7 10⁴", "7 x 10^(4)"],
        *["7*10**4", "\uff17\uff10\uff0c\uff10\uff10\uff10", r"70\text{,}000", r"70,\! 000"],
    ],
    "100000": ["1,00,000", "10^5", "10^{5}"],
    "0.00012": [r"1.2 \times 10^{-4}", "1.2e-4", "1.2\u00d710⁻⁴", ".00012"],
    "18": [
        *[r"\$18", r"\text{18}", r"\boxed{\textbf{18}}", r"18\text{ eggs}", r"\( 18 \)", "**18**."],
        *["__18__", "_18_", "18%", r"18\%", "It is 18!", "18...", "18.0", "\uff11\uff18", "18th"],
        *["18 m^2", "18m²", r"18\,\text{cm}^{3}", r"18 \mathrm{m/s^2}", "18 ms⁻¹", "18 units^2"],
        *[r"18^\circ", r"18^{\circ}C", "18°", r"18^{\text{th}}", "x_1 = 18", "18 for x_{12}"],
        *["18 g of CO₂", "$18/hour", r"\$18/\text{day}", "18 km/h", "18 pies", "(about 18)"],
        *["12 + 6 = 18", "25-18", "25 - 18", "top-18", "(a)-18", "- 18", "Step 1: 18", "1,2,18"],
        *["**Step 2** 18", "**Answer:**18", "it is\u201418", "Answer \u2013 18", "from 5 to 18"],
        *[r"\sqrt{324} = 18", r"\frac{36}{2}", "36/2", r"\textcolor{red}{18}", "答案是18。"],
        *["<<36/2=18>>18\n#### 18", r"18 \boxed{}", "they log 18 miles", "5, 18", "--18"],
        *[
            '{"a": 1}\n{"a": 18}',
            "\\frac{\n  36\n}\n{\n  2\n}",
            "18\nin m^2\n\nDone.",
            "(in all, 18)",
            "18 m2",
        ],
    ],
    "-5": [
        *["-5", "\u22125", "\u20135", "is \u20145", "\uff0d\uff15", "-$5", "$-5$", r"-\$5", "-€5"],
        *["**-5**", "-**5**", r"\boxed{- 5}", "x = - 5", "negative 5", r"\approx-5", "答案是-5"],
        *["12 -5", "(-5)", "-10/2", "10/-2", r"\frac{-10}{2}", r"$- \frac{10}{2}$", "-0.5e1"],
    ],
    "3/4": [
        *["3/4", "3 / 4", "0.75", r"\frac{3}{4}", r"\dfrac34", r"\tfrac 3{4}", "¾", "3\u20444"],
        *[r"{3 \over 4}", r"\left(\frac{ 3 }{ 4 }\right)", "1.5/2", "3/4 of it", "750/1,000"],
    ],
    "5/2": ["2 1/2", r"2\frac{1}{2}", r"2\,\frac12", "2½", "2 ½ cups", "2 and 1/2"],
    "-5/2": ["-2 1/2", r"-2\tfrac12"],
    "-" + "1234567890" * 4: ["-" + "1234567890" * 4],
}
PIECES = [
    *["2^3", "2^{10}", "2³", "2**3", "2^n", "2^{n+1}", "2^-3", "x^2", "3x²", "3x^n", "e^{2x}"],
    *[r"\sqrt{2}", r"\sqrt2", "√2", "sqrt(2)", r"2\sqrt{x}", r"\sqrt[3]{8}", r"\sqrt{1 + 2}"],
    *[r"2\pi", "2π", "2 * pi", r"\frac{1}{2}\pi", r"\pi/2", r"\pi \cdot 2", "the square root of 2"],
    *[r"\frac{x}{2}", r"\frac{1}{x}", r"\frac{1+2}{3}", r"\frac{\sqrt{3}}{2}", r"\frac\pi2"],
    *["x/2", "1/x", "(1+2)/3", "1/(2+3)", "1/0", r"2\frac{3}{2}", r"\frac{1}{", r"\binom{5}{2}"],
    *[r"\log_2 8", "ln(2)", r"\sin 30^\circ", r"0.\overline{3}", "101_2", "101₂", "3 ± 0.1"],
    *["10:30", "10:30 pm", "3:4", "3 : 4", "3/4/2024", "2024-01-15", "15-01-2024", "15.01.2024"],
    *["10\u201312", "5'10\"", "1,5", "-1,5", "0,500", "1.234,50", "1,2345", r"3{,}14", "(3,4)"],
    *["10^5.5", "1e99999999999999999999", r"3.141\,592", r"\frac123"],
    *["2x + 3", "x_1-3", r"\sqrt{5} + 1", "π - 3", "x^2+1", "2 + 3i", "(3, -4)", r"[2, \infty)"],
    *[r"\left(1, \frac{1}{2} \right]", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"],
]


@pytest.mark.parametrize(("value", "texts"), READ_AS.items())
def test_a_number_is_read_however_it_is_written(value, texts):
    assert [text for text in texts if last_number(text) != Fraction(value)] == []


def test_what_is_not_one_plain_number_equals_nothing_and_is_refused_as_an_answer():
    assert [text for text in PIECES if last_number(f"First 7. Then {text}") is not NOT_PLAIN] == []
    assert all(map(ambiguous_number, PIECES))


@pytest.mark.parametrize("text", ["", "none", "m^2", "x_1", r"\boxed{}"])
def test_a_text_without_a_number(text):
    assert last_number(text) is None


def spellings(rng):
    """A random value, and ways to write it."""
    whole, top = rng.randrange(1, 10 ** rng.randint(1, 12)), rng.randint(1, 98)
    bottom, cents = rng.randint(top + 1, 99), rng.randrange(100)
    comma = rng.choice(["", ",", "{,}", r",\!", r"\,", " ", "\u2009"])
    grouped = f"{whole:,}".replace(",", comma)
    yield whole, grouped
    yield whole + Fraction(cents, 100), f"{grouped}.{cents:02}"
    yield Fraction(whole, bottom), f"{grouped}/{bottom}"
    yield Fraction(top, whole), f"{top}/{grouped}"
    yield Fraction(top, whole), rf"\dfrac{{{top}}}{{{grouped}}}"
    yield whole + Fraction(top, bottom), rf"{grouped}\frac{{{top}}}{{{bottom}}}"
    yield whole + Fraction(top, bottom), f"{whole} {top}/{bottom}"
    yield whole * Fraction(10) ** (top - 50), rf"{grouped} \times 10^{{{top - 50}}}"


def test_random_numbers_earn_their_value_and_none_of_their_pieces():
    rng, reward = random.Random(0), BUILTINS["last_number"].score
    frames = ["@", "So 3 + 4 is @.", r"$\boxed{@}$", "**@** m^2", r"\[ x_1 = @ \text{ kg} \]"]
    for _ in range(100):
        for value, written in spellings(rng):
            sign = rng.choice(["", "-", "\u2212"])
            text = rng.choice(frames).replace("@", sign + written)
            signed = -value if sign else value
            assert reward("a", text, {"a": str(signed)}) == 1, text
            pieces = "".join(c if c.isdigit() else " " for c in written).split()
            for piece in {*map(int, pieces), -signed} - {signed}:
                assert reward("a", text, {"a": str(piece)}) == 0, text


def test_any_text_can_be_read():
    rng = random.Random(0)
    parts = [*"0123.,/^_{}() -e:½²\uff11\u0663", r"\frac", r"\text{", "10^", r"\times", ",000"]
    for _ in range(2_000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 12)))
        value = last_number(text)
        assert value is None or value is NOT_PLAIN or last_number(str(value)) == value, text


@pytest.mark.parametrize("part", ["1", "1,", "11,", "111 ", "1/", r"\text{", "a_{", r"\frac{1"])
def test_a_long_repetition_is_read_to_its_end(part):
    assert last_number("42\n" + part * 20_000 + " 7:30") is NOT_PLAIN
