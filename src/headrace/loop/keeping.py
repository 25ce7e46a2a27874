"""The driver's side of keeping steps for `headrace replay`: which steps, and within what disk.

A new step takes the place of kept steps that are less important, and never of its equals, since
the first fault is usually the cause of the later ones. After a resume or a restart, a step that was
kept after the checkpoint stays until the run trains that step again, or needs its room.
"""

import math
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint import kept_steps
from headrace.checkpoint.kept_steps import KeepReason
from headrace.checkpoint.recorder import KeepRequest, Recording, require_space, write_problem
from headrace.core.spikes import SpikeDetector
from headrace.core.types import Group, Metrics
from headrace.diagnose.probes import size
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.loop.context import RunContext
from headrace.loop.hosts import TimedLearner
from headrace.loop.workers import LearnerGroup
from headrace.posix import flush_to_disk
from headrace.runtime.worker import Worker
from headrace.telemetry.jsonl import read_jsonl

_GIB = 1 << 30
_MOST_UNNAMED = 20  # steps; a small network's would otherwise pile up by the thousand


class _Kept(NamedTuple):
    importance: int
    size: int


class StepKeeper:
    """Keeps the steps whose gradient is a spike or is not finite, and those that the user named."""

    def __init__(self, context: RunContext, learners: LearnerGroup) -> None:
        self._context, self._learners = context, learners
        settings = context.config.learner
        self._named = frozenset(settings.replay_steps)
        self._limit = int(min(settings.replay_gib, _GIB) * _GIB)
        self._draft = context.out / kept_steps.FOLDER / kept_steps.DRAFT
        self._spikes, self._last_was_finite = SpikeDetector(), True
        for line in read_jsonl(context.out / "metrics.jsonl"):
            self._add_norm(_norm_in(line))
        self._remove_draft()
        self._kept = self._read_folders()
        if past := sorted(
            step for step in self._named - self._kept.keys() if step <= context.version
        ):
            context.events.incident(
                "replay_steps",
                f"learner.replay_steps names {past}, but the run goes on after step "
                f"{context.version}; `{self._command(past[0])}` says how to keep an earlier step",
            )

    def request(self, step: int) -> KeepRequest | None:
        if not self._limit:
            return None
        rooms = (self._room(step, self._reason(step, norm)) for norm in (1.0, math.nan))
        folder = None if self._learners.workers[0].is_actor else self._draft
        return KeepRequest(step in self._named, self._spikes, next(rooms), next(rooms), folder)

    def end_step(
        self, step: int, batch: Sequence[Group], metrics: Metrics, recordings: Sequence[Recording]
    ) -> None:
        """Keep the step if it should be kept. `recordings` has one for each rank, or none."""
        norm = _norm_in(metrics)
        if step in self._kept:  # from before a resume or a restart
            with ignoring(OSError, because="an outdated step only takes up room"):
                self._remove(step)
        if recordings:
            try:
                if step in self._named or self._spikes.is_spike(norm):
                    self._keep(step, batch, norm, recordings)
            finally:
                self._remove_draft()
        elif step in self._named:
            message = f"step {step} is not kept for replay: it had no gradient, and so no update"
            self._context.events.incident(kept_steps.NOT_KEPT, message, repeat=True)
        self._add_norm(norm)

    def _keep(
        self, step: int, batch: Sequence[Group], norm: float, recordings: Sequence[Recording]
    ) -> None:
        reason, events = self._reason(step, norm), self._context.events
        self._kept = self._read_folders()  # the user may have deleted some
        manifest = self._manifest(step, batch, norm, recordings)
        try:
            replaced = self._store(step, reason, manifest, recordings)
        except (InputError, OSError) as error:
            problem = error if isinstance(error, InputError) else write_problem(error)
            message = f"step {step} is not kept for replay: {problem}"
            events.incident(kept_steps.NOT_KEPT, message, repeat=reason is KeepReason.NAMED)
            return
        what = f"the gradient's norm is {norm:.3g}"
        if not math.isfinite(norm):
            what = "the gradient is not finite"
        elif self._spikes.is_spike(norm):
            what += f", and is usually {self._spikes.usual:.3g}"
        instead = f", in place of step {', '.join(map(str, replaced))}" if replaced else ""
        message = f"step {step} is kept{instead}: {what}. To see why, run: {self._command(step)}"
        is_new = reason is not KeepReason.NONFINITE_AGAIN
        events.incident("step_kept", message, repeat=is_new)

    def _store(
        self,
        step: int,
        reason: KeepReason,
        manifest: dict[str, Any],
        recordings: Sequence[Recording],
    ) -> list[int]:
        """Complete the draft and commit it. Returns the steps that had to make room for it."""
        if problem := next((each.problem for each in recordings if each.problem), None):
            raise InputError(problem)
        if not manifest["files"]:
            raise self._too_large(recordings[0].size)
        for worker, recording in zip(self._learners.workers, recordings, strict=True):
            if worker.is_actor:
                self._fetch(worker, recording)
        kept_steps.write_manifest(self._draft, manifest)
        if (needed := _bytes_in(self._draft)) > self._room(step, reason):
            raise self._too_large(needed)
        if self._context.checkpoints.folder.local:
            checkpoint = self._context.workload.sizes().checkpoint
            if shutil.disk_usage(self._draft).free < checkpoint:
                raise InputError("it would leave no room for a checkpoint; free space on that disk")
        replaced = []
        for other in self._replaceable(step, reason):
            if needed <= self._free(reason, self._kept):
                break
            self._remove(other)
            replaced.append(other)
        self._draft.rename(kept_steps.step_folder(self._context.out, step))
        flush_to_disk(self._draft.parent)
        self._kept[step] = _Kept(reason.importance, needed)
        return sorted(replaced)

    def _manifest(
        self, step: int, batch: Sequence[Group], norm: float, recordings: Sequence[Recording]
    ) -> dict[str, Any]:
        return {
            "step": step,
            "reason": self._reason(step, norm),
            "grad_norm": norm,
            "is_spike": self._spikes.is_spike(norm),
            "usual_grad_norm": self._spikes.usual,
            "max_grad_norm": self._context.config.learner.max_grad_norm,
            "norms": recordings[0].norms,
            "update": recordings[0].update,
            "groups": [
                {"id": group.id, **group.about, "staleness": step - 1 - group.oldest_version}
                | {"rewards": group.rewards, **group.record}
                for group in batch
            ],
            "files": {name: file for each in recordings for name, file in each.files.items()},
        }

    def _fetch(self, worker: Worker[TimedLearner], recording: Recording) -> None:
        self._draft.mkdir(parents=True, exist_ok=True)
        for name, (length, _) in recording.files.items():
            require_space(self._draft, length)
            (path := self._draft / name).parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                while file.tell() < length:
                    file.write(worker.call(TimedLearner.read_recording, name, file.tell()).result())
            flush_to_disk(path)

    def _reason(self, step: int, norm: float) -> KeepReason:
        if step in self._named:
            return KeepReason.NAMED
        if math.isfinite(norm):
            return KeepReason.SPIKE
        return KeepReason.NONFINITE if self._last_was_finite else KeepReason.NONFINITE_AGAIN

    def _replaceable(self, step: int, reason: KeepReason) -> list[int]:
        """List the steps that may make room for this one, those to go first at the front."""
        ranked = sorted(
            (kept.importance if other < step else -1, -other) for other, kept in self._kept.items()
        )
        return [-other for importance, other in ranked if importance < reason.importance]

    def _room(self, step: int, reason: KeepReason) -> int:
        replaceable = set(self._replaceable(step, reason))
        return self._free(reason, {n: k for n, k in self._kept.items() if n not in replaceable})

    def _free(self, reason: KeepReason, kept: dict[int, _Kept]) -> int:
        unnamed = sum(each.importance < KeepReason.NAMED.importance for each in kept.values())
        if reason is not KeepReason.NAMED and unnamed >= _MOST_UNNAMED:
            return 0
        return self._limit - sum(each.size for each in kept.values())

    def _too_large(self, needed: int) -> InputError:
        folder, used = self._draft.parent, sum(each.size for each in self._kept.values())
        if used + needed <= self._limit:
            return InputError(f"the most that are kept is {_MOST_UNNAMED}; delete some in {folder}")
        taken = f", of which other steps in {folder} take {size(used)}" if used else ""
        enough = math.ceil(1.1 * (used + needed) / _GIB * 10) / 10
        return InputError(
            f"it needs {size(needed)}, and learner.replay_gib is {self._limit / _GIB:.3g}{taken}; "
            f"set learner.replay_gib={enough:g}"
        )

    def _read_folders(self) -> dict[int, _Kept]:
        kept = {}
        for step in kept_steps.kept_steps(self._context.out):
            folder, importance = kept_steps.step_folder(self._context.out, step), -1
            with ignoring(InputError, because="a damaged step is the first to be replaced"):
                importance = KeepReason(kept_steps.read_manifest(folder)["reason"]).importance
            with ignoring(OSError, because="the user may be deleting the step"):
                kept[step] = _Kept(importance, _bytes_in(folder))
        return kept

    def _remove(self, step: int) -> None:
        """Rename the step first, so that a crash never leaves half of it."""
        del self._kept[step]
        folder = kept_steps.step_folder(self._context.out, step)
        shutil.rmtree(folder.rename(folder.with_name(f"{kept_steps.DRAFT}-{step}")))

    def _remove_draft(self) -> None:
        for folder in self._draft.parent.glob(f"{kept_steps.DRAFT}*"):
            shutil.rmtree(folder, ignore_errors=True)
        if self._draft.parent.is_dir() and not any(self._draft.parent.iterdir()):
            with ignoring(OSError, because="the folder may be a link or a mount"):
                self._draft.parent.rmdir()

    def _add_norm(self, norm: float) -> None:
        self._spikes.add(norm)
        if norm != 0:
            self._last_was_finite = math.isfinite(norm)

    def _command(self, step: int) -> str:
        return f"headrace replay {shlex.quote(str(self._context.out))} {step}"


def _norm_in(metrics: dict[str, Any]) -> float:
    norm = metrics.get("policy/grad_norm", 0.0)
    return norm if isinstance(norm, int | float) else math.nan


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
