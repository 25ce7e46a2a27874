"""Sampling groups from the model before training, within a budget of time."""

from dataclasses import dataclass, field
from statistics import fmean, median

from headrace.checks.check import plural
from headrace.config import Config
from headrace.core import clock
from headrace.core.protocols import RolloutWorker
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Task
from headrace.diagnose.failure import RunError
from headrace.errors import InputError
from headrace.llm.early_stop import failed_rewards
from headrace.llm.types import RewardResult, Trajectory
from headrace.llm.workload import LLMWorkload
from headrace.probe.report import ProbeReport, duration, progress
from headrace.probe.step import run_until

_MOST_GROUPS = 64
_USUAL_S, _UNCLEAR_S, _LONGEST_S = 20, 90, 300
# Sampling goes on past the usual time until it has this many groups, and this many with a gradient.
_FEWEST_GROUPS, _FEWEST_GRADIENTS = 16, 4
_CPU_SEQUENCES, _CPU_TOKENS = 64, 8192  # the most that a CPU is given at once


@dataclass
class Sampled:
    """The groups that were sampled, and the rule by which an episode is correct."""

    reward_names: list[str]
    pass_reward: float
    at_once: int
    """The number of groups that were generated together. At most, it is a step's."""
    groups: list[Group] = field(default_factory=list)
    tasks: dict[int, Task] = field(default_factory=dict)
    """Each group's task, by the group's id."""
    seconds: list[float] = field(default_factory=list)
    """The time of each batch of `at_once` groups."""

    @property
    def episodes(self) -> list[Trajectory]:
        return [episode for group in self.groups for episode in group.payload]

    @property
    def with_gradient(self) -> list[Group]:
        return [group for group in self.groups if group.outcome is Outcome.GRADIENT]

    @property
    def batch_seconds(self) -> float:
        """The usual time of a batch. The first also starts processes, and may compile code."""
        return median(self.seconds[1:] or self.seconds)

    @property
    def pass_rate(self) -> float:
        return fmean(map(self.is_correct, self.episodes))

    def is_correct(self, episode: Trajectory) -> bool:
        """Go by the first reward that gives `correct`, or else by the first one that applies."""
        scores = (episode.scores.get(name) for name in self.reward_names)
        results = [score for score in scores if isinstance(score, RewardResult)]
        if episode.reward is None:
            return False
        stated = (result.correct for result in results if result.correct is not None)
        return next(stated, results[0].score >= self.pass_reward)


def sample(
    config: Config, workload: LLMWorkload, rollout: RolloutWorker, report: ProbeReport
) -> Sampled:
    """Sample the run's own first tasks, whose rows are shuffled.

    The time is checked between batches, because ending one early would favour short completions.
    """
    llm = config.llm
    assert llm is not None
    at_once = llm.groups_per_step
    if not config.rollout.gpus_per_worker:
        fitting = min(_CPU_SEQUENCES, _CPU_TOKENS // llm.max_new_tokens) // llm.group_size
        at_once = max(min(at_once, fitting), 1)
    sampled = Sampled(workload.sources[""].scoring.reward_names, config.eval.pass_reward, at_once)
    deadline = clock.now() + _LONGEST_S
    progress(f"sampling {plural(at_once, 'group')} of {llm.group_size} at a time")
    while not _is_enough(sampled):
        began, first = clock.now(), len(sampled.tasks)
        tasks = {index: workload.task(index) for index in range(first, first + at_once)}
        sampled.tasks |= tasks
        sampled.groups += run_until(rollout, tasks, deadline)
        sampled.seconds.append(clock.now() - began)
        progress(f"sampled {plural(len(sampled.groups), 'group')} in {sum(sampled.seconds):.0f} s")
    if not sampled.groups:
        raise InputError(
            f"no group was sampled and scored in {duration(_LONGEST_S)} on this machine; probe on "
            "a faster one, or lower llm.max_new_tokens, llm.group_size or llm.groups_per_step"
        )
    if _mostly_failed(sampled):
        raise RunError(failed_rewards(sampled.groups))
    if unfinished := len(sampled.tasks) - len(sampled.groups):
        report.notes.append(
            f"{plural(unfinished, 'group')} had not ended after {duration(_LONGEST_S)}, so the "
            "figures favour short completions, and a step takes longer than they say"
        )
    return sampled


def _is_enough(sampled: Sampled) -> bool:
    count, seconds = len(sampled.groups), sum(sampled.seconds)
    if count >= _MOST_GROUPS or seconds >= _UNCLEAR_S:
        return True
    is_clear = len(sampled.with_gradient) >= _FEWEST_GRADIENTS and seconds >= _USUAL_S
    return count >= _FEWEST_GROUPS and (is_clear or _mostly_failed(sampled))


def _mostly_failed(sampled: Sampled) -> bool:
    return 2 * sum(g.outcome is Outcome.FAILED for g in sampled.groups) > len(sampled.groups)
