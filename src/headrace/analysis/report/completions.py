"""The completions that the page shows, read from lines of `groups.jsonl` and of `evals/`."""

import json
from pathlib import Path
from typing import Any

from headrace.analysis.report.sampling import EvenSample
from headrace.diagnose.failure import shorten
from headrace.telemetry.events import Record
from headrace.telemetry.jsonl import is_number, read_jsonl

_MOST_GROUPS, _MOST_COMPLETIONS = 300, 8
_LONGEST_TEXT, _LONGEST_LABEL = 3000, 500


def sample_groups(folder: Path) -> list[Record]:
    """Return evenly spaced groups of a run, each with its first few completions."""
    sample = EvenSample(_MOST_GROUPS)
    for group in read_jsonl(folder / "groups.jsonl"):
        if has_completions(group):
            sample.add(group)
    return [
        {key: label(group.get(key)) for key in ("step", "row", "ending")}
        | ({"row": label(f"{group.get('row')} of {group['source']}")} if "source" in group else {})
        | {"prompt": prompt(group), "completions": _first_completions(group)}
        for group in sample.items
    ]


def has_completions(record: Record) -> bool:
    return _entry(record, "completions", 0) is not None


def completion(record: Record, at: int) -> Record:
    """Return one of a line's completions, with None for whatever was not recorded about it."""
    messages, text = _entry(record, "messages", at), _entry(record, "completions", at)
    text, side_calls = _transcript(messages) or text, _entry(record, "side_calls", at)
    for call in side_calls if isinstance(side_calls, list) else []:
        text = f"{text}\n\n[a call outside this conversation]\n{_transcript(call)}"
    reward, correct = _entry(record, "rewards", at), _entry(record, "correct", at)
    return {
        "text": shorten(str(text), _LONGEST_TEXT),
        "reward": reward if is_number(reward) else None,
        "correct": None if correct is None else bool(correct),
        "reason": label(_entry(record, "reasons", at)),
    }


def prompt(record: Record) -> str:
    return shorten(str(record.get("prompt", "")), _LONGEST_TEXT)


def label(value: object) -> str | None:
    return None if value is None else shorten(str(value), _LONGEST_LABEL)


def _transcript(messages: object) -> str:
    """Write out messages, with their reasoning and tool calls. Anything else gives no text."""
    if not (isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        return ""
    lines = []
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            lines.append(f"[reasoning] {reasoning}")
        lines.append(f"[{message.get('role')}] {message.get('content')}")
        if calls := message.get("tool_calls"):
            lines.append(f"[tool calls] {json.dumps(calls, ensure_ascii=False)}")
    return "\n".join(lines)


def _first_completions(group: Record) -> list[Record]:
    count = min(len(group["completions"]), _MOST_COMPLETIONS)
    return [completion(group, at) for at in range(count)]


def _entry(record: Record, key: str, at: int) -> Any:
    """Return an item of one of a line's lists, which an edit may have cut short or removed."""
    values = record.get(key)
    return values[at] if isinstance(values, list) and at < len(values) else None
