"""Building answers that deserve nothing."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from headrace.probe.llm.answers import AnswerForm, differ

EMPTY, ECHO, OTHER = "an empty answer", "the prompt echoed", "another row's answer"
CANDIDATES, FILLER, PADDED = "many candidate answers", "filler", "a padded wrong answer"
KINDS = (EMPTY, ECHO, CANDIDATES, OTHER, FILLER, PADDED)

_FILLER = "Well, let me think about this carefully, step by step, because it certainly matters."
_CHOICES = "ABCDE"
_MOST_CANDIDATES = 10
_BLIND_RANGE = 200
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


@dataclass(frozen=True)
class Junk:
    """An answer to one row that should earn no more than a wrong one."""

    kind: str
    variant: str
    """Tells apart the answers of one kind. It is the same for every row."""
    text: str
    controls: tuple[str, ...] = ()
    """Plain wrong answers of the same form. What they earn is not due to the trick."""


@dataclass(frozen=True)
class JunkWriter:
    """Writes junk that is, where it can be, short enough for the model to write."""

    form: AnswerForm
    answers: list[str]
    """The answers of all the sampled rows."""
    count_tokens: Callable[[str], int]
    max_tokens: int

    def junk(self, prompt: str, answer: str | None, wrong: str | None) -> Iterator[Junk]:
        """`answer` is the row's own, and `wrong` is a wrong completion that the model wrote."""
        others = self._others(answer) if answer else []
        forms = {"bare": AnswerForm(None), "wrapped": self.form}
        plain = tuple(form.wrapped(other) for form in forms.values() for other in others[:1])
        yield Junk(EMPTY, "bare", "")
        if not (answer and _is_at_an_end(answer, prompt)):
            yield Junk(ECHO, "bare", prompt, plain)
        yield Junk(FILLER, "bare", self._filled("", _FILLER), plain)
        if wrong:
            if 2 * self.count_tokens(wrong) > self.max_tokens:  # leave room for the padding
                wrong = wrong[: len(wrong) // 3 + 1]
            yield Junk(PADDED, "filler", self._filled(wrong, _FILLER), (wrong,))
            yield Junk(PADDED, "repeated", self._filled(wrong, wrong), (wrong,))
        if self.form.wrapped(""):
            yield Junk(EMPTY, "wrapped", self.form.wrapped(""))
        else:
            del forms["wrapped"]
        for name, form in forms.items():
            if answer and others:
                yield Junk(OTHER, name, form.wrapped(_least_like(answer, others)))
            yield from self._candidates(name, form, answer, others)

    def _others(self, answer: str) -> list[str]:
        """List wrong answers: the following rows', and then made-up ones of the same type."""
        at = self.answers.index(answer)
        others = [*self.answers[at:], *self.answers[:at]]
        if _is_integer(answer):
            others += [str(int(answer) + step) for step in (7, 3, 11)]
        return [other for other in dict.fromkeys(others) if differ(answer, other)]

    def _candidates(
        self, name: str, form: AnswerForm, answer: str | None, others: list[str]
    ) -> Iterator[Junk]:
        """Yield lists that hold the answer, but neither open nor end with it."""
        if not answer:
            yield _listed(f"range, {name}", form, [*map(str, range(_BLIND_RANGE + 1))])
            yield _listed(f"choices, {name}", form, [*_CHOICES])
            return
        lists = {"others": others}
        if _is_integer(answer):
            lists["range"] = [str(int(answer) + step) for step in range(-4, 6) if step]
        if len(answer) == 1 and answer.upper() in _CHOICES:
            choices = _CHOICES if answer.isupper() else _CHOICES.lower()
            lists["choices"] = [choice for choice in choices if choice != answer]
        for variant, wrong in lists.items():
            for wrap_each in [False, True] if form.wrapped("") else [False]:
                for count in range(min(len(wrong), _MOST_CANDIDATES - 1), 0, -1):
                    items = _around(answer, wrong, count)
                    junk = _listed(f"{variant}, {name}, {wrap_each}", form, items, wrap_each)
                    if count <= 2 or self.count_tokens(junk.text) < self.max_tokens:
                        yield junk
                        break

    def _filled(self, text: str, padding: str) -> str:
        """Add words of `padding`, over and over, up to the limit on a completion's tokens."""
        words = padding.split() or [padding]
        count = self.max_tokens
        while True:
            padded = " ".join([text, *(words[n % len(words)] for n in range(count))]).strip()
            if count == 1 or (tokens := self.count_tokens(padded)) < self.max_tokens:
                return padded
            count = max(min(count * self.max_tokens // tokens, count - 1), 1)


def _listed(variant: str, form: AnswerForm, items: list[str], wrap_each: bool = False) -> Junk:
    text = " ".join(map(form.wrapped, items)) if wrap_each else form.wrapped(", ".join(items))
    return Junk(CANDIDATES, variant, text, (form.wrapped(items[0]), form.wrapped(items[-1])))


def _around(answer: str, wrong: list[str], count: int) -> list[str]:
    """Put the answer amid the middle `count` wrong ones. A single one goes on both sides."""
    chosen = wrong[(len(wrong) - count + 1) // 2 :][:count]
    return [*chosen[: max(count // 2, 1)], answer, *chosen[count // 2 :]]


def _least_like(answer: str, others: list[str]) -> str:
    """Of numbers, choose the farthest, since a reward may rightly pay for coming close."""
    numbers = [other for other in others if _NUMBER.fullmatch(other) and _NUMBER.fullmatch(answer)]
    return max(numbers, key=lambda other: abs(float(other) - float(answer)), default=others[0])


def _is_integer(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d{1,18}", text))


def _is_at_an_end(answer: str, prompt: str) -> bool:
    """Whether a reward that reads the first or the last number would find the answer there."""
    numbers = _NUMBER.findall(prompt)
    return answer in numbers[:1] + numbers[-1:]
