"""Stopping a run that cannot learn from its groups, and saying why."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from headrace.config.llm import LLMConfig
from headrace.core.schedule import Outcome
from headrace.core.types import Group
from headrace.diagnose.failure import Cause, Failure, RunError
from headrace.llm.agents.types import AGENT

# The window holds two steps' groups, but never so few that a couple of unlucky calls end a run.
_MIN_FAILURE_WINDOW = 8
_EXCERPT_CHARACTERS = 200


class EarlyStop:
    """Raises `RunError` when most recent rewards have failed, or no group gives a gradient."""

    def __init__(self, llm: LLMConfig) -> None:
        self._llm = llm
        self._patience = llm.no_gradient_steps * llm.groups_per_step
        self._without_gradient: list[Group] = []
        self._window = max(2 * llm.groups_per_step, _MIN_FAILURE_WINDOW)
        self._recent: defaultdict[str, deque[Group]] = defaultdict(
            lambda: deque(maxlen=self._window)
        )
        """By source, since one broken reward would otherwise just leave its source out of a mix."""

    def check(self, group: Group) -> None:
        (recent := self._recent[group.source]).append(group)
        if 2 * sum(other.outcome is Outcome.FAILED for other in recent) > self._window:
            raise RunError(failed_rewards(recent))
        if group.outcome is Outcome.GRADIENT:
            self._without_gradient.clear()
        elif self._patience:
            self._without_gradient.append(group)
            if len(self._without_gradient) >= self._patience:
                raise RunError(_no_gradient(self._without_gradient, self._llm))


def failed_rewards(groups: Sequence[Group]) -> Failure:
    """Describe the reward errors in these groups, with one example."""
    failed = [group for group in groups if group.outcome is Outcome.FAILED]
    example = failed[0]
    culprit, fix = "the reward", "make the reward return a finite number for every completion"
    if "messages" in example.record:
        culprit = "the reward, a tool or the environment"
        fix = "fix it, so that it handles anything that the model writes"
        if example.error and example.error.type == "ConnectionError":
            fix = "see that the server is running, and then resume the run"
    if any(isinstance(t.scores.get(AGENT), Cause) for t in example.payload or ()):
        culprit = "the agent"
        fix = "correct the agent; an episode counts only if it calls the model and then returns"
        if example.error and example.error.type == "TimeoutError":
            fix = "make it return sooner, or raise the setting that is named"
    elif example.error and example.error.message.startswith("llm.advantage"):
        culprit, fix = "llm.advantage", "make it return a finite number for any rewards"
    elif example.error and "llm.rate_limit.retry_s" in example.error.message:
        fix = "check the server that it calls; to wait longer for it, raise llm.rate_limit.retry_s"
    elif example.error and example.error.type in ("JudgeError", "VerdictError"):
        culprit, fix = "the judge", "check the settings in [llm.judge], or use a stronger judge"
    elif example.error and example.error.type == "TimeoutError":
        fix = "make it faster, or raise rollout.call_timeout_s"
    summary = f"{culprit} failed for {len(failed)} of the last {len(groups)} groups"
    summary += f" of the source {example.source}" if example.source else ""
    index = example.rewards.index(None) if None in example.rewards else 0
    evidence = _quote(example, index) if example.record["lengths"][index] else None
    return Failure("reward", summary, cause=example.error, evidence=evidence, fix=fix)


def _no_gradient(groups: Sequence[Group], llm: LLMConfig) -> Failure:
    counts = Counter(map(_reason, groups))
    commonest = counts.most_common(1)[0][0]
    example = next(group for group in groups if _reason(group) == commonest)
    fixes = {
        "reward errors": "fix the reward",
        "all cut off": f"raise llm.max_new_tokens (now {llm.max_new_tokens}), or set llm.stop",
        "all right": "the model has learnt these rows; use harder ones",
        "all wrong": "check that the reward accepts a right answer; if it does, use easier rows, "
        "a stronger model or a larger llm.group_size, or warm up with llm.algorithm=sft",
    }
    tally = ", ".join(f"{count} {reason}" for reason, count in counts.most_common())
    return Failure(
        "no_gradient",
        f"no group gave a gradient in the last {len(groups)}: GRPO needs rewards that differ "
        "within a group",
        cause=example.error,
        evidence=f"{tally}\n{_quote(example, 0)}",
        fix=fixes.get(commonest, "make the reward tell completions apart, or raise llm.temperature")
        + f" (or wait longer: llm.no_gradient_steps is {llm.no_gradient_steps})",
    )


def _reason(group: Group) -> str:
    """Say in a few words why a group gave no gradient."""
    rewards = {reward for reward in group.rewards if reward is not None}
    if not (rewards or group.error):  # distillation with no reward loses only masked episodes
        return "all cut off"
    if group.outcome is Outcome.FAILED or 2 * group.rewards.count(None) >= len(group.rewards):
        return "reward errors"
    # Rewards that differ and give no gradient were masked for being cut off.
    if rewards != {1} and (len(rewards) > 1 or "stop" not in group.record["finish_reasons"]):
        return "all cut off"
    reward = min(rewards)
    return {0.0: "all wrong", 1.0: "all right"}.get(reward, f"all scored {reward:g}")


def _quote(group: Group, index: int) -> str:
    text, reward = group.record["completions"][index], group.rewards[index]
    shown = repr(text[:_EXCERPT_CHARACTERS]) + ("..." if len(text) > _EXCERPT_CHARACTERS else "")
    return f"for example {shown}" + ("" if reward is None else f", which scored {reward:g}")
