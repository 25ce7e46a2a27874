"""What the learning checks know about a run: its settings, its trends and its completions."""

import math
import tomllib
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.analysis.learning.history import CORRECT, REWARD, SPREAD, History
from headrace.analysis.learning.samples import Sample, read_groups
from headrace.analysis.learning.series import Change, Series, Steps
from headrace.log import ignoring

_SETTLING_STEPS = 10
_EXAMPLES, _ROWS_NAMED = 3, 16
_LEAST_RISE = 0.1  # in standard deviations of a completion's reward


class RunRecords:
    """A run at one moment. Files are read only when a check asks for them."""

    def __init__(self, history: History, folder: Path, *, is_live: bool = False) -> None:
        self.history, self.folder, self.step = history, folder, history.step
        self._has_failed = not is_live and (folder / "failure.json").exists()
        self.is_llm = "env_steps" not in history.latest
        self.whole = Steps(1, self.step)
        length = min(max(5, self.step // 4), max(self.step // 2, 1))
        self.late = Steps(self.step - length + 1, self.step)
        """The steps that stand for the present."""
        self._groups: dict[Steps, list[list[Sample]]] = {}

    def setting(self, name: str, default: Any) -> Any:
        """Return a setting from `config.toml`. `default` stands in for one that is not there."""
        section, _, key = name.rpartition(".")
        table = self._settings.get(section) if section else self._settings
        value = table.get(key) if isinstance(table, dict) else None
        kinds = (int, float) if type(default) in (int, float) else type(default)
        return value if isinstance(value, kinds) else default

    def series(self, name: str) -> Series:
        return self.history.series.get(name) or Series()

    def early(self, name: str, count: int = 3) -> Steps:
        """Return the first steps that have this metric, as long as they precede the late ones."""
        first, last = self.series(name).first_steps(count)
        return Steps(first, min(last, self.late.first - 1))

    def change(self, name: str, count: int = 3) -> Change:
        return self.series(name).change(self.early(name, count), self.late)

    def changes(self, name: str) -> list[Change]:
        """Compare the late steps with starts of several lengths, since a rise may be quick or slow.

        The clearest change comes first.
        """
        changes = [self.change(name, count) for count in self.start_lengths]
        return sorted(changes, key=lambda change: -abs(change.size) / (change.error or math.ulp(1)))

    @property
    def start_lengths(self) -> list[int]:
        return sorted({3, max(3, self.step // 10), max(3, self.step // 3)})

    @cached_property
    def spread(self) -> float:
        """The standard deviation of one completion's reward, or one episode's: its natural unit."""
        series = self.series(SPREAD)
        means = [series.mean(steps) for steps in (self.early(SPREAD), self.whole, self.late)]
        return max((mean for mean in means if mean > 0), default=0.0)

    def reward_rise(self, errors: float = 3) -> Change | None:
        """Return the training reward's rise, if it is beyond its noise and not tiny."""
        rises = [change for change in self.changes(REWARD) if change.rose(errors)]
        least = _LEAST_RISE * self.spread
        return max((c for c in rises if c.size > least), key=lambda c: c.size, default=None)

    @property
    def has_settled(self) -> bool:
        """False for a live run's first steps, in which a model often outgrows a poor start."""
        has_ended = self.step >= self.planned_steps or self._has_failed
        return self.step >= _SETTLING_STEPS or (has_ended and self.step >= 2)

    @property
    def planned_steps(self) -> int:
        return int(self.setting("steps", self.step))

    @property
    def has_correct(self) -> bool:
        return bool(self.series(CORRECT))

    def groups(self, steps: Steps) -> list[list[Sample]]:
        if steps not in self._groups:
            self._groups[steps] = read_groups(self.folder / "groups.jsonl", steps)
        return self._groups[steps]

    def samples(self, steps: Steps) -> list[Sample]:
        return [sample for group in self.groups(steps) for sample in group]

    def is_right(self, sample: Sample) -> bool:
        """Judge a completion as an evaluation would."""
        if sample.correct is not None:
            return sample.correct
        score = next(iter(sample.parts.values()), sample.reward)
        return bool(score >= self.setting("eval.pass_reward", 1.0))

    def rows_of(self, step: int) -> list[str]:
        """Return a line that names the rows of a step, or none for Gymnasium."""
        rows = sorted({sample.row for sample in self.samples(Steps(step, step))})
        named = ", ".join(map(str, rows[:_ROWS_NAMED]))
        more = ", and others that groups.jsonl lists" if len(rows) > _ROWS_NAMED else ""
        return [f"step {step} had the rows {named}{more}"] if rows else []

    def sudden_changes(self, step: int, metrics: Iterable[str]) -> list[str]:
        """Name the rows of a step, if one of these metrics jumped there, and of those before it."""
        near = [j for j in self.history.jumps if j.metric in metrics and abs(j.step - step) <= 2]
        if not near:
            return []
        at, lag = near[0].step, 1 + int(self.setting("rollout.max_staleness", 0) > 0)
        rows = [line for before in range(at - lag, at + 1) for line in self.rows_of(before)]
        return [f"the change was sudden, at step {at}", *rows]

    @cached_property
    def _settings(self) -> dict[str, Any]:
        with ignoring(OSError, ValueError, because="the verdict then assumes the defaults"):
            return tomllib.loads((self.folder / "config.toml").read_text("utf-8-sig"))
        return {}


def examples(samples: Sequence[Sample]) -> list[str]:
    """Quote a few of the latest completions, from different rows."""
    return [str(sample) for sample in {s.row: s for s in samples}.values()][-_EXAMPLES:]
