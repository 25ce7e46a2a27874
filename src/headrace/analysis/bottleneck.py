"""Names what limits a run's speed, from how the learner and the workers spent their time."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from headrace.analysis.profile import Cost, Profile
from headrace.telemetry.events import BOOKKEEPING, CALLER, Phase

_BALANCED_IDLE_SHARE = 0.1  # a run is balanced if neither side is idle for more of its time
_FILTERING_KEEP_RATE = 0.5  # below this, slow generation is blamed on filtering
_MIN_SHARE_SHOWN = 0.02
_MOST_SOURCES_SHOWN = 3

# Phases that count as another one.
_COUNTS_AS: dict[str, str] = {
    Phase.CONVERT_TO_TRAINING_INPUT: Phase.RUN_TRAINING,
    Phase.SAVE_HF_MODEL: Phase.SAVE_CHECKPOINTS,
}
# How the evidence describes a state, where its name will not do.
_WORDING = {
    Phase.WAIT_FOR_GENERATION_BUFFER: "waiting for groups",
    Phase.WAIT_FOR_TEACHER: "waiting for the teacher",
    Phase.RUN_TRAINING: "training",
    Phase.SYNC_WEIGHTS: "sending weights",
    Phase.EVAL: "evaluating",
    Phase.SAVE_CHECKPOINTS: "saving",
    BOOKKEEPING: "keeping records",
    CALLER: "in the calling program",
    "environment": "in the environment",
    "agent": "waiting for agents",
    "reward": "waiting for rewards",
    "blocked": "blocked at the staleness limit",
    "paused": "paused for the learner",
    "weights": "loading weights",
}


@dataclass(frozen=True)
class Bottleneck:
    """The part of a run that limits its speed, and the measurements that show it."""

    name: str
    evidence: str
    """One sentence on each line."""


def find_bottleneck(profile: Profile) -> Bottleneck | None:
    """Return the run's bottleneck, or None until a step has been trained."""
    learner, worker = _shares(profile.seconds("learner")), _shares(profile.seconds("rollout"))
    layout = profile.layout
    if not (layout and profile.trained and learner and worker):
        return None
    who = "each rollout worker" if layout.workers > 1 else "the rollout worker"
    evidence = [_describe("the learner", learner)]
    if not layout.trains_on_samples:
        phases = Phase.RUN_TRAINING, Phase.EVAL, Phase.SAVE_CHECKPOINTS, BOOKKEEPING
        shares = zip(("training", "evaluation", "checkpoint", "data"), phases, strict=True)
        return Bottleneck(_largest({name: learner[phase] for name, phase in shares}), evidence[0])
    evidence += [_describe(who, worker), *_describe_sources(list(profile.groups))]
    if episodes := [cost for cost in list(profile.groups) if cost.agent_seconds]:
        own = fmean(cost.agent_seconds for cost in episodes)
        model = fmean(cost.model_seconds for cost in episodes)
        evidence.append(
            f"the average episode spent {own:.2f} s in the agent's own code, "
            f"and {model:.2f} s waiting for the model"
        )

    starved = learner[Phase.WAIT_FOR_GENERATION_BUFFER]
    # A worker in the driver loads its weights inside the learner's own `sync_weights` phase.
    loading = worker["weights"] if layout.workers else 0
    rollout_side = {
        "generation": worker["generating"],
        "environment": worker["environment"],
        "agent": worker["agent"],
        "reward": worker["reward"],
    }
    # The learner waits for the slowest worker, while the others are idle and lower the mean.
    straggling = max(starved / (sum(rollout_side.values()) + loading or 1), 1)
    rollout_side = {name: share * straggling for name, share in rollout_side.items()}
    learner_side = {
        "training": learner[Phase.RUN_TRAINING],
        "teacher": learner[Phase.WAIT_FOR_TEACHER],
        "weight_sync": learner[Phase.SYNC_WEIGHTS] + loading * straggling,
        "evaluation": learner[Phase.EVAL],
        "checkpoint": learner[Phase.SAVE_CHECKPOINTS],
    }
    name = _largest(learner_side | rollout_side)
    if layout.overlaps and name not in ("evaluation", "weight_sync", "teacher"):
        # Both sides work at once, so the side that waits less sets the pace.
        idle = worker["blocked"] - learner[CALLER] + worker["paused"]
        is_starving = starved > min(idle, max(learner_side.values()))
        name = _largest(rollout_side if is_starving else learner_side)
        is_balanced = max(starved, idle) < _BALANCED_IDLE_SHARE * (1 - learner[CALLER])
        if is_balanced and name != "checkpoint":
            name = "balanced"
    if name in rollout_side and profile.keep_rate < _FILTERING_KEEP_RATE:
        name, dropped = "filtering", 1 - profile.keep_rate
        evidence.insert(0, f"{dropped:.0%} of groups give no gradient and are replaced")
    return Bottleneck(name, "\n".join(evidence))


def _describe_sources(costs: list[Cost]) -> list[str]:
    """Say which of a mix's sources take the workers' time."""
    seconds, groups = defaultdict[str, float](float), Counter(cost.source for cost in costs)
    for cost in costs:
        seconds[cost.source] += cost.own + sum(cost.rewards) + cost.agent_seconds + cost.env_seconds
    if len(groups) < 2 or not (total := sum(seconds.values())):
        return []
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MOST_SOURCES_SHOWN]
    return [
        f"the source {name} gave {groups[name] / len(costs):.0%} of the groups, and took "
        f"{seconds[name] / total:.0%} of the time of generating and scoring"
        for name in slowest
    ]


def _largest(shares: dict[str, float]) -> str:
    return max(shares, key=shares.__getitem__)


def _shares(seconds: dict[str, float]) -> defaultdict[str, float]:
    """Convert a role's seconds in each state to shares of its time. Empty if it has no time."""
    shares: defaultdict[str, float] = defaultdict(float)
    if total := sum(seconds.values()):
        for state, state_seconds in seconds.items():
            shares[_COUNTS_AS.get(state, state)] += state_seconds / total
    return shares


def _describe(who: str, shares: dict[str, float]) -> str:
    """Return a sentence such as "the learner spent 60% of its time training, 40% saving"."""
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    parts = [
        f"{s:.0%} {_WORDING.get(state, state)}" for state, s in ranked if s >= _MIN_SHARE_SHOWN
    ]
    return f"{who} spent " + ", ".join(parts).replace("% ", "% of its time ", 1)
