"""Holding a run's kept steps within their limit on disk.

A new step takes the place of steps that are less important, and never of its equals, since the
first fault is usually the cause of the later ones. A step that a resume or a restart has rolled
back, or that is damaged, is the least important of all.
"""

import math
import shutil
from pathlib import Path
from typing import NamedTuple

from headrace.checkpoint import kept_steps
from headrace.checkpoint.kept_steps import KeepReason
from headrace.diagnose.probes import size
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.posix import flush_to_disk

_GIB = 1 << 30
_MOST_UNNAMED = 20  # steps; a small network's would otherwise pile up by the thousand
_IMPORTANCE = {reason: rank for rank, reason in enumerate(KeepReason)}
_OUTDATED = -1


class _Kept(NamedTuple):
    importance: int
    size: int


class StepStore:
    """The `replay/` folder of a live run."""

    def __init__(self, run: Path, limit_gib: float) -> None:
        self.draft = run / kept_steps.FOLDER / ".draft"
        """Where a step is written, before `commit` gives it its name."""
        self._run, self._limit = run, limit_gib * _GIB
        self.remove_drafts()
        self.refresh()

    def __contains__(self, step: int) -> bool:
        return step in self._kept

    def refresh(self) -> None:
        """Read the folder again, since the user may delete steps to make room."""
        self._kept: dict[int, _Kept] = {}
        for step in kept_steps.kept_steps(self._run):
            folder, importance = kept_steps.step_folder(self._run, step), _OUTDATED
            with ignoring(InputError, because="a damaged step only takes up room"):
                importance = _IMPORTANCE[kept_steps.read_manifest(folder)["reason"]]
            with ignoring(OSError, because="the user may be deleting the step"):
                self._kept[step] = _Kept(importance, _bytes_in(folder))

    def room(self, step: int, reason: KeepReason) -> float:
        """Return the most bytes that this step may take."""
        staying = self._kept.keys() - self._replaceable(step, reason)
        return self._free(reason, [self._kept[other] for other in staying])

    def commit(self, step: int, reason: KeepReason) -> list[int]:
        """Make the draft a kept step, and return the steps that were removed to make room."""
        if (needed := _bytes_in(self.draft)) > self.room(step, reason):
            raise self.no_room(needed)
        removed = []
        for other in self._replaceable(step, reason):
            if needed > self._free(reason, list(self._kept.values())):
                self.remove(other)
                removed.append(other)
        flush_to_disk(self.draft.rename(kept_steps.step_folder(self._run, step)).parent)
        self._kept[step] = _Kept(_IMPORTANCE[reason], needed)
        return sorted(removed)

    def no_room(self, needed: int) -> InputError:
        folder, used = self.draft.parent, sum(each.size for each in self._kept.values())
        if used + needed <= self._limit:
            return InputError(
                f"a run keeps at most {_MOST_UNNAMED} steps besides those in learner.replay_steps; "
                f"delete some in {folder}"
            )
        taken = f", of which the steps in {folder} take {size(used)}" if used else ""
        enough = math.ceil(11 * (used + needed) / _GIB) / 10  # a tenth more, for small files
        return InputError(
            f"it needs {size(max(needed, 1 << 20))}, and learner.replay_gib is "
            f"{self._limit / _GIB:.3g}{taken}; set learner.replay_gib={enough:g}"
        )

    def remove(self, step: int) -> None:
        """Rename the step first, so that a crash never leaves half of it."""
        del self._kept[step]
        folder = kept_steps.step_folder(self._run, step)
        shutil.rmtree(folder.rename(f"{self.draft}-{step}"))

    def remove_drafts(self) -> None:
        folder = self.draft.parent
        for draft in folder.glob(f"{self.draft.name}*"):
            shutil.rmtree(draft, ignore_errors=True)
        with ignoring(OSError, because="the folder may be a link or a mount"):
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()

    def _replaceable(self, step: int, reason: KeepReason) -> list[int]:
        """List the steps that may make room for this one: the least important and latest first."""
        ranked = sorted(
            (kept.importance if other < step else _OUTDATED, -other)
            for other, kept in self._kept.items()
        )
        return [-other for importance, other in ranked if importance < _IMPORTANCE[reason]]

    def _free(self, reason: KeepReason, kept: list[_Kept]) -> float:
        unnamed = sum(each.importance < _IMPORTANCE[KeepReason.NAMED] for each in kept)
        if reason is not KeepReason.NAMED and unnamed >= _MOST_UNNAMED:
            return 0
        return self._limit - sum(each.size for each in kept)


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
