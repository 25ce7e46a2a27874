"""Predicts how long a run would take with other settings, from the timings that it recorded."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.analysis.profile import Cost, Pauses, Profile, RunLayout
from headrace.analysis.simulator import SimulatedGroup, Simulator, Timings, Work, slowdown
from headrace.core.schedule import Outcome
from headrace.telemetry.events import BOOKKEEPING, Phase

_EVENTS_PER_SIMULATION = 3000
_PAUSE_EVERY = 4  # steps, in the simulation that measures what a pause costs
_NEGLIGIBLE_REWARD_S = 0.002
_ROUND_TRIP_S = 0.004  # how long a Ray actor is idle between the work of two steps
_CALL_S = 0.001  # the driver's time for each actor, once to send weights and once between steps

StepTimes = Mapping[str, float]
"""The seconds that one step spent in each phase."""


class Predictor:
    """Simulates a run's recorded timings under other layouts. `layout` is the run's own."""

    def __init__(self, profile: Profile, layout: RunLayout) -> None:
        self._layout, self._keep_rate, self._pauses = layout, profile.keep_rate, profile.pauses
        steps = [step for step in list(profile.steps.values()) if step.get(Phase.RUN_TRAINING)]
        costs = list(profile.groups)
        self._process_start = statistics.median(cost.process_start for cost in costs)
        self._needs_processes = costs[-1].needs_processes and layout.reward_processes > 0
        # The first steps competed with processes that were starting, and no setting speeds them up.
        cold = min(layout.max_staleness + 2, len(steps) // 4)
        first, steps = steps[:cold], steps[cold:]
        usual = statistics.fmean(map(_seconds, steps))
        self._warm_up = max(sum(_seconds(step) - usual for step in first), 0)
        later = costs[len(costs) * cold // profile.trained :]
        if any(cost.outcome == "GRADIENT" for cost in later):
            costs = later
        random.Random(0).shuffle(costs)  # a short simulation must see a fair sample
        marginal, done = _marginal_cost(costs, layout), profile.trained
        calls = sum(sum(cost.rewards) for cost in costs)
        self._timings = Timings(
            groups=[_simulated_group(cost, marginal, layout) for cost in costs],
            training=[_training(step) for step in random.Random(0).sample(steps, len(steps))],
            sending=_sending(steps),
            loading=profile.seconds("rollout")["weights"] / done,
            between_steps=profile.seconds("learner")[BOOKKEEPING] / done,
            worker_cores=profile.worker_cores(),
            reward_cores=sum(cost.reward_cpu for cost in costs) / calls if calls else 0,
            marginal=marginal,
            max_open=min(cost.max_open for cost in costs),
        )

    def seconds(self, layout: RunLayout) -> float:
        """Predict the duration of the whole run, without the time to start its workers."""
        if layout.splits_batch:
            layout = replace(layout, groups_per_step=max(layout.workers, 1))
        timings = self._timings_for(layout)
        kept = self._keep_rate if layout.sample_full_batch else 1
        events = layout.groups_per_step * (1 + len(timings.groups[0].rewards)) / kept
        affordable = int(min(_EVENTS_PER_SIMULATION / events, 40))
        horizon = min(layout.steps, max(affordable, 2 * _PAUSE_EVERY))
        plain = Simulator(layout, timings, horizon).seconds()
        total = plain * layout.steps / horizon

        def pause_seconds(pauses: Pauses, pause: Work, every: int, evaluates: bool) -> float:
            between = math.ceil(layout.steps / every) - 1 if every else 0
            cost = pause.seconds
            if between * cost > 0.02 * total and horizon > _PAUSE_EVERY:
                # Generation may overlap with a pause, so a simulation measures what one adds.
                simulator = Simulator(layout, timings, horizon)
                added = simulator.seconds(pause, _PAUSE_EVERY, evaluates=evaluates) - plain
                if horizon % _PAUSE_EVERY == 0:
                    added -= pause.seconds
                cost = max(added, 0) / ((horizon - 1) // _PAUSE_EVERY)
            # Nothing overlaps with the first evaluation, or with a pause after the last step.
            ends = 2 if evaluates else 1
            return between * cost + ends * pause.seconds + pauses.warm_up(between + ends)

        saves, evals = self._pauses["save"], self._pauses["eval"]
        worker_ratio = max(self._layout.workers, 1) / max(layout.workers, 1)
        evaluation = evals.usual * max(worker_ratio, min(timings.worker_cores / layout.cores, 1))
        saving = pause_seconds(saves, Work(saves.usual, 0.5), layout.checkpoint_every, False)
        evaluating = pause_seconds(evals, Work(evaluation), layout.eval_every, True)
        starting = self._reward_start_seconds(layout) - self._reward_start_seconds(self._layout)
        return total + saving + evaluating + self._warm_up + starting

    def _reward_start_seconds(self, layout: RunLayout) -> float:
        processes = layout.reward_processes * max(layout.workers, 1)
        return self._process_start * slowdown(layout.cores, processes)

    def _timings_for(self, layout: RunLayout) -> Timings:
        """Scale the recorded timings to another layout."""
        recorded, timings, groups = self._layout, self._timings, self._timings.groups
        scale = layout.epochs / recorded.epochs
        if layout.splits_batch:
            share = recorded.groups_per_step / layout.groups_per_step
            groups = [replace(group, seconds=group.seconds * share) for group in groups]
        else:
            scale *= layout.groups_per_step / recorded.groups_per_step
        if recorded.sample_full_batch and not layout.sample_full_batch:
            scale *= self._keep_rate  # a group with no gradient costs no training
        calls = _CALL_S * (layout.workers - recorded.workers)
        sending = timings.sending.seconds + calls
        if recorded.workers and not layout.workers:  # only the worker's own copy remains
            sending = timings.loading
        more = layout.reward_processes / recorded.reward_processes if self._needs_processes else 1
        return replace(
            timings,
            max_open=math.ceil(timings.max_open * more),
            groups=groups,
            training=[replace(work, seconds=work.seconds * scale) for work in timings.training],
            sending=replace(timings.sending, seconds=sending),
            loading=timings.loading + (_ROUND_TRIP_S if layout.workers else 0),
            between_steps=max(timings.between_steps + calls, 0),
        )


def _seconds(step: StepTimes) -> float:
    return sum(step.get(phase, 0) for phase in Phase)


def _training(step: StepTimes) -> Work:
    phases = Phase.RUN_TRAINING, Phase.WAIT_FOR_TEACHER
    seconds = sum(step.get(phase, 0) for phase in phases)
    cores = sum(step.get(f"{phase}_cpu", 0) for phase in phases) / seconds
    return Work(seconds + step.get(Phase.CONVERT_TO_TRAINING_INPUT, 0), cores)


def _sending(steps: Sequence[StepTimes]) -> Work:
    seconds = sum(step.get(Phase.SYNC_WEIGHTS, 0) for step in steps)
    cpu = sum(step.get(f"{Phase.SYNC_WEIGHTS}_cpu", 0) for step in steps)
    return Work(seconds / len(steps), max(cpu / (seconds or 1), 1))


def _concurrency(cost: Cost) -> float:
    """Return how many groups shared this group's worker, on average."""
    return max(cost.latency / cost.own, 1) if cost.own else 1


def _simulated_group(cost: Cost, marginal: float, layout: RunLayout) -> SimulatedGroup:
    alone = cost.latency / (1 + marginal * (_concurrency(cost) - 1))
    seconds = cost.own if layout.splits_batch else alone
    rewards = cost.rewards if max(cost.rewards, default=0) > _NEGLIGIBLE_REWARD_S else ()
    waiting = cost.agent_seconds + cost.env_seconds
    return SimulatedGroup(seconds, rewards, Outcome[cost.outcome], waiting)


def _marginal_cost(costs: list[Cost], layout: RunLayout) -> float:
    """Estimate `Timings.marginal`, from the time per token if the batch size varied enough."""
    measured = [cost for cost in costs if cost.tokens]
    others = [_concurrency(cost) - 1 for cost in measured]
    if len(others) >= 20 and statistics.pstdev(others) > 0.2 * (statistics.fmean(others) + 1):
        per_token = [cost.latency / cost.tokens for cost in measured]
        slope, alone = statistics.linear_regression(others, per_token)
        return min(max(slope / alone, 0), 1) if alone > 0 else 1
    # Until its batch is large, a GPU's decoding is limited by reading the weights.
    return 0.05 if layout.rollout_on_gpu else 0.5
