"""One training step, from waiting for a batch to its line in `metrics.jsonl`.

Everything here runs on the driver's main thread. `Loop.step` is the place to start reading.
"""

import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any

from headrace.checkpoint.manifest import Checkpoint
from headrace.checkpoint.resume import position_of, roll_back
from headrace.checkpoint.storage import StoragePath
from headrace.core import clock
from headrace.core.schedule import Schedule
from headrace.core.signals import interrupts_deferred
from headrace.core.types import Group, Metrics
from headrace.log import ignoring
from headrace.loop.buffer import RolloutBuffer
from headrace.loop.context import RunContext
from headrace.loop.cpu_sharing import CpuSharing
from headrace.loop.evaluation import Evaluator
from headrace.loop.hosts import TimedLearner, TimedRollout
from headrace.loop.launcher import WorkerLauncher
from headrace.loop.saving import Saver
from headrace.loop.stop_at import MissingMetrics, reached
from headrace.loop.token_scoring import TokenScoring
from headrace.loop.update import Update
from headrace.loop.weight_sync import WeightSync
from headrace.loop.workers import RolloutHandle, Workers
from headrace.telemetry.events import Phase, Record
from headrace.telemetry.metrics_log import MetricsLog

_POLL_S = 0.25


class Loop:
    """The training loop over one set of workers. A restart builds a new one from a checkpoint."""

    def __init__(
        self,
        context: RunContext,
        launcher: WorkerLauncher,
        resume_from: Checkpoint | None,
        stack: ExitStack,
    ) -> None:
        """Start the workers, and wait until they have the learner's weights. `stack` stops them."""
        self._context = context
        config, workload, out = context.config, context.workload, context.out
        drop_stale = config.rollout.on_stale == "drop"
        self._schedule = Schedule(
            groups_per_step=workload.groups_per_step,
            max_staleness=config.rollout.max_staleness,
            steps=config.steps,
            replace_zero_variance=workload.replace_zero_variance,
            drop_stale=drop_stale,
            start=position_of(resume_from),
        )
        context.version = self._schedule.version
        lines = resume_from.manifest["metrics"] if resume_from and resume_from.step else []
        context.stop_reason = reached(config, lines[-1]) if lines else None
        self._missing_metrics = MissingMetrics(config, context.events)
        context.checkpoints.open_at(context.version)
        self.workers = workers = Workers(context, launcher, stack)
        cores = CpuSharing(workers)
        cores.learner_working(False)
        self._weights = WeightSync(
            workers, workers.rollouts, direct=workload.sends_directly, skip_slow=drop_stale
        )
        if workload.trains_on_samples:
            self._weights.send()
            self._weights.wait()
        workers.may_restart = True
        notes = dict.fromkeys(note for facts in workers.facts.values() for note in facts.notes)
        for note in [*workload.notes, *notes]:
            context.events.incident("start", note, repeat=True)
        workload.restore(resume_from.manifest.get("workload", {}) if resume_from else {})
        roll_back(out, resume_from)
        context.telemetry.rewind()
        self._metrics = stack.enter_context(closing(MetricsLog(out / "metrics.jsonl")))
        stack.callback(self._flush_metrics, None)
        self._step_began = 0.0
        self._is_mid_update = False
        self._evaluations: list[Metrics] = []
        stack.callback(self._record_final_usage)
        self.buffer = buffer = RolloutBuffer(
            context, self._schedule, self._weights, cores, TokenScoring(workers)
        )
        stack.callback(buffer.close)
        self._update = Update(context, workers.learners, buffer)
        self.evaluator = Evaluator(context, workers, buffer, cores, self._weights)
        self.saver = Saver(context, resume_from, workers.learners, buffer, self._metrics)
        stack.callback(self.saver.close)

    @property
    def can_save(self) -> bool:
        """False if an update was cut short, which leaves the weights between two versions."""
        return not self._is_mid_update and self.workers.learners.healthy

    def step(self, *, saves_in_background: bool = False) -> Metrics:
        """Train on one batch, send the new weights, and evaluate or save if that is due.

        If the initial weights already reach `stop_at`, the first call saves them instead.
        """
        context, config, buffer = self._context, self._context.config, self.buffer
        step = context.version + 1
        context.directory.require()
        if step > config.steps:
            self._schedule.steps = None
        context.stop_reason = None
        if not self._step_began:
            initial = self._begin()
            if context.stop_reason:
                self.save()
                return initial
        if saves_in_background:
            self.saver.reserve_snapshots()
        self._weights.catch_up()
        buffer.admit()
        metrics: Metrics = {
            "step": step,
            "async/gen_buffer_qsize_at_wait_start": len(self._schedule.buffer),
            "async/gen_buffer_maxsize": self._schedule.capacity,
        }
        with context.phase(Phase.WAIT_FOR_GENERATION_BUFFER, step):
            batch = buffer.next_batch()
        if config.rollout.colocate:
            with context.phase(Phase.SYNC_WEIGHTS, step):
                engines = self.workers.rollouts.ready
                self.workers.wait_all([engine.call(TimedRollout.sleep) for engine in engines])
        if any(group.needs_logprobs for group in batch):
            with context.phase(Phase.WAIT_FOR_TEACHER, step) as about:
                cpu = time.process_time()
                batch = buffer.scoring.finish(batch, buffer.generate_until)
                about["cpu"] = time.process_time() - cpu
        groups = None
        try:
            with context.uninterrupted("update"):
                self._is_mid_update = True
                metrics |= self._train(batch, step)
                stats = buffer.finish_step()
                context.version = step
                metrics |= stats.metrics() | context.workload.summarise(stats.groups)
                self._metrics.add(step, metrics)
                groups, self._is_mid_update = stats.groups, False
            if context.workload.trains_on_samples:
                with context.phase(Phase.SYNC_WEIGHTS, step) as about:
                    cpu = time.process_time()
                    self._weights.send()
                    about["cpu"] = time.process_time() - cpu
            self._check_stop_at(metrics | self._timings(groups))
            if config.eval.every and self._is_due(config.eval.every):
                self._evaluate(step)
            if not context.stop_reason:
                buffer.admit()
            if self._is_due(config.checkpoint.every) or self.saver.is_due(self.evaluator.pending):
                self._metrics.add(step, self._timings(groups))
                self.saver.save(self.evaluator.pending, in_background=saves_in_background)
            self._collect_evaluation(wait=False)
        finally:
            if groups is not None:  # a step that was trained is recorded, whatever follows it
                with interrupts_deferred():
                    metrics |= self._timings(groups)
                    self._step_began += metrics["timing/step"]
                    context.telemetry.step(metrics, groups)
                    metrics |= self._log_step(metrics)
        if self._is_last_step:
            self.save()
        if context.telemetry.usage_is_due:
            context.telemetry.record_usage(self._learner_usage())
            context.telemetry.review()
        return metrics

    def save(self) -> StoragePath:
        return self.saver.save(self.evaluator.pending)

    def on_rollout_workers(self, function: Callable[[Any, int], Any]) -> list[Any]:
        """Run a function on each rollout worker between two steps, or on its replacement."""
        context, pool, buffer = self._context, self.workers.rollouts, self.buffer
        calls: dict[RolloutHandle, Future[Any]] = {}

        def results() -> list[Any] | None:
            for index, worker in enumerate(members := pool.members):
                if worker not in calls:
                    calls[worker] = worker.call(TimedRollout.run, function, index)
            own = [calls[worker] for worker in members]
            if futures.wait(own, _POLL_S).not_done or any(call.exception() for call in own):
                return None
            return [call.result() for call in own]

        with context.phase(Phase.WAIT_FOR_GENERATION_BUFFER, context.version):
            if context.config.rollout.workers and not context.config.rollout.max_staleness:
                # Otherwise timing would decide how much of the next batch the function affects.
                buffer.wait_for(lambda: not buffer.dispatcher.busy or None)
            while (found := results()) is None:
                self.workers.await_decisions()
                context.first_error.raise_if_set()
                self._weights.catch_up()
        return found

    def _begin(self) -> Metrics:
        """Start the clocks, and evaluate the initial weights. Returns step 0's metrics."""
        context, metrics = self._context, Metrics(step=0)
        context.events.note("begin", "driver", "begin", step=context.version + 1)
        self._record_rollout_usage(restart=True)
        context.telemetry.restart_usage(self._learner_usage())
        context.events.reset_timings()
        if context.config.eval.every and not context.version:
            self._metrics.add(0, {})
            self._evaluate(0)
            metrics["timing/eval"] = context.events.timings()["timing/eval"]
            metrics |= self._log_step(metrics)
        self._step_began = clock.now()
        return metrics

    def _train(self, batch: list[Group], step: int) -> Metrics:
        try:
            return self._update.run(batch, step)
        except Exception:
            self._is_mid_update = self._update.may_have_changed_weights()
            raise

    @property
    def _is_last_step(self) -> bool:
        context = self._context
        return context.version == context.config.steps or bool(context.stop_reason)

    def _is_due(self, every: int) -> bool:
        return self._is_last_step or (every > 0 and self._context.version % every == 0)

    def _check_stop_at(self, metrics: Metrics) -> None:
        context = self._context
        self._missing_metrics.check(metrics)
        context.stop_reason = context.stop_reason or reached(context.config, metrics)

    def _evaluate(self, step: int) -> None:
        config = self._context.config
        with self._context.phase(Phase.EVAL, step):
            self._collect_evaluation(wait=True)
            self.evaluator.begin(step)
            self._collect_evaluation(wait=not config.evaluates_in_parallel or self._is_last_step)

    def _collect_evaluation(self, *, wait: bool) -> None:
        if result := self.evaluator.result(wait=wait):
            self._metrics.add(result["eval/version"], result)
            self._evaluations.append(result)
            self.saver.best.consider(result)
            self._check_stop_at(result)

    def _timings(self, groups: list[Group]) -> Metrics:
        """Return the speed and timing metrics of the step so far."""
        seconds = clock.now() - self._step_began
        timings = {"timing/step": seconds, **self._context.events.timings()}
        return self._context.workload.speed(groups, seconds) | timings

    def _log_step(self, metrics: Metrics) -> Metrics:
        """Write and show a step. Returns the newest evaluation that ended since the last one."""
        evaluations, self._evaluations = self._evaluations, []
        self._context.events.reset_timings()
        self._metrics.add(metrics["step"], metrics)
        self._flush_metrics(self.evaluator.pending)
        self._context.progress.step(metrics, evaluations)
        self._context.note_lost_output()
        return evaluations[-1] if evaluations else {}

    def _flush_metrics(self, evaluating: int | None) -> None:
        for line in self._metrics.flush_ready(evaluating):
            self._context.telemetry.track(line)

    def _learner_usage(self) -> Record:
        return self.workers.learners.workers[0].call(TimedLearner.usage).result()

    def _record_rollout_usage(self, *, restart: bool = False) -> None:
        for worker, usage in self.workers.usage(restart=restart).items():
            self._context.events.note("account", worker, "account", **usage)

    def _record_final_usage(self) -> None:
        if self._step_began:
            with ignoring(OSError, because="a full disk may be why the run is closing"):
                self._context.telemetry.record_usage({})
                self._record_rollout_usage()
