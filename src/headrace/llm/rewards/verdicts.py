"""Reading the scores in a judge's reply, without taking a completion's own text for one."""

import json
import re
from collections.abc import Iterator
from typing import Any

from headrace.llm.types import RewardResult
from headrace.log import ignoring

TOP_SCORE = 10
_NUMBER = rf"(-?\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*{TOP_SCORE})?"
_LABELLED = re.compile(
    rf"""(?i)\bscore["'*]{{0,3}}\s*[:=][\s"'*]{{0,9}}{_NUMBER}"""
    r"(?!\w|[.,-]\d|\s*(?:[/%]|out of))"  # not a part of a number, or on another scale
)
_OBJECT_START = re.compile(r'\{\s*"')
_ESCAPE = re.compile(r'\\(["\\/]|u[0-9a-fA-F]{4}|n)|\\')
_TRAILING_COMMA = re.compile(r",\s*\}")
_DECODER = json.JSONDecoder(strict=False)

_Verdict = dict[str, Any]


def read_verdicts(reply: str, count: int, quoted: str) -> list[RewardResult]:
    """Return a result for each of `count` completions, or raise `ValueError` to say what is wrong.

    `quoted` is the text that the judge was shown as data, and so may have repeated.
    """
    planted = [verdict for verdict, *_ in _objects(_repaired(quoted), nested=True)]
    claimed = {float(number) for number in _LABELLED.findall(quoted)}
    verdicts, prose = _after_reasoning(_repaired(reply))
    own = [verdict for verdict in verdicts if verdict not in planted]
    if count > 1:
        return [
            _result([v for v in own if _number(v.get("id")) == n], claimed, f" for completion {n}")
            for n in range(1, count + 1)
        ]
    # A bare score that the completion also claims may be a paraphrase of that claim.
    own = [v for v in own if v.get("reason") or _number(v["score"]) not in claimed]
    if not own:
        numbers = _LABELLED.findall(prose) or re.findall(rf"\A\s*{_NUMBER}\s*\Z", prose)
        own = [{"score": n, "reason": prose.strip()} for n in numbers if float(n) not in claimed]
        if not own and (numbers or verdicts):
            raise ValueError("only repeats a score that the completion holds")
    return [_result(own, claimed, "")]


def _result(verdicts: list[_Verdict], claimed: set[float], which: str) -> RewardResult:
    if len({_number(verdict["score"]) for verdict in verdicts}) > 1:  # one may be a paraphrase
        verdicts = [verdict for verdict in verdicts if _number(verdict["score"]) not in claimed]
    if not verdicts:
        raise ValueError(f"has no score{which}")
    score, reason = _number(verdicts[-1]["score"]), verdicts[-1].get("reason")
    if score is None or not 0 <= score <= TOP_SCORE:
        raise ValueError(f"has a score{which} that is not a number from 0 to {TOP_SCORE}")
    return RewardResult(score / TOP_SCORE, reason=str(reason) if reason else None)


def _number(value: Any) -> float | None:
    found = re.fullmatch(_NUMBER, str(value).strip())
    return float(found[1]) if found else None


def _after_reasoning(reply: str) -> tuple[list[_Verdict], str]:
    """Return the verdicts that follow the judge's `</think>`, and the text around them."""
    verdicts: list[_Verdict] = []
    prose, done, is_thinking = "", 0, reply.lstrip().startswith("<think>")
    for verdict, start, end in [*_objects(reply, nested=False), ({}, len(reply), len(reply))]:
        _, tag, rest = reply[done:start].rpartition("</think>")
        if tag:
            verdicts, prose, is_thinking = [], "", False
        verdicts += [verdict] if verdict else []
        prose, done = prose + rest, end
    if is_thinking:
        raise ValueError("never ends its reasoning")
    return verdicts, prose


def _objects(text: str, *, nested: bool) -> Iterator[tuple[_Verdict, int, int]]:
    """Yield each JSON object that has a score, with its span. `nested` also looks inside them."""
    end = 0
    for start in (found.start() for found in _OBJECT_START.finditer(text)):
        if nested or start >= end:
            with ignoring(ValueError, RecursionError, because="not every brace opens JSON"):
                value, stop = _DECODER.raw_decode(text, start)
                if "score" in (value := {key.lower(): part for key, part in value.items()}):
                    end = stop
                    yield value, start, end


def _repaired(text: str) -> str:
    """Undo models' usual mistakes in JSON: LaTeX's single backslashes, and a trailing comma."""
    return _TRAILING_COMMA.sub("}", _ESCAPE.sub(lambda m: m[0] if m[1] else r"\\", text))
