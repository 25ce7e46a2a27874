"""Writing a run's rewarded episodes, from its `groups.jsonl`, as rows for SFT."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from headrace.analysis.settings import read_settings
from headrace.errors import InputError
from headrace.llm.types import Message, Row
from headrace.log import ignoring
from headrace.telemetry.jsonl import JsonlWriter, read_jsonl

_WRITTEN = "written"


def export_episodes(run: Path, destination: Path, min_reward: float | None) -> str:
    """Write the file whole or not at all, and say what became of the episodes.

    Without `min_reward`, an episode is taken if an evaluation would count it as correct.
    """
    settings = read_settings(run)
    if not ((run / "groups.jsonl").is_file() and "llm.model" in settings):
        raise InputError(
            f"{run} is not a language model's run; name the folder of its groups.jsonl"
        )
    if destination.exists():
        raise InputError(f"{destination} already exists; name a new file")
    counts, seen = Counter[str](), set[bytes]()
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=destination.parent) as scratch:
            with closing(JsonlWriter(draft := Path(scratch, "rows"))) as writer:
                for row, about in _episodes(run, settings, min_reward, counts):
                    digest = hashlib.sha256(json.dumps(row).encode()).digest()
                    counts["repeated" if digest in seen else _WRITTEN] += 1
                    if digest not in seen:
                        seen.add(digest)
                        writer.write(row | about)
            if counts[_WRITTEN]:
                draft.rename(destination)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error}") from None
    left_out = ", ".join(f"{count:,} {why}" for why, count in counts.items() if why != _WRITTEN)
    if not counts[_WRITTEN]:
        raise InputError(
            f"{run} has no episode to write ({left_out or 'it sampled none'}); "
            "train for longer, or set a lower --min-reward"
        )
    return f"{counts[_WRITTEN]:,} written" + (f"; left out: {left_out}" if left_out else "")


def _episodes(
    run: Path, settings: dict[str, Any], min_reward: float | None, counts: Counter[str]
) -> Iterator[tuple[Row, Row]]:
    """Yield each wanted episode's row and where it came from. `counts` gets the others' reasons."""
    for group in read_jsonl(run / "groups.jsonl"):
        with ignoring(LookupError, TypeError, because="the line was edited"):
            for at, reward in enumerate(group["rewards"]):
                if why := _why_left_out(group, at, min_reward, settings["eval.pass_reward"]):
                    counts[why] += 1
                    continue
                about = {key: group[key] for key in ("source", "row", "step") if key in group}
                yield _row(group, at), about | {"reward": reward}


def _why_left_out(
    group: dict[str, Any], at: int, min_reward: float | None, pass_reward: float
) -> str | None:
    if (reward := group["rewards"][at]) is None:
        return "with no reward"
    if min_reward is not None and not reward >= min_reward:
        return f"with a reward under {min_reward:g}"
    if min_reward is None:
        parts = (values[at] for values in group.get("reward_parts", {}).values())
        score = next((part for part in parts if part is not None), reward)
        stated = group["correct"][at] if "correct" in group else None
        if not (score >= pass_reward if stated is None else stated):
            return "not correct"
    if group["finish_reasons"][at] != "stop":
        return "cut off"
    if not any(reply["content"].strip() or "tool_calls" in reply for reply in _replies(group, at)):
        return "empty"
    return None if "openings" in group else "from a release that did not keep whole prompts"


def _replies(group: dict[str, Any], at: int) -> list[Message]:
    """The messages after the prompt, up to the model's last."""
    if "messages" not in group:
        return [{"role": "assistant", "content": group["completions"][at]}]
    messages = group["messages"][at]
    return list(
        messages[
            : max((n for n, m in enumerate(messages, 1) if m["role"] == "assistant"), default=0)
        ]
    )


def _row(group: dict[str, Any], at: int) -> Row:
    row: Row = group["openings"][at if group["openings"][1:] else 0]
    prompt, replies = row["prompt"], _replies(group, at)
    if [message["role"] for message in prompt] == ["user"] and "messages" not in group:
        # Text suits a model with no chat template too.
        return row | {"prompt": prompt[0]["content"], "completion": replies[0]["content"]}
    return row | {"completion": replies}
