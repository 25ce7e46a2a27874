"""Evaluating a version, on the rollout workers or on workers that do nothing else."""

import itertools
from dataclasses import replace

from headrace.analysis.answers import NOT_COMPARABLE, accuracy_change, answers_file, write_answers
from headrace.analysis.videos import video_file, video_in, write_video
from headrace.core.types import Group, Metrics, Task
from headrace.diagnose.failure import RunError
from headrace.loop.buffer import Dispatcher, GroupState, RolloutBuffer
from headrace.loop.context import RunContext
from headrace.loop.cpu_sharing import CpuSharing
from headrace.loop.weight_sync import WeightSync
from headrace.loop.workers import Workers
from headrace.telemetry.events import Phase


class Evaluator:
    """Runs one evaluation at a time, so that each measures a single version."""

    def __init__(
        self,
        context: RunContext,
        workers: Workers,
        buffer: RolloutBuffer,
        cores: CpuSharing,
        rollout_weights: WeightSync,
    ) -> None:
        self._rollout_weights = rollout_weights
        self.pending: int | None = None
        """The version that is being evaluated."""
        self._context, self._workers, self._buffer, self._cores = context, workers, buffer, cores
        self._dispatcher = Dispatcher(workers.evaluators, context.events)
        self._weights = WeightSync(workers, workers.evaluators)
        self._ids = itertools.count(-1, -1)  # training groups count up from 0
        self._states: list[GroupState] = []

    def begin(self, version: int) -> None:
        """Start an evaluation. The rollout workers finish it here, as their weights will change."""
        assert self.pending is None
        self.pending, workers = version, self._workers
        self._states = self._states_of(self.tasks())
        if workers.evaluators.members and (unfinished := _unfinished(self._states)):
            self._weights.send(keep=True)
            self._dispatcher.submit(unfinished)
        else:
            self._run_on_rollout_workers(self._states)

    def tasks(self) -> list[Task]:
        workers = self._workers.evaluators.members or self._workers.rollouts.members
        return self._context.workload.eval_tasks(len(workers))

    def run_now(self, tasks: list[Task]) -> list[Group]:
        """Run tasks on the rollout workers between two steps, whatever evaluation is pending."""
        context, buffer = self._context, self._buffer
        with context.phase(Phase.EVAL, context.version):
            self._cores.learner_working(False)
            if not context.config.rollout.max_staleness:
                # Sharing a batch with these tasks would change the next step's rounding errors.
                buffer.wait_for(lambda: not buffer.dispatcher.busy or None)
            self._run_on_rollout_workers(states := self._states_of(tasks))
            return self._results(states)

    def result(self, *, wait: bool) -> Metrics | None:
        """Return the pending evaluation's metrics, once. None if there is none, or not yet."""
        while self._dispatcher.busy:
            self._context.first_error.raise_if_set()
            try:
                self._weights.catch_up()
            except RunError as error:
                if error.failure.kind != "placement":
                    raise
                self._abandon(error)
                return None
            self._cores.evaluating(beside_training=self._context.config.evaluates_in_parallel)
            if not (self._dispatcher.collect(wait=wait) or wait):
                return None
        if (version := self.pending) is None:
            return None
        groups = self._results(self._states)
        self._end()
        return self.conclude(version, groups)

    def conclude(self, version: int, groups: list[Group]) -> Metrics:
        """Save an evaluation's answers or video, and return its metrics."""
        context = self._context
        metrics = {"eval/version": version, **context.workload.summarise_eval(groups)}
        if video := video_in(groups):
            context.directory.require()
            write_video(video_file(context.out, version), video)
        if answers := context.workload.answers(groups):
            context.directory.require()
            write_answers(answers_file(context.out, version), answers)
            if version and (start := answers_file(context.out, 0)).exists():
                metrics |= accuracy_change(start, answers, context.config.set_names)
                if "eval/accuracy_change" not in metrics:
                    context.events.incident("not_comparable", NOT_COMPARABLE)
        return metrics

    def _states_of(self, tasks: list[Task]) -> list[GroupState]:
        """The tasks that need no worker are finished here, with the learner's current weights."""
        states = [GroupState(next(self._ids), replace(task, is_evaluation=True)) for task in tasks]
        given = [state for state in states if state.take_given(self._context.version)]
        for state, group in zip(given, self._results(given), strict=True):
            state.result = group
        return states

    def _results(self, states: list[GroupState]) -> list[Group]:
        return self._buffer.scoring.finish([state.result for state in states if state.result])

    def _run_on_rollout_workers(self, states: list[GroupState]) -> None:
        if not (states := _unfinished(states)):
            return
        self._cores.learner_working(False)
        if not self._context.workload.trains_on_samples:  # so they have not had the weights
            self._rollout_weights.send(keep=True)
            self._rollout_weights.release()
        self._buffer.dispatcher.submit(states)
        self._buffer.wait_for(lambda: all(state.result for state in states) or None)

    def _abandon(self, error: RunError) -> None:
        """Give up an evaluation that has no worker, so that training can go on."""
        message = f"step {self.pending} is not evaluated: {error.failure.summary}"
        self._context.events.incident("not_evaluated", message, repeat=True)
        self._dispatcher.cancel(state.id for state in self._states)
        self._end()

    def _end(self) -> None:
        self.pending, self._states = None, []
        self._weights.release()


def _unfinished(states: list[GroupState]) -> list[GroupState]:
    return [state for state in states if not state.result]
