"""The spread and the cost of each reward, on the sampled completions."""

from contextlib import closing
from dataclasses import replace
from statistics import fmean, pstdev
from typing import Any

from headrace.config import Config
from headrace.core.types import Group
from headrace.llm.agents.types import AGENT
from headrace.llm.preflight import ScoringSpec
from headrace.llm.rewards.loading import ENV, RewardPlan, Sample, Scoring
from headrace.llm.types import RewardResult
from headrace.probe.llm.sampling import Sampled
from headrace.probe.report import ProbeReport, duration
from headrace.sandbox.pool import ProcessPool

_LONG_ENOUGH_S = 2


def report_rewards(
    report: ProbeReport, sampled: Sampled, spec: ScoringSpec, config: Config
) -> None:
    costs, lines = _costs(sampled, spec, config), []
    timed = [group.cost for group in sampled.groups if group.cost]
    if spec.agent:
        costs[AGENT] = fmean(cost.agent_seconds for cost in timed)
    if spec.episodes:
        costs[ENV] += fmean(cost.env_seconds for cost in timed)
    found: dict[str, Any] = {}
    for name in spec.reward_names:
        by_group = [scores for group in sampled.groups if (scores := _scores(group, name))]
        if name == AGENT and not by_group:  # it returns answers, which the rewards score
            continue
        found[name] = {"seconds": costs[name]}
        text = "it applied to no completion"
        if scores := [score for group in by_group for score in group]:
            found[name] |= {
                "mean": fmean(scores),
                "std": pstdev(scores),
                "std_within_groups": fmean(map(pstdev, by_group)),
                "min": min(scores),
                "max": max(scores),
            }
            text = (
                "mean {mean:.3g}, from {min:.3g} to {max:.3g}; std {std:.3g}, and "
                "{std_within_groups:.3g} within groups"
            ).format(**found[name])
        lines.append(f"{name}: {text}; {duration(costs[name])} each")
    if spec.episodes and not spec.episodes.env:
        lines.append(f"the tools take {duration(costs[ENV])} in each episode")
    if spec.agent and AGENT not in found:
        lines.append(f"the agent's own code takes {duration(costs[AGENT])} in each episode")
    unscored = sum(episode.reward is None for episode in sampled.episodes)
    if error := next((group.error for group in sampled.groups if group.error), None):
        lines.append(
            f"{unscored} of {len(sampled.episodes)} completions could not be scored, and count as "
            f"wrong: {error.redacted().brief}"
        )
        if error.type == "TimeoutError":
            lines.append("to have the probe wait longer for a call, set rollout.call_timeout_s")
    report.add("rewards", "\n".join(lines), rewards=found, unscored=unscored)


def _scores(group: Group, name: str) -> list[float]:
    results = (episode.scores.get(name) for episode in group.payload)
    return [result.score for result in results if isinstance(result, RewardResult)]


def _costs(sampled: Sampled, spec: ScoringSpec, config: Config) -> dict[str, float]:
    """Return the seconds that an episode spends in each reward, and in its environment or tools."""
    plan = spec.rewards
    total = sum(sum(g.cost.rewards) for g in sampled.groups if g.cost) / len(sampled.episodes)
    if len(plan.specs) == 1 and not spec.episodes:
        return dict.fromkeys(plan.specs, total)
    # Sampling timed the rewards only together.
    costs = {
        name: _cost(replace(plan, specs={name: one}), sampled, config.rollout.call_timeout_s)
        for name, one in plan.specs.items()
        if name not in plan.judges
    }
    rest = max(total - sum(costs.values()), 0)
    # The judge is not asked again, as it may be paid for. Its time includes any environment's.
    return costs | dict.fromkeys(plan.judges, rest) | {ENV: 0 if plan.judges else rest}


def _cost(plan: RewardPlan, sampled: Sampled, timeout_s: float) -> float:
    """Score one group again, in a process of its own, and return the seconds for each episode."""
    group = min(sampled.groups, key=lambda group: group.rewards.count(None))
    samples = [
        Sample(
            t.last_text,
            sampled.tasks[group.id].payload.row,
            t.messages,
            t.finish_reason,
            [token for turn in t.turns for token in turn.completion.tokens],
            len(t.messages) - t.prompt_messages,
        )
        for t in group.payload
        if t.reward is not None
    ]
    together: list[tuple[float, float]] = []
    alone: list[tuple[float, float]] = []
    with closing(ProcessPool(plan.service, 1, timeout_s)) as pool:
        pool.submit(Scoring(samples, together=True), together).result()
        for one in samples:
            pool.submit(Scoring([one]), alone).result()
            if len(alone) > 1 and sum(seconds for seconds, _ in alone) > _LONG_ENOUGH_S:
                break
    warm = alone[1:] or alone  # the first call may import a library
    return together[0][0] / len(samples) + fmean(seconds for seconds, _ in warm)
