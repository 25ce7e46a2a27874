"""What is recorded of a group of episodes, in `groups.jsonl`."""

import json
import re
from collections import defaultdict
from typing import Any

from headrace.diagnose.failure import Cause, shorten
from headrace.diagnose.redact import hide_remembered
from headrace.llm.agents.types import AGENT
from headrace.llm.data.chat import Chat
from headrace.llm.data.messages import shown
from headrace.llm.limits import LONGEST_EXCERPT, valid_text
from headrace.llm.preflight import ScoringSpec
from headrace.llm.types import Message, PromptTask, RewardResult, Trajectory
from headrace.watchdog import heartbeat

_PROMPT_CHARACTERS = 1000
_REASON_CHARACTERS = 500
_KEY_CHARACTERS = 64
_KEYS_PER_REWARD = 64
_UNSEEN_MESSAGES = 16
_KEPT_KEYS = {
    "assistant": ("reasoning_content", "tool_calls", "function_call"),
    "tool": ("name", "tool_call_id"),
    "function": ("name",),
}
_NOT_IN_A_METRIC_NAME = re.compile(r"[^\w./ -]")

_Results = dict[str, RewardResult]


class GroupRecorder:
    """Builds each `Group.record`. It remembers the keys of rewards' own numbers, to limit them."""

    def __init__(self, spec: ScoringSpec, chat: Chat) -> None:
        self._spec, self._chat = spec, chat
        self._keys: defaultdict[str, set[str]] = defaultdict(set)
        self._warned: set[str] = set()

    def record(
        self, task: PromptTask, group: list[Trajectory], errors: list[Cause | None]
    ) -> dict[str, Any]:
        """Return the group's fields. `errors` has the cause for each episode with no reward."""
        names, asked = self._spec.reward_names, (t.messages[t.prompt_messages - 1] for t in group)
        prompts = [valid_text(shorten(shown(message), _PROMPT_CHARACTERS)) for message in asked]
        results = [_results(trajectory, names) for trajectory in group]
        if self._spec.agent and not any(AGENT in given for given in results):
            names = names[1:]  # the agent returned its answers, and no reward
        record: dict[str, Any] = {
            "prompt": prompts[0],
            "completions": [trajectory.last_text for trajectory in group],
            "finish_reasons": [trajectory.finish_reason for trajectory in group],
            "lengths": [trajectory.length for trajectory in group],
        }
        if len(names) > 1 or self._spec.rewards.weights:
            scored = [{} if error else given for given, error in zip(results, errors, strict=True)]
            record["reward_parts"] = {
                name: [given[name].score if name in given else None for given in scored]
                for name in names
            }
        correct = [_correct(given) for given in results]
        if any(verdict is not None for verdict in correct):
            record["correct"] = correct
        if any(reasons := list(map(_reason, results, errors))):
            record["reasons"] = reasons
        if numbers := self._numbers(results):
            record["reward_numbers"] = numbers
        if self._spec.has_turns:
            record["messages"] = [_messages(trajectory) for trajectory in group]
        if len(set(prompts)) > 1:
            record["prompts"] = prompts
        if any(trajectory.side_calls for trajectory in group):
            record["side_calls"] = [
                [list(map(_excerpt, call)) for call in t.side_calls] for t in group
            ]
        if not task.is_evaluation:
            record["openings"] = self._openings(task, group)
        return record

    def _openings(self, task: PromptTask, group: list[Trajectory]) -> list[dict[str, Any]]:
        """What each episode began with, in full, as fields of an SFT row. Just one if all agree."""
        is_agents = self._spec.agent is not None
        tools = [] if is_agents else self._chat.for_row(task.row).tools
        arguments = None if is_agents else task.row.get("chat_template_kwargs")
        openings = []
        for t in group:
            prompt = list(map(_recorded, t.messages[: t.prompt_messages]))
            if not self._chat.is_templated:  # `llm.system_prompt` would be added to it again
                prompt = prompt[-1:]
            fields = {"tools": t.tools or tools, "chat_template_kwargs": arguments}
            openings.append({"prompt": prompt} | {k: v for k, v in fields.items() if v})
        distinct = openings[:1] if openings.count(openings[0]) == len(openings) else openings
        return list(json.loads(json.dumps(distinct, default=str)))  # Parquet may hold dates

    def _numbers(self, results: list[_Results]) -> dict[str, list[float | None]]:
        columns: dict[str, list[float | None]] = defaultdict(lambda: [None] * len(results))
        for index, given in enumerate(results):
            for name, result in given.items():
                for key, number in result.numbers.items():
                    key = _NOT_IN_A_METRIC_NAME.sub("_", hide_remembered(key))[:_KEY_CHARACTERS]
                    if self._admit(name, key):
                        columns[f"{name}/{key}"][index] = number
        return dict(columns)

    def _admit(self, name: str, key: str) -> bool:
        keys = self._keys[name]
        if len(keys) < _KEYS_PER_REWARD:
            keys.add(key)
        if key not in keys and name not in self._warned:
            self._warned.add(name)
            heartbeat.notify(
                f"the reward {name} has returned numbers under more than {_KEYS_PER_REWARD} keys, "
                f"so {key!r} and later ones are not logged; use the same keys in every call"
            )
        return key in keys


def _results(trajectory: Trajectory, names: list[str]) -> _Results:
    """The results of the rewards that applied and did not fail, in the order of `names`."""
    scores = trajectory.scores
    return {name: score for name in names if isinstance(score := scores.get(name), RewardResult)}


def _correct(results: _Results) -> bool | None:
    return next((r.correct for r in results.values() if r.correct is not None), None)


def _reason(results: _Results, error: Cause | None) -> str | None:
    reasons = {name: result.reason for name, result in results.items() if result.reason}
    if error:
        text = str(error.redacted())
    elif len(reasons) > 1:
        text = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    else:
        text = "".join(reasons.values())
    # A reward's process does not know the settings' secrets, and a cut could split one.
    return shorten(hide_remembered(text), _REASON_CHARACTERS) or None


def _messages(trajectory: Trajectory) -> list[Message]:
    """The messages after the prompt. What follows the last turn is shortened.

    The rest has been in the model's context, which bounds its length.
    """
    replies = trajectory.messages[trajectory.prompt_messages :]
    recorded = list(map(_recorded, replies))
    seen = max((n for n, m in enumerate(recorded, 1) if m["role"] == "assistant"), default=0)
    recorded, unseen = recorded[:seen], recorded[seen : seen + _UNSEEN_MESSAGES]
    return recorded + list(map(_excerpt, unseen))


def _recorded(message: Message) -> Message:
    keys = _KEPT_KEYS.get(message["role"], ())
    kept = {key: message[key] for key in keys if message.get(key)}
    return {"role": message["role"], "content": shown(message)} | kept


def _excerpt(message: Message) -> Message:
    return _recorded(message) | {"content": shorten(shown(message), LONGEST_EXCERPT)}
