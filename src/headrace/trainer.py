"""The public `Trainer`: it checks a job, runs the loop, and restarts the loop after a failure."""

import atexit
import gc
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from headrace.analysis.report.page import write_page
from headrace.analysis.report.reading import read_run
from headrace.checkpoint import rundir
from headrace.checkpoint.manager import CheckpointManager
from headrace.checkpoint.manifest import Checkpoint
from headrace.checkpoint.resume import (
    require_same_meaning,
    require_same_task,
    save_later_state,
    starting_points,
)
from headrace.checkpoint.warm_start import with_warm_start
from headrace.config import Config
from headrace.config.root import resolved, to_toml, user_code
from headrace.core.signals import STOP_SIGNALS, exiting_on
from headrace.core.types import Group, Task
from headrace.diagnose.failure import Cause, RunError
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.loop.context import RunContext
from headrace.loop.stopping import emergency_checkpoint, save_after, save_last_step
from headrace.posix import prefer_huge_pages
from headrace.preflight.job import Preflight
from headrace.runtime.address import uses_other_ray
from headrace.runtime.launch import ray_session
from headrace.runtime.preload import gc_paused, preloaded_actors
from headrace.sandbox.code_upload import changed_files, frozen
from headrace.telemetry.progress import Progress
from headrace.watchdog import heartbeat
from headrace.workloads import module_to_preload, run_layout

if TYPE_CHECKING:
    from headrace.core.protocols import Workload
    from headrace.loop.loop import Loop

T = TypeVar("T")


class Trainer:
    """A training run. Creating one checks the job and starts its workers; use it in a `with` block.

    With `resume`, it continues from the newest checkpoint of the run in `out`, if there is one.
    Raises `InputError` for what must be changed before a run can start, and `RunError` for a
    run that failed.
    """

    def __init__(
        self, config: Config, out: str | os.PathLike[str] | None = None, *, resume: bool = False
    ) -> None:
        if resume and not out:
            raise InputError("to resume, name the run's directory with --out")
        self.out = rundir.named(out or rundir.unused_name())
        resumed = self.out if resume and rundir.is_run(self.out) else None
        self.config, self._notes = with_warm_start(resolved(config), resumed)
        self._is_closed = False
        self._loop: Loop | None = None
        with ExitStack() as stack:
            stack.enter_context(exiting_on(STOP_SIGNALS))
            self._open(stack, resume=resume)
            self._stack = stack.pop_all()
        atexit.register(self.close)

    @property
    def best(self) -> Path | str | None:
        """The checkpoint with the best evaluation, if the settings keep it."""
        if not (self._loop and (step := self._loop.saver.best.step)):
            return None
        folder = self._checkpoints.at(step)
        return folder.local or folder.where

    @property
    def stop_reason(self) -> str | None:
        """Which metric reached its threshold in `stop_at` at the last step, or None."""
        return self._context.stop_reason

    def step(self) -> dict[str, float]:
        """Train one step, and return its metrics, with any evaluation that ended meanwhile.

        If the step is to be saved, its checkpoint is whole when this returns.
        After a restart from a checkpoint, the step may be one that was returned before.
        """
        with self._running():
            before = self._context.version
            # A step may fail after it has been trained and saved, and then needs no repeat.
            while not self._try_step() and self._context.version <= before:
                pass
        return self._metrics

    def fit(self) -> dict[str, float]:
        """Train until `steps` or `stop_at` is reached, and return the last step's metrics."""
        with self._running():
            context = self._context
            while context.version < self.config.steps and not context.stop_reason:
                self._try_step(saves_in_background=True)
            if context.stop_reason:
                self._progress.say(f"finished at step {context.version}: {context.stop_reason}")
        return self._metrics

    def evaluate(self) -> dict[str, float]:
        """Evaluate the current weights, save the answers, and return the metrics.

        The result is not logged, and counts towards neither the best checkpoint nor `stop_at`.
        """
        groups = self._run_tasks(self._open_loop().evaluator.tasks())
        return self._open_loop().evaluator.conclude(self._context.version, groups)

    def generate(self, prompts: Iterable[str | list[dict[str, Any]]]) -> list[str]:
        """Return a completion of each prompt, which is text or a list of chat messages.

        It is greedy unless `eval.temperature` is set. No reward, environment or tool is called.
        """
        tasks = self._context.workload.generation_tasks(prompts)
        return [group.payload for group in self._run_tasks(tasks)]

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every Gymnasium environment that trains, and return their results.

        The call is repeated on the environments of a worker that is replaced, and after a resume.
        If it fails, this raises `InputError`, and the run can go on.
        """

        def on_workers(function: Callable[[Any, int], Any]) -> list[Any]:
            return self._until_done(lambda loop: loop.on_rollout_workers(function))

        context = self._context
        results = context.workload.call_envs(on_workers, name, args, kwargs)
        save_later_state(context.directory, context.version, context.workload.state())
        return results

    def save(self) -> Path | str:
        """Write a checkpoint of this step, unless there is one. Returns its path, or its URL."""
        with self._running():
            folder = self._open_loop().save()
        return folder.local or folder.where

    def close(self) -> None:
        """Save the last step if it is not saved yet, stop the workers, and write the report."""
        if not self._is_closed and self._context.version > (self._checkpoints.latest or 0):
            with self._running():
                save_last_step(self._context, self._loop)
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and not self._is_closed:  # the caller's own error, between two steps
            try:
                with self._watching():
                    save_after(error, self._context, self._loop)
            finally:
                self._shut_down()
        self.close()

    def _open(self, stack: ExitStack, *, resume: bool) -> None:
        """Check the job, and only then write to its directory and start it."""
        config, out, directory = self.config, self.out, rundir.RunDirectory(self.out)
        existed, is_new = out.exists(), not (resume and rundir.is_run(out))
        if is_new:
            rundir.check_unused(out)
        else:
            stack.enter_context(rundir.locked(out))
        self._code = stack.enter_context(frozen(user_code(config)))
        preflight = Preflight(config, out, stack, thorough=False)
        preflight.checklist.require()
        prefer_huge_pages()
        self._progress = progress = stack.enter_context(closing(Progress(config.steps)))
        self._checkpoints = checkpoints = CheckpointManager(config, directory, progress)
        resume_from, self._init_from = starting_points(config, out, checkpoints, resume=resume)
        self._early_ray = stack.enter_context(ExitStack())
        with gc_paused():
            self._preloaded = self._start_early(preflight)
            workload = preflight.load(resume_from or self._init_from)
        preflight.checklist.require()
        assert workload is not None
        if resume_from:
            require_same_task(resume_from, workload.identity())
        elif self._init_from:
            require_same_meaning(self._init_from, workload.identity())
        if is_new:
            stack.enter_context(rundir.locked(out))
            rundir.check_unused(out)  # another run may have come and gone meanwhile
        try:
            with rundir.refusing_a_full_disk(out), ExitStack() as run:
                checkpoints.claim(stack)
                changes = directory.begin(to_toml(config))
                progress.say(f"run directory: {out}")
                if changes:
                    progress.say(f"settings that have changed: {', '.join(changes)}")
                if resume_from:
                    if edited := changed_files(resume_from.manifest.get("code"), self._code.bundle):
                        progress.say(f"code that has changed: {', '.join(edited)}")
                    progress.say(f"resuming after step {resume_from.step}")
                elif resume:
                    progress.say("no checkpoint yet: starting")
                self._start(preflight, workload, resume_from, run)
                stack.callback(self._write_report)
                stack.push(run.pop_all())
        except InputError:
            if is_new:  # nothing ran, so the corrected command may use the same directory
                stack.close()
                rundir.clear(out, keep_folder=existed)
            raise

    def _start_early(self, preflight: Preflight) -> dict[str, Any]:
        """Start Ray and the first actors now, if they can use the time of the slow checks."""
        config, plan = self.config, preflight.plan
        if plan and not uses_other_ray(config) and (module := module_to_preload(config)):
            because = "Ray is started again once a watchdog can explain its failure"
            with ignoring(Exception, because=because), ExitStack() as stack:
                stack.enter_context(ray_session(num_gpus=plan.gpus))
                actors = preloaded_actors(config, module)
                self._early_ray.push(stack.pop_all())
                return actors
        return {}

    def _start(
        self,
        preflight: Preflight,
        workload: "Workload",
        resume_from: Checkpoint | None,
        stack: ExitStack,
    ) -> None:
        config, plan = self.config, preflight.plan
        assert plan is not None
        self._context = context = RunContext(
            config, workload, self._progress, self._checkpoints, stack
        )
        for note in [*self._notes, *preflight.notes()]:
            if note not in workload.notes:  # which the loop shows
                context.events.incident("check", note, repeat=True)
        watchdog = context.watchdog
        with (
            watchdog.watching(watchdog.deadlines.waits[None]),
            watchdog.recording_failure(context.first_error),
        ):
            stack.push(self._early_ray.pop_all())
            if config.has_actors:
                stack.enter_context(ray_session(num_gpus=plan.gpus))
            max_workers = plan.max_rollout_workers(workload.sizes().rollout)
            context.telemetry.start(run_layout(config, workload, plan.cores, max_workers))
            self._workers_stack = stack.enter_context(ExitStack())
            self._start_loop(resume_from)

    def _start_loop(self, resume_from: Checkpoint | None) -> None:
        # These import torch, which takes seconds, and most mistakes are found without it.
        from headrace.loop.launcher import WorkerLauncher
        from headrace.loop.loop import Loop

        start = resume_from or self._init_from
        with ExitStack() as stack:
            launcher = WorkerLauncher(self._context, start, stack, self._preloaded)
            self._loop = Loop(self._context, launcher, resume_from, stack)
            self._workers_stack.push(stack.pop_all())
        lines = resume_from.manifest["metrics"] if resume_from else []
        last = lines[-1] if lines else {}
        self._metrics = {name: math.nan if value is None else value for name, value in last.items()}

    def _open_loop(self) -> "Loop":
        if self._is_closed or self._loop is None:
            raise RuntimeError("this Trainer is closed")
        return self._loop

    def _try_step(self, *, saves_in_background: bool = False) -> bool:
        """Run a step. Returns False if it failed, and every worker was restarted instead."""
        metrics = self._attempt(lambda loop: loop.step(saves_in_background=saves_in_background))
        self._metrics = metrics or self._metrics
        return metrics is not None

    def _run_tasks(self, tasks: list[Task]) -> list[Group]:
        return self._until_done(lambda loop: loop.evaluator.run_now(tasks))

    def _until_done(self, work: Callable[["Loop"], T]) -> T:
        with self._running():
            while (result := self._attempt(work)) is None:
                pass
        return result

    def _attempt(self, work: Callable[["Loop"], T]) -> T | None:
        """Return the result of `work`, or None if it failed and every worker was restarted."""
        context = self._context
        try:
            return work(self._open_loop())
        except (InputError, RunError):
            self._open_loop().workers.await_decisions()
            if not (restart := context.first_error.restart):
                raise
        context.directory.require()
        context.record_restart(restart)
        emergency_checkpoint(context, self._loop)
        self._loop = None
        self._workers_stack.close()
        context.first_error.clear()
        gc.collect()  # the error's traceback may hold a model, on the GPU that the next one needs
        context.events.phase = None
        with heartbeat.deadline(context.watchdog.deadlines.waits[None]):
            self._start_loop(self._checkpoints.newest())
        return None

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Watch the block. If it fails or is interrupted, save what was trained, and close."""
        self._open_loop()
        try:
            with self._watching():
                try:
                    with self._context.watchdog.recording_failure(self._context.first_error):
                        yield
                except BaseException as error:
                    save_after(error, self._context, self._loop)
                    raise
        except BaseException:
            self._shut_down()
            raise

    @contextmanager
    def _watching(self) -> Iterator[None]:
        self._code.activate()  # another Trainer may have run since the last step
        context, watchdog = self._context, self._context.watchdog
        with context.events.working(), watchdog.watching(watchdog.deadlines.between_phases):
            yield

    def _shut_down(self) -> None:
        self._is_closed = True
        atexit.unregister(self.close)
        self._stack.close()

    def _write_report(self) -> None:
        if not self._context.directory.is_ours:
            return
        try:
            run = read_run(self.out)
            if run.verdict.bottleneck and not run.failure:
                self._progress.say(f"{run.learning}\n\n{run.verdict}")
            write_page(run)
        except Exception as error:  # must not fail a run, nor hide why one failed
            self._progress.warn(f"report.html was not written: {Cause.of(error)}")
