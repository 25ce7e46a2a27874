"""Probing a Gymnasium job: what a random policy earns and observes, and what a step costs."""

import math
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean, pstdev

import numpy as np

from headrace.analysis.learning.finding import Finding
from headrace.checks.check import Checklist, plural
from headrace.config import Config
from headrace.config.gym import GymConfig
from headrace.core import clock
from headrace.core.protocols import Workload
from headrace.gym.envs.preflight import check_env
from headrace.gym.rollout.runner import EnvRunner, make_envs
from headrace.gym.rollout.sampler import RandomSampler
from headrace.gym.types import Fragment
from headrace.gym.workload import GymWorkload
from headrace.probe.gym_scales import Scale, report_scales
from headrace.probe.report import ProbeReport, progress
from headrace.probe.step import PartOfStep, peak_memory, report_step, run_until
from headrace.runtime.cpus import compute_cores
from headrace.watchdog import heartbeat
from headrace.watchdog.state import Deadline

_STEPS, _EPISODES, _USUAL_S = 20_000, 100, 20
_MOST_STEPS, _LONGEST_S = 300_000, 60  # a sparse reward gets this long to show itself
_FEWEST_STEPS = 1_000  # on which to say that the reward never varies
_FEWEST_EPISODES = 10  # on which to say that the return never varies
_STEP_S = 30


@dataclass
class _Play:
    """What a random policy has seen so far."""

    observations: list[Scale]
    """One for each leaf of the observation space."""
    rewards: Scale = field(default_factory=Scale)
    discounted: Scale = field(default_factory=Scale)
    rewarded_steps: int = 0
    episodes: list[tuple[float, int]] = field(default_factory=list)
    seconds: float = 0.0

    def add(self, fragment: Fragment) -> None:
        if len(fragment.rewards):  # a step that only resets its environments has none
            for scale, rows in zip(self.observations, fragment.observations, strict=True):
                scale.add(rows)
            self.rewards.add(fragment.rewards)
            self.discounted.add(fragment.discounted_returns)
            self.rewarded_steps += int(np.count_nonzero(fragment.rewards))

    @property
    def has_signal(self) -> bool:
        """Whether some actions did better than others. A constant reward may add up differently."""
        if len({total for total, _ in self.episodes}) > 1:
            return True
        return self.rewards.high > self.rewards.low and len(self.episodes) < _FEWEST_EPISODES

    @property
    def is_enough(self) -> bool:
        steps = self.rewards.count
        is_usual = (steps >= _STEPS and len(self.episodes) >= _EPISODES) or self.seconds >= _USUAL_S
        return (is_usual and self.has_signal) or steps >= _MOST_STEPS or self.seconds >= _LONGEST_S


def probe_gym(config: Config, workload: Workload, report: ProbeReport) -> None:
    gym, checklist = config.gym, Checklist(["env"])
    assert gym is not None
    assert isinstance(workload, GymWorkload)
    env = check_env(config, gym, checklist)
    checklist.require()
    assert env is not None
    progress("playing a random policy")
    limits = config.rollout.call_timeout_s, config.deadlines.warn_s
    deadline = Deadline.under("in an environment", "rollout.call_timeout_s", *limits)
    sampler = RandomSampler(env.codec)
    sampler.seed(config.seed)
    with (
        heartbeat.deadline(deadline),
        closing(make_envs(env, gym.envs_per_worker, [sampler])) as envs,
    ):
        play = _play(EnvRunner(envs, sampler), gym, config.seed)
    _report_returns(report, play, envs.count)
    report_scales(report, gym, env.codec, play.observations, play.rewards, play.discounted)
    _judge_signal(report, play)
    _measure_step(report, config, workload, gym.batch_size * play.seconds / play.rewards.count)
    if config.checkpoint.init_from:
        report.notes.append("the weights in checkpoint.init_from may earn what this policy did not")


def _play(runner: EnvRunner, gym: GymConfig, seed: int) -> _Play:
    """Collect fragments that grow while they are quick, so that the time is checked often."""
    play, steps = _Play([Scale() for _ in runner.envs.codec.leaves]), 1
    runner.reset(seed)
    while not play.is_enough:
        began, collecting = clock.now(), runner.collect(steps, gym.gamma, complete=False)
        try:
            while True:
                next(collecting)
        except StopIteration as finished:
            seconds = clock.now() - began
            play.add(finished.value)
        play.episodes += [episode[:2] for episode in runner.pop_episodes()]
        play.seconds += seconds
        steps = min(2 * steps, gym.batch_size) if seconds < 1 else steps
    return play


def _report_returns(report: ProbeReport, play: _Play, envs: int) -> None:
    steps, count = play.rewards.count, len(play.episodes)
    played = f"{plural(steps, 'step')} of a random policy, and {plural(count, 'whole episode')}"
    report.add("played", played, env_steps=steps, episodes=count)
    if not count:
        text = f"unknown: no episode ended in {steps // envs:,} steps of each environment"
        report.add("return", text, random_return=None)
        report.notes.append(
            "if the environment has no time limit, training logs no reward/mean, and each "
            "evaluation runs to eval.max_episode_steps; gymnasium.wrappers.TimeLimit adds one"
        )
    else:
        returns, lengths = zip(*play.episodes, strict=True)
        found = {"mean": fmean(returns), "std": pstdev(returns)}
        found |= {"min": min(returns), "max": max(returns), "length_mean": fmean(lengths)}
        text = (
            "{mean:.4g} (std {std:.3g}, from {min:.4g} to {max:.4g}), in {length_mean:,.0f} steps"
        )
        report.add("return", text.format(**found), random_return=found)
        if len(set(lengths)) > 1 and sum(lengths) < steps / 2:
            report.notes.append("the return leaves out long episodes, which had not ended")
    seen = play.rewarded_steps
    text = f"yes, on {seen:,} of {steps:,} steps" if seen else "never"
    report.add("reward seen", text, reward_seen=seen > 0, rewarded_steps=seen)


def _judge_signal(report: ProbeReport, play: _Play) -> None:
    rewards = play.rewards
    if play.has_signal:
        return
    if rewards.count < _FEWEST_STEPS:
        report.doubt = f"the reward did not vary, but only {rewards.count:,} steps were played"
        return
    if not play.rewarded_steps:
        summary = "a random policy never saw a reward"
    elif rewards.high == rewards.low:
        summary = f"the reward never varied: it was {rewards.low:g} on every step"
    else:
        summary = f"the return never varied: it was {play.episodes[0][0]:g} in every episode"
    evidence = f"{plural(rewards.count, 'step')} and {plural(len(play.episodes), 'episode')}"
    fix = "reward progress toward the goal, or start some episodes nearer to it"
    report.findings.append(Finding("too_hard", 0, summary, fix, [evidence]))


def _measure_step(
    report: ProbeReport, config: Config, workload: GymWorkload, expected_s: float
) -> None:
    """Time a real step, unless its environment steps are expected to take too long."""
    rollouts = PartOfStep(expected_s, "estimated from the random policy's speed")
    update = peak = None
    if expected_s < _STEP_S:
        progress("timing a step")
        deadline = clock.now() + _STEP_S
        with (
            closing(workload.rollout_factory()()) as rollout,
            closing(workload.learner_factory()()) as learner,
        ):
            for role in (rollout, learner):
                role.set_threads(int(min(compute_cores(), role.max_threads or math.inf)))
            rollout.load_weights(learner.weights(rollout.dtype))
            for index in range(2):  # the first step also makes the environments, and warms up
                began = clock.now()
                if not (groups := run_until(rollout, {index: workload.task(index)}, deadline)):
                    break
                collected = clock.now()
                with peak_memory() as peak:
                    learner.prepare(groups)
                    learner.train(config.learner.lr)
                rollouts, update = (
                    PartOfStep(collected - began),
                    PartOfStep(clock.now() - collected),
                )
    if not update:
        report.notes.append(f"no batch was collected in {_STEP_S} s, so no update was timed")
    report_step(report, config, rollouts, update, peak, workload.sizes())
