"""Preflight's dry run of the user's reward, environment and tools on made-up completions.

It runs in a child process, which imports this module, so nothing here imports torch.
"""

import functools
from typing import TYPE_CHECKING, Any

from headrace.checks.check import Check, plural
from headrace.diagnose.failure import Cause, shorten
from headrace.llm.envs.openenv import is_full
from headrace.llm.envs.server import EnvRequest, EnvServer, EpisodePlan
from headrace.llm.rewards.loading import RewardPlan, Rewards, Sample, Scores, Scoring
from headrace.llm.rewards.transient import Transient
from headrace.llm.types import RewardResult, Row
from headrace.sandbox.child import giving_up
from headrace.sandbox.pool import NotPicklable, run_once
from headrace.sandbox.user_code import their_place

if TYPE_CHECKING:  # pydantic would slow the start of the child process
    from headrace.config import Config

_WAIT_S = 1.5
_THOROUGH_WAIT_S = 30
_LONGEST_LIST = 80

Schemas = list[dict[str, Any]]


def try_reward(
    plan: RewardPlan, samples: list[Sample], config: "Config", *, thorough: bool
) -> Check:
    """Check the reward. Raises `InputError` if it does not load, or ends its process."""
    wait_s = _THOROUGH_WAIT_S if thorough else _WAIT_S
    work = functools.partial(_score, plan, samples, wait_s)
    try:
        results = run_once(work, "llm.reward", config.deadlines.start_s)
    except NotPicklable:
        Rewards(plan)
        results = []
    if not results:
        return Check("reward", "ok", "it loads")
    if isinstance(last := results[-1], str):
        return Check("reward", "ok", f"it loads, and gave {last} for a made-up completion")
    if last is None:
        summary = f"it loads, and had not returned from a call after {wait_s:g} s"
        fix = "if it is meant to be that slow, raise rollout.reward_processes"
        return Check("reward", "warn", summary, fix) if thorough else Check("reward", "ok", summary)
    summary = f"it failed on every made-up completion: {last}{their_place(last)}"
    if isinstance(last, Transient) and last.status:
        return Check("reward", "warn", summary, "check its server; the run retries such a call")
    # An error that does not depend on the completion will happen on the model's too.
    certain = len({str(result) for result in results}) == 1
    fix = "fix it; if it accepts only real completions, set checks.skip=reward"
    return Check("reward", "fail" if certain else "warn", summary, fix)


def _score(plan: RewardPlan, samples: list[Sample], wait_s: float) -> list[str | Cause | None]:
    """Score samples until one does not fail. None stands for a call that has not returned."""
    rewards = Rewards(plan)
    results: list[str | Cause | None] = []
    for sample in samples:
        with giving_up(wait_s, [*results, None]):
            (scores,) = rewards(Scoring([sample]))
            scores |= rewards(Scoring([sample, sample], together=True))[0]
            applies = any(score is not None for score in scores.values())
            total = plan.total(scores) if applies else 0.0
            results.append(total if isinstance(total, Cause) else _described(total, scores))
        if not isinstance(results[-1], Cause):
            break
    return results


def _described(total: float, scores: Scores) -> str:
    """The total, and the other fields that were understood in the rewards' dicts."""
    results = [score for score in scores.values() if isinstance(score, RewardResult)]
    fields = ["correct"] if any(result.correct is not None for result in results) else []
    fields += [key for result in results for key in result.numbers]
    listed = f" (with {shorten(', '.join(fields), _LONGEST_LIST)})" if fields else ""
    return f"{total:g}{listed}"


def try_episodes(plan: EpisodePlan, row: Row | None, timeout_s: float) -> tuple[Check, Schemas]:
    """Return the check and the tools' schemas. Raises `InputError` if the code does not load."""
    work = functools.partial(_run_episode, plan, row)
    try:
        schemas, cause = run_once(work, plan.service.setting, timeout_s)
    except NotPicklable:
        schemas, cause = _run_episode(plan, None)
    if cause:
        summary = f"it failed in a made-up episode: {cause}{their_place(cause)}"
        fix = "fix it; if it accepts only real replies, set checks.skip=env"
        return Check("env", "fail", summary, fix), schemas
    return Check("env", "ok", plural(len(schemas), "tool") if schemas else "it loads"), schemas


def _run_episode(plan: EpisodePlan, row: Row | None) -> tuple[Schemas, Cause | None]:
    server, reply = EnvServer(plan), None
    if row and plan.env:
        with giving_up(_WAIT_S, (server.schemas, None)):
            if not isinstance(reply := server(EnvRequest(0, row)), Cause):
                reply = server(EnvRequest(0, message={"role": "assistant", "content": "42"}))
                server(EnvRequest(0))
    return server.schemas, reply if isinstance(reply, Cause) and not is_full(reply) else None
