"""What the learning checks know about a run: its settings, its trends and its completions."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.analysis.learning.held_out import accuracy_change, reward_change
from headrace.analysis.learning.history import CORRECT, REWARD, SPREAD, WIN_RATE, History
from headrace.analysis.learning.samples import LoggedCompletion, read_groups
from headrace.analysis.learning.series import Change, Series, Steps
from headrace.analysis.settings import Settings

_SETTLING_STEPS, _FEWEST_STEPS, _YOUNG_STEPS, _MOST_STEPS = 10, 15, 20, 300
_EXAMPLES, _ROWS_NAMED = 3, 16
_LEAST_RISE = 0.1  # in standard deviations of a completion's reward


class RunRecords:
    """A run at one moment. Files are read only when a check asks for them."""

    def __init__(
        self,
        history: History,
        folder: Path,
        settings: Settings,
        *,
        has_failed: bool = False,
        source: str | None = None,
    ) -> None:
        self._source = source
        self.history, self.folder, self.step = history, folder, history.step
        self._settings, self._has_failed = settings, has_failed
        self.is_llm = "env_steps" not in history.latest
        self.is_game = WIN_RATE in history.latest
        self.whole = Steps(1, self.step)
        length = min(max(5, self.step // 4), max(self.step // 2, 1))
        self.late = Steps(self.step - length + 1, self.step)
        """The steps that stand for the present."""
        self._groups: dict[Steps, list[list[LoggedCompletion]]] = {}

    def setting(self, name: str, default: Any) -> Any:
        """Return a setting, or `default` if `config.toml` was lost or wrongly edited."""
        value = self._settings.get(name)
        kinds = (int, float) if type(default) in (int, float) else type(default)
        return value if isinstance(value, kinds) else default

    @cached_property
    def sources(self) -> dict[str, "RunRecords"]:
        """The records of each source of a mix, as if it were a run by itself."""
        entries = [one for one in self.setting("llm.data", []) if isinstance(one, dict)]
        found = {}
        for entry in entries if self._source is None else ():
            if history := self.history.sources.get(name := str(entry.get("name"))):
                own: Settings = {"llm.reward_weights": []} if "reward" in entry else {}
                settings = self._settings | own | {f"llm.{key}": entry[key] for key in entry}
                found[name] = RunRecords(
                    history, self.folder, settings, has_failed=self._has_failed, source=name
                )
        return found

    @property
    def algorithm(self) -> str:
        return str(self.setting("llm.algorithm", "grpo"))

    def series(self, name: str) -> Series:
        return self.history.series.get(name) or Series()

    def early(self, name: str, count: int = 3) -> Steps:
        """Return the first steps that have this metric, as long as they precede the late ones."""
        first, last = self.series(name).first_steps(count)
        return Steps(first, min(last, self.late.first - 1))

    def change(self, name: str, count: int = 3) -> Change:
        return self.series(name).change(self.early(name, count), self.late)

    @property
    def start_lengths(self) -> list[int]:
        """The late steps are compared with several starts, since a rise may be quick or slow."""
        return sorted({3, max(3, self.step // 10), max(3, self.step // 3)})

    @cached_property
    def spread(self) -> float:
        """The standard deviation of one completion's reward, or one episode's: its natural unit."""
        series = self.series(SPREAD)
        means = [series.mean(steps) for steps in (self.early(SPREAD), self.whole, self.late)]
        return max((mean for mean in means if mean > 0), default=0.0)

    def reward_rise(self, errors: float = 3) -> Change | None:
        """Return the training reward's rise, if it is beyond its noise and not tiny."""
        changes = (self.change(REWARD, count) for count in self.start_lengths)
        least = _LEAST_RISE * self.spread
        return next((c for c in changes if c.rose(errors) and c.size > least), None)

    @property
    def has_settled(self) -> bool:
        """False for a live run's first steps, in which a model often outgrows a poor start."""
        return self.step >= _SETTLING_STEPS or (self.has_ended and self.step >= 2)

    @property
    def is_young(self) -> bool:
        """Whether a live run may still be learning the form of an answer, before its content."""
        return self.step < _YOUNG_STEPS and not self.has_ended

    @property
    def has_improved(self) -> bool:
        """Whether the training reward or the held-out score has probably risen."""
        evaluated = accuracy_change(self.history), reward_change(self.history)
        return bool(self.reward_rise(errors=2)) or any(c.rose() for c in evaluated if c)

    @property
    def has_ended(self) -> bool:
        return self.step >= self.planned_steps or self._has_failed

    @property
    def has_had_time(self) -> bool:
        """Whether a run that has not improved yet should have."""
        return self.step >= max(_FEWEST_STEPS, min(self.planned_steps / 2, _MOST_STEPS))

    @property
    def is_improving(self) -> bool:
        """Whether the late steps are better than those just before them."""
        before = Steps(2 * self.late.first - self.late.last - 1, self.late.first - 1)
        change = self.series(REWARD).change(before, self.late)
        return change.rose(2) and change.size > _LEAST_RISE * self.spread

    @property
    def planned_steps(self) -> int:
        return int(self.setting("steps", self.step))

    @property
    def has_correct(self) -> bool:
        return bool(self.series(CORRECT))

    def groups(self, steps: Steps) -> list[list[LoggedCompletion]]:
        if steps not in self._groups:
            groups = read_groups(self.folder / "groups.jsonl", steps)
            self._groups[steps] = [g for g in groups if self._source in (None, g[0].source)]
        return self._groups[steps]

    def samples(self, steps: Steps) -> list[LoggedCompletion]:
        return [sample for group in self.groups(steps) for sample in group]

    def is_right(self, sample: LoggedCompletion) -> bool:
        """Judge a completion as an evaluation would."""
        return _score(sample) >= self._pass_reward if sample.correct is None else sample.correct

    def rows_of(self, step: int) -> list[str]:
        """Return a line that names the rows of a step, or none for Gymnasium."""
        samples = sorted(self.samples(Steps(step, step)), key=lambda s: (s.source, s.row))
        rows = list(dict.fromkeys(sample.row_name for sample in samples))
        named = ", ".join(rows[:_ROWS_NAMED])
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
    def _pass_reward(self) -> float:
        """A reward on another scale never reaches `eval.pass_reward`, so its own top is used."""
        setting = float(self.setting("eval.pass_reward", 1.0))
        scores = [_score(sample) for sample in self.samples(self.whole)] or [setting]
        low, high = min(scores), max(scores)
        return high - (high - low) / 10 if low < high < setting else setting


def _score(sample: LoggedCompletion) -> float:
    return next(iter(sample.parts.values()), sample.reward)


def examples(samples: Sequence[LoggedCompletion]) -> list[str]:
    """Quote a few of the latest completions, from different rows."""
    return [str(sample) for sample in {s.row_name: s for s in samples}.values()][-_EXAMPLES:]
