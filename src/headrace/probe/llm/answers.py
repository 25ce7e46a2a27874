"""Finding where a row keeps its answer, and the form in which the reward wants it."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from headrace.config.llm import LLMConfig
from headrace.core.types import Group
from headrace.llm.data.fields import VERL_ANSWER
from headrace.llm.types import Row
from headrace.probe.llm.sampling import Sampled
from headrace.probe.llm.scoring import Scorer

FieldPath = tuple[str | int, ...]
"""The keys and indices that lead from a row to one of its values."""

_SLOT = "\0"
_USUAL_WRAPPERS = [_SLOT, rf"\boxed{{{_SLOT}}}", f"#### {_SLOT}", f"Answer: {_SLOT}"]
_USUAL_WRAPPERS += [f"The answer is {_SLOT}.", f"<answer>{_SLOT}</answer>"]
_USUAL_WRAPPERS += [f"<think>\nHm.\n</think>\n<answer>\n{_SLOT}\n</answer>"]
_USUAL_WRAPPERS += [f"Hm.\n</think>\n<answer>{_SLOT}</answer>"]
_CLOSING_TAG = re.compile(r"</([A-Za-z][\w-]{0,30})>")
_FENCE = re.compile(r"```(\w{1,20})\n")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})+)\}")
_MOST_FIELDS, _MOST_TAGS, _ROWS_TRIED = 8, 3, 3
_LONGEST_ANSWER = 2000
_SEARCH_S = 20


@dataclass(frozen=True)
class AnswerForm:
    """A field that holds a row's answer, and the text around an answer that the reward wants."""

    path: FieldPath | None
    wrapper: str = _SLOT
    reward: float | None = None
    """What a row's own answer earns in this form, if that is known and is correct."""

    def answer(self, row: Row) -> str | None:
        """Return the row's answer as text. Of a worked solution, that is its final answer."""
        value: Any = None if self.path is None else row
        for key in self.path or ():
            value = dict(_children(value)).get(key)
        if value is None:
            return None
        is_nested = isinstance(value, dict | list)
        text = json.dumps(value, default=str, ensure_ascii=False) if is_nested else str(value)
        text = text.rpartition("####")[2].strip()
        text = boxed[-1] if (boxed := _BOXED.findall(text)) else text
        return text if 0 < len(text) <= _LONGEST_ANSWER else None

    def wrapped(self, text: str) -> str:
        return self.wrapper.replace(_SLOT, text)


def find_form(sampled: Sampled, scorer: Scorer, llm: LLMConfig) -> AnswerForm:
    """Score some rows' own values in each likely form, and return the form that earns the most.

    A field holds the answer if a row's own value earns more than another row's does. Failing that,
    it is the one that `llm.answer_key` names.
    """
    scored = [group for group in sampled.groups if None not in group.rewards] or sampled.groups
    groups = scored[:_ROWS_TRIED]
    rows = [sampled.tasks[group.id].payload.row for group in groups]
    fields = [path for key in rows[0] if key != llm.prompt_key for path in _paths(rows[0], (key,))]
    key = VERL_ANSWER if llm.answer_key == "answer" and "answer" not in rows[0] else llm.answer_key
    keyed = [path for path in fields if f"{'.'.join(map(str, path))}.".startswith(f"{key}.")]
    deadline, fallback = scorer.seconds + _SEARCH_S, None

    def earned(form: AnswerForm, answered: list[Row]) -> tuple[float, float]:
        answers = [form.wrapped(form.answer(row) or "0") for row in answered]
        episodes = scorer.score(list(zip(groups, answers, strict=True)))
        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        return fmean(map(sampled.is_correct, episodes)), fmean(rewards or [-float("inf")])

    paths: list[FieldPath | None] = [*dict.fromkeys(keyed + fields)]
    for path in paths[:_MOST_FIELDS] or [None]:
        results: dict[str, tuple[float, float]] = {}
        for wrapper in _wrappers(sampled, AnswerForm(path), llm):
            if not results or scorer.seconds < deadline:
                results[wrapper] = earned(AnswerForm(path, wrapper), rows)
        wrapper = max(results, key=lambda wrapper: (results[wrapper][1], wrapper == _SLOT))
        correct, reward = results[wrapper]
        form = AnswerForm(path, wrapper, reward if correct > 0.5 else None)
        fallback = fallback or (form if keyed else AnswerForm(None, wrapper))
        if path is None or scorer.seconds >= deadline:
            break
        others = [_unlike(row, form, sampled) for row in rows]
        if (path in keyed or correct) and reward > earned(form, others)[1]:
            return form
    assert fallback is not None
    return fallback


def differ(one: str, other: str) -> bool:
    """Whether two answers are really different: neither holds the other, nor equals it."""
    one, other = (re.sub(r"[\s,$]|\.0*$", "", text.casefold()) for text in (one, other))
    return one not in other and other not in one


def _unlike(row: Row, form: AnswerForm, sampled: Sampled) -> Row:
    """Return a sampled row with a different answer, or else an empty one."""
    own = form.answer(row) or ""
    rows = (task.payload.row for task in sampled.tasks.values())
    return next((other for other in rows if differ(own, form.answer(other) or own)), {})


def _children(value: Any) -> list[tuple[str | int, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return [*enumerate(value[:1])] if isinstance(value, list) else []


def _paths(holder: Any, path: FieldPath) -> Iterator[FieldPath]:
    """Yield the paths inside a value, and then its own. A list's first item stands for the rest."""
    value = dict(_children(holder))[path[-1]]
    for key, _ in _children(value):
        yield from _paths(value, (*path, key))
    yield path


def _wrappers(sampled: Sampled, form: AnswerForm, llm: LLMConfig) -> list[str]:
    """List the usual wrappers, and those that the prompts and the completions suggest."""
    messages = [str(m.get("content")) for episode in sampled.episodes for m in episode.messages]
    text = "\n".join([*dict.fromkeys(messages), llm.format_pattern * ("format" in llm.rewards)])
    tags = [*dict.fromkeys(_CLOSING_TAG.findall(text))][:_MOST_TAGS]
    wrappers = [*_USUAL_WRAPPERS, *(f"<{tag}>{_SLOT}</{tag}>" for tag in tags)]
    wrappers += [f"<{a}>Hm.</{a}>\n<{b}>{_SLOT}</{b}>" for a, b in itertools.pairwise(tags)]
    wrappers += [f"```{language}\n{_SLOT}\n```" for language in _FENCE.findall(text)[:1]]
    templates = [t for group in sampled.groups for t in _templates(group, sampled, form)]
    return [*dict.fromkeys([*wrappers, *sorted(templates, key=len)[:1]])]


def _templates(group: Group, sampled: Sampled, form: AnswerForm) -> Iterator[str]:
    """Yield each correct completion, with a slot in place of its answer."""
    if answer := form.answer(sampled.tasks[group.id].payload.row):
        whole = re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)")
        for episode in filter(sampled.is_correct, group.payload):
            if whole.search(episode.last_text):
                yield whole.sub(_SLOT, episode.last_text)
