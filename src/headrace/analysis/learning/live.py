"""Warning of each finding once, while a run trains."""

from pathlib import Path

from headrace.analysis.learning.finding import Finding
from headrace.analysis.learning.history import History
from headrace.analysis.learning.records import RunRecords
from headrace.analysis.learning.verdict import Found, find
from headrace.analysis.settings import read_settings
from headrace.core.types import Metrics
from headrace.telemetry.jsonl import read_jsonl

_LONGEST_WAIT = 100  # steps


class LearningMonitor:
    """Judges a live run: at every step at first, and then at ever longer intervals."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._history = folder, History()
        self._settings = read_settings(folder)
        self._known: set[Found] = set()
        self._next_step = 0

    def rewind(self) -> None:
        """Start from the steps in `metrics.jsonl`, after a resume or a restart."""
        self._history, self._next_step = History(), 0
        for line in read_jsonl(self._folder / "metrics.jsonl"):
            self._history.add(line)

    def add(self, line: Metrics) -> list[Finding]:
        """Take a line of `metrics.jsonl`, and return the findings that are new."""
        history = self._history
        history.add(line)
        has_spiked = any(spike.step == history.step for spike in history.spikes[-1:])
        if history.step < self._next_step and not has_spiked:
            return []
        self._next_step = history.step + min(1 + history.step // 20, _LONGEST_WAIT)
        found = find(RunRecords(history, self._folder, self._settings), self._known)
        self._known |= found.keys()
        return list(found.values())
