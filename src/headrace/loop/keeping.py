"""The driver's side of keeping steps for `headrace replay`: choosing them, and telling the user.

After a resume or a restart, a step that was kept after the checkpoint stays until the run trains
that step again.
"""

import math
import shlex
import shutil
from collections.abc import Sequence
from typing import Any

from headrace.checkpoint.kept_steps import NOT_KEPT, KeepReason, write_manifest
from headrace.checkpoint.recorder import KeepRequest, Recording, require_space, write_problem
from headrace.checkpoint.step_store import StepStore
from headrace.core.spikes import SpikeDetector
from headrace.core.types import Group, Metrics
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.loop.context import RunContext
from headrace.loop.hosts import TimedLearner
from headrace.loop.workers import LearnerGroup
from headrace.posix import flush_to_disk
from headrace.runtime.worker import Worker
from headrace.telemetry.jsonl import read_jsonl

_LOG_BYTES = 16 << 20


class StepKeeper:
    """Keeps the steps whose gradient is a spike or is not finite, and those that the user named."""

    def __init__(self, context: RunContext, learners: LearnerGroup) -> None:
        self._context, self._learners, self._settings = context, learners, context.config.learner
        self._named = frozenset(self._settings.replay_steps)
        self._store = StepStore(context.out, self._settings.replay_gib)
        self._spikes, self._last_was_finite = SpikeDetector(), True
        for line in read_jsonl(context.out / "metrics.jsonl"):
            self._add_norm(_norm_in(line))
        if past := [n for n in self._named if n <= context.version and n not in self._store]:
            context.events.incident(
                "replay_steps",
                f"learner.replay_steps has {min(past)}, but the run goes on after step "
                f"{context.version}. To see how to keep it, run: {self._command(min(past))}",
            )

    def request(self, step: int) -> KeepRequest | None:
        if not self._settings.replay_gib:
            return None
        return KeepRequest(
            is_named=step in self._named,
            spikes=self._spikes,
            room_if_finite=self._store.room(step, self._reason(step, is_finite=True)),
            room_if_nonfinite=self._store.room(step, self._reason(step, is_finite=False)),
            folder=None if self._learners.workers[0].is_actor else self._store.draft,
        )

    def end_step(
        self, step: int, batch: Sequence[Group], metrics: Metrics, recordings: Sequence[Recording]
    ) -> None:
        """Keep the step if it should be kept. `recordings` has one for each rank, or none."""
        norm = _norm_in(metrics)
        if step in self._store:
            with ignoring(OSError, because="an outdated step only takes up room"):
                self._store.remove(step)
        if recordings:
            try:
                if step in self._named or self._spikes.is_spike(norm):
                    self._keep(step, batch, norm, recordings)
            except InputError as error:
                self._note_not_kept(step, str(error))
            except OSError as error:
                self._note_not_kept(step, write_problem(error))
            finally:
                self._store.remove_drafts()
        elif step in self._named:
            self._note_not_kept(step, "it had no gradient, and so no update")
        self._add_norm(norm)

    def _keep(
        self, step: int, batch: Sequence[Group], norm: float, recordings: Sequence[Recording]
    ) -> None:
        store, reason = self._store, self._reason(step, is_finite=math.isfinite(norm))
        store.refresh()
        self._collect(recordings)
        manifest = {
            "step": step,
            "reason": reason,
            "grad_norm": norm,
            "is_spike": self._spikes.is_spike(norm),
            "usual_grad_norm": self._spikes.usual,
            "max_grad_norm": self._settings.max_grad_norm,
            "norms": recordings[0].norms,
            "update": recordings[0].update,
            "groups": [_described(group, step) for group in batch],
            "files": {name: file for each in recordings for name, file in each.files.items()},
        }
        write_manifest(store.draft, manifest)
        self._require_room_for_the_run()
        for other in store.commit(step, reason):
            message = f"step {other} is no longer kept for replay: it made room for step {step}"
            self._context.events.incident(NOT_KEPT, message, repeat=True)

        found = f"'s norm is {norm:.3g}" if math.isfinite(norm) else " is not finite"
        if math.isfinite(norm) and manifest["is_spike"]:
            found += f", and is usually {self._spikes.usual:.3g}"
        self._context.events.incident(
            "step_kept",
            f"step {step} is kept: its gradient{found}. To see what carries it, run: "
            + self._command(step),
            repeat=reason is not KeepReason.NONFINITE_AGAIN,
        )

    def _collect(self, recordings: Sequence[Recording]) -> None:
        """Bring every rank's files into the draft, or raise the reason why there are none."""
        if problem := next((each.problem for each in recordings if each.problem), None):
            raise InputError(problem)
        if not recordings[0].files:
            raise self._store.no_room(recordings[0].size)
        for worker, recording in zip(self._learners.workers, recordings, strict=True):
            if worker.is_actor:
                self._fetch(worker, recording)

    def _fetch(self, worker: Worker[TimedLearner], recording: Recording) -> None:
        draft = self._store.draft
        for name, (length, _) in recording.files.items():
            for folder in (draft.parent, draft, (path := draft / name).parent):
                folder.mkdir(exist_ok=True)  # never the run directory, which may have been deleted
            require_space(draft, length)
            with path.open("wb") as file:
                while file.tell() < length:
                    file.write(worker.call(TimedLearner.read_recording, name, file.tell()).result())
            flush_to_disk(path)

    def _require_room_for_the_run(self) -> None:
        draft, checkpoints = self._store.draft, self._context.checkpoints.folder.local
        needed = _LOG_BYTES
        if checkpoints and checkpoints.stat().st_dev == draft.stat().st_dev:
            needed += self._context.workload.sizes().checkpoint
        if shutil.disk_usage(draft).free < needed:
            raise InputError(
                "it would leave too little room for the run's logs and checkpoints; free space on "
                f"the disk of {self._context.out}"
            )

    def _reason(self, step: int, *, is_finite: bool) -> KeepReason:
        if step in self._named:
            return KeepReason.NAMED
        if is_finite:
            return KeepReason.SPIKE
        return KeepReason.NONFINITE if self._last_was_finite else KeepReason.NONFINITE_AGAIN

    def _add_norm(self, norm: float) -> None:
        self._spikes.add(norm)
        if norm != 0:
            self._last_was_finite = math.isfinite(norm)

    def _note_not_kept(self, step: int, problem: str) -> None:
        message = f"step {step} is not kept for replay: {problem}"
        self._context.events.incident(NOT_KEPT, message, repeat=step in self._named)

    def _command(self, step: int) -> str:
        return f"headrace replay {shlex.quote(str(self._context.out))} {step}"


def _norm_in(metrics: dict[str, Any]) -> float:
    norm = metrics.get("policy/grad_norm", 0.0)
    return norm if isinstance(norm, int | float) else math.nan


def _described(group: Group, step: int) -> dict[str, Any]:
    """Return a group's fields, under the names that they have in `groups.jsonl`."""
    fields = {
        "id": group.id,
        "staleness": step - 1 - group.oldest_version,
        "rewards": group.rewards,
    }
    return fields | group.about | group.record
