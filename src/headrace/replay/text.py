"""Showing a replay in the terminal. Text from the model and the data is escaped, never raw."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from headrace.diagnose.failure import shorten
from headrace.diagnose.redact import printable
from headrace.replay.result import MOST_SHOWN, Entry, Replay, row_name

_Columns = dict[str, Callable[[Entry], Any]]
_MOST_REWARDS = 8


def describe(replay: Replay) -> str:
    return printable("\n".join(_lines(replay)))


def _lines(replay: Replay) -> Iterator[str]:
    usual = replay.usual_grad_norm
    yield (
        f"step {replay.step}: the gradient's norm is {_number(replay.grad_norm, 6)} "
        f"(logged: {_number(replay.logged_grad_norm, 6)}"
        + (f"; usually {usual:.3g})" if math.isfinite(usual) else ")")
    )
    if update := replay.update:
        yield (
            f"That is the mean of {update['of']} updates. Update {update['number']}, whose norm is "
            f"{_number(update['grad_norm'], 6)}, was run again and is shown below."
        )
    is_finite = all(group["finite"] for group in replay.groups)
    heading = "by their gradient's projection on the total" if is_finite else "not finite first"
    if replay.tokens:
        groups = [group for group in replay.groups if group["trained_tokens"]]
        yield from _table(f"Groups, {heading}", groups, _GROUPS)
        if others := len(replay.groups) - len(groups):
            yield f"  and {others} that gave no gradient, or are not in this update"
        measure = "by the loss's gradient at their logit, |dL/dlogp| x (1 - p)"
        is_finite = replay.tokens[0]["finite"]
        title = f"Tokens, {measure}" if is_finite else "The first tokens that are not finite"
        yield from _table(title, replay.tokens, _TOKENS)
    else:
        yield from _table(f"Fragments, {heading}", replay.groups, _FRAGMENTS)
        title = f"Transitions, {heading}" if is_finite else "Transitions that are not finite"
        yield from _table(title, replay.transitions, _TRANSITIONS)
    yield f"\ncause: {replay.cause}\nfix:   {replay.fix}"


def _table(title: str, entries: list[Entry], columns: _Columns) -> Iterator[str]:
    shown = [[str(cell(entry)) for cell in columns.values()] for entry in entries[:MOST_SHOWN]]
    rows = [list(columns), *shown]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"\n{title}:"
    for row in rows:
        yield f"  {'  '.join(map(str.ljust, row, widths))}".rstrip()
    if len(entries) > MOST_SHOWN:
        yield f"  and {len(entries) - MOST_SHOWN} more, which --json lists"


def _number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}g}" if math.isfinite(value) else "not finite"


def _share(entry: Entry) -> str:
    if not entry["finite"]:
        return "not finite"
    return f"{entry['share']:6.1%}" if math.isfinite(entry["share"]) else "-"


def _rewards(group: Entry) -> str:
    rewards = [reward for reward in group["rewards"] if reward is not None]
    if len(rewards) > _MOST_REWARDS:
        return f"{min(rewards):.3g} to {max(rewards):.3g}"
    return " ".join(map(_number, group["rewards"])) or "-"


def _place(token: Entry) -> str:
    turn = f", turn {token['turn']}" if token["turn"] else ""
    return f"{token['completion']}{turn}"


_GROUPS: _Columns = {
    "share": _share,
    "norm": lambda group: _number(group["grad_norm"]),
    "row": row_name,
    "rewards": _rewards,
    "prompt": lambda group: repr(shorten(group["prompt"], 60)),
}
_TOKENS: _Columns = {
    "share": _share,
    "row": row_name,
    "completion": _place,
    "advantage": lambda token: _number(token["advantage"]),
    "logprob": lambda token: _number(token["logprob"]),
    "token": lambda token: repr(shorten(token["token"], 24)),
    "after": lambda token: repr(token["before"][-32:]),
}
_FRAGMENTS: _Columns = {
    "share": _share,
    "fragment": lambda group: group["fragment"],
    "transitions": lambda group: group["env_steps"],
    "staleness": lambda group: group["staleness"],
    "episode returns": _rewards,
}
_TRANSITIONS: _Columns = {
    "share": _share,
    "fragment": lambda step: step["fragment"],
    "env": lambda step: step["env"],
    "time": lambda step: step["time"],
    "reward": lambda step: _number(step["reward"]),
    "advantage": lambda step: _number(step["advantage"]),
    "value target": lambda step: _number(step["value_target"]),
    "largest observation": lambda step: _number(step["largest_observation"]),
}
