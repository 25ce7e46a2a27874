"""Saving the loop's state as a checkpoint, and keeping the best one.

At most one checkpoint is being written. While training goes on, the learners write their snapshots,
and the `saver` thread then commits the checkpoint and deletes the oldest. If that fails, the main
thread saves again without a snapshot, so that an error which lasts is reported like any other.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from headrace.checkpoint.manifest import Checkpoint
from headrace.checkpoint.storage import Listing, StoragePath
from headrace.checkpoint.writer import ShareWriter
from headrace.diagnose.failure import Cause
from headrace.log import logger
from headrace.loop.best import BestEvaluation
from headrace.loop.buffer import RolloutBuffer
from headrace.loop.context import RunContext
from headrace.loop.hosts import TimedLearner
from headrace.loop.workers import LearnerGroup
from headrace.sandbox.code_upload import digests
from headrace.telemetry.events import Phase
from headrace.telemetry.jsonl import read_jsonl
from headrace.telemetry.metrics_log import MetricsLog

_MUCH_UNSAVED_S = 3600


class Saver:
    """Writes checkpoints of the last finished step."""

    def __init__(
        self,
        context: RunContext,
        resume_from: Checkpoint | None,
        learners: LearnerGroup,
        buffer: RolloutBuffer,
        metrics: MetricsLog,
    ) -> None:
        self._context, self._learners, self._buffer = context, learners, buffer
        self._metrics = metrics
        self._settings = context.config.checkpoint
        self._saved_at = time.monotonic()
        self._pending: Future[Cause | None] | None = None
        """The checkpoint that is being written. Its result is why that failed."""
        self._has_reserved = self._is_closed = False
        stored = resume_from.manifest.get("best") if resume_from else None
        self.best = BestEvaluation(self._settings, stored)
        # A parallel evaluation may end after its step was saved, and the metric may have changed.
        if self._settings.keeps_best:
            for line in read_jsonl(context.out / "metrics.jsonl"):
                if "eval/version" in line and context.checkpoints.has(line["step"]):
                    self.best.consider(line)

    def reserve_snapshots(self) -> None:
        """Have the learners set memory aside, once, if a step before the last may be saved."""
        settings, context, ranks = self._settings, self._context, len(self._learners.workers)
        steps, every = context.config.steps, settings.every
        is_planned = every and (steps - 1) // every > context.version // every
        if not self._has_reserved and (is_planned or settings.every_minutes or settings.keeps_best):
            self._has_reserved, sizes = True, context.workload.sizes()
            room = sizes.checkpoint + sizes.learner.host * ranks  # the update must still fit
            share = sizes.checkpoint // ranks
            self._learners.call(TimedLearner.reserve_snapshot, share, room).result()

    def is_due(self, evaluating: int | None) -> bool:
        """Whether this step must be saved for another reason than `checkpoint.every`."""
        context, minutes = self._context, self._settings.every_minutes
        unsaved_s = time.monotonic() - self._saved_at
        if not minutes and unsaved_s > _MUCH_UNSAVED_S:
            self._saved_at = time.monotonic()
            message = "over an hour of training is not saved; set checkpoint.every_minutes=30"
            context.events.incident("unsaved", message)
        has_failed = bool(self._pending and self._pending.done() and self._pending.result())
        is_protected = context.version in self._protected(evaluating)
        return has_failed or is_protected or 0 < minutes * 60 <= unsaved_s

    def save(self, evaluating: int | None, *, in_background: bool = False) -> StoragePath:
        """Write this step's checkpoint, unless there is one, and delete the oldest."""
        checkpoints, step = self._context.checkpoints, self._context.version
        if self._pending or not checkpoints.has(step):
            with self._saving():
                went_well = self._await_pending()
                if not checkpoints.has(step):
                    self._write(step, self._protected(evaluating), in_background and went_well)
        return checkpoints.at(step)

    def finish(self) -> None:
        """Wait for the checkpoint that is being written, if there is one."""
        if self._pending:
            with self._saving():
                self._await_pending()

    def close(self) -> None:
        """Abandon a checkpoint that is still being written: the folder is about to be released."""
        self._is_closed = True

    def _protected(self, evaluating: int | None) -> list[float | None]:
        """Return the best step, and the one being evaluated, which may yet prove better."""
        return [self.best.step, evaluating] if self._settings.keeps_best else []

    @contextmanager
    def _saving(self) -> Iterator[None]:
        context = self._context
        with context.uninterrupted("save"), context.phase(Phase.SAVE_CHECKPOINTS, context.version):
            yield

    def _await_pending(self) -> bool:
        cause = self._buffer.generate_until(self._pending) if self._pending else None
        self._pending = None
        if cause:
            message = f"a checkpoint could not be written in the background: {cause.brief}"
            self._context.events.incident("save_failed", message, repeat=True)
        return not cause

    def _write(self, step: int, protected: list[float | None], in_background: bool) -> None:
        context, learners, wait = self._context, self._learners, self._buffer.generate_until
        checkpoints, workload, position = (
            context.checkpoints,
            context.workload,
            self._buffer.position,
        )
        self._saved_at = time.monotonic()
        self._buffer.log.flush_to_disk()
        state = {
            "tasks": {"next": position.next, "open": position.open},
            "identity": workload.identity(),
            "workload": workload.state(),
            "code": digests(context.code),
            "best": self.best.record(),
            "metrics": self._metrics.snapshot(),
        }
        checkpoints.prepare(step)
        commit = partial(self._commit, step, state, protected)
        try:
            timed = context.phase(Phase.SAVE_HF_MODEL, step)
            with timed if workload.saves_hf_model else nullcontext():
                folder = checkpoints.unfinished(step)
                wait(learners.call(TimedLearner.save_model, folder, in_background))
            listings = wait(learners.call(TimedLearner.save_optimizer))
            if None not in listings:
                commit([listing for listing in listings if listing])
                return
        except BaseException:
            checkpoints.discard(step)
            raise
        self._pending = Future()
        arguments = (step, commit, self._pending)
        threading.Thread(target=self._follow, args=arguments, name="saver", daemon=True).start()

    def _follow(
        self, step: int, commit: Callable[[list[Listing]], None], done: Future[Cause | None]
    ) -> None:
        """Wait for every rank's files, without waiting for the update that it is running."""
        try:
            channels = [w.side_channel(TimedLearner.on_writer) for w in self._learners.workers]
            results = [ask(ShareWriter.result).result() for ask in channels]
            cause = next((result for result in results if isinstance(result, Cause)), None)
            if not (cause or self._is_closed):
                commit(results)
        except Exception as error:
            logger.debug("a checkpoint could not be committed in the background", exc_info=True)
            cause = Cause.of(error)
        if cause and not self._is_closed:
            self._context.checkpoints.discard(step)
        done.set_result(cause)

    def _commit(
        self, step: int, state: dict[str, Any], protected: list[float | None], parts: list[Listing]
    ) -> None:
        checkpoints = self._context.checkpoints
        checkpoints.commit(step, state, {name: part[name] for part in parts for name in part})
        checkpoints.prune(but=protected)
