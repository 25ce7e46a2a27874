"""Several runs side by side: their names, the settings that differ, and their verdicts in brief."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.analysis.report.reading import Run
from headrace.analysis.settings import Settings, differences, read_settings
from headrace.diagnose.failure import labelled, shorten

_MOST_NAMES_IN_LABEL = 3
_LONGEST_VALUE = 300


@dataclass(frozen=True)
class ComparedRun:
    """One of the runs that are compared."""

    name: str
    run: Run
    settings: Settings

    @property
    def failure(self) -> str:
        return _headline(self.run.failure or "")

    @property
    def findings(self) -> list[str]:
        return list(map(_headline, self.run.learning.findings))

    def __str__(self) -> str:
        rows = [
            ("failed", self.failure),
            ("learn", self.run.learning.title),
            ("seen", "".join(self.run.learning.evidence[:1])),
            ("found", "\n".join(self.findings)),
            ("speed", self.run.verdict.title),
        ]
        return labelled(f"{self.name}: {self.run.progress}", [row for row in rows if row[1]])


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed, and are drawn as one line."""

    members: list[ComparedRun]

    @property
    def label(self) -> str:
        names = [member.name for member in self.members]
        if len(names) > _MOST_NAMES_IN_LABEL:
            return f"{names[0]} and {len(names) - 1} more"
        return ", ".join(names)

    @property
    def workload(self) -> str | None:
        """None if none of the runs has any metrics."""
        return next(filter(None, (member.run.workload for member in self.members)), None)

    def accepts(self, new: ComparedRun) -> bool:
        # Runs with the same seed and settings differ in something else, such as the user's code.
        pairs = ([member.settings, new.settings] for member in self.members)
        return all(list(differences(pair)) == ["seed"] for pair in pairs)


class Comparison:
    """Several runs, each of which has a different folder."""

    def __init__(self, runs: Sequence[Run]) -> None:
        folders = [run.folder for run in runs]
        self.members = [
            ComparedRun(_name(run.folder, folders), run, read_settings(run.folder)) for run in runs
        ]
        self.settings = differences([member.settings for member in self.members])
        self.groups: list[SeedGroup] = []
        for member in self.members:
            if group := next((group for group in self.groups if group.accepts(member)), None):
                group.members.append(member)
            else:
                self.groups.append(SeedGroup([member]))

    def values(self, setting: str) -> list[tuple[str, str]]:
        """List each value of a setting that differs, as text, with the runs that have it."""
        names = defaultdict(list)
        for member, value in zip(self.members, self.settings[setting], strict=True):
            unset = "not set" if member.settings else "unknown"
            text = unset if value is None else json.dumps(value, ensure_ascii=False)
            names[text].append(member.name)
        return [(shorten(text, _LONGEST_VALUE), ", ".join(names[text])) for text in names]

    @property
    def caveats(self) -> list[str]:
        unread = (member.name for member in self.members if not member.settings)
        return [
            f"{name} has no readable config.toml, so its settings are unknown" for name in unread
        ]

    def to_json(self) -> dict[str, Any]:
        runs = [{"path": str(each.run.folder), **each.run.to_json()} for each in self.members]
        findings = [found | {"run": run["path"]} for run in runs for found in run["findings"]]
        return {"runs": runs, "settings": self.settings, "findings": findings}

    def __str__(self) -> str:
        lines = ["the settings that differ" if self.settings else "no setting differs"]
        width = max(map(len, self.settings), default=0)
        for setting in self.settings:
            for at, (value, names) in enumerate(self.values(setting)):
                lines.append(f"  {'' if at else setting:<{width}}  {value}  ({names})")
        banded = (group.label for group in self.groups if len(group.members) > 1)
        notes = [f"drawn as one band, since they differ only in seed: {label}" for label in banded]
        parts = [*map(str, self.members), "\n".join(lines), "\n".join(notes + self.caveats)]
        return "\n\n".join(filter(None, parts))


def _headline(described: object) -> str:
    return str(described).partition("\n")[0]


def _name(folder: Path, folders: Sequence[Path]) -> str:
    """Return the shortest end of a folder's path that none of the other folders has."""
    others = [other.parts for other in folders if other != folder]
    for length in range(1, len(folder.parts)):
        if all(other[-length:] != folder.parts[-length:] for other in others):
            return "/".join(folder.parts[-length:])
    return str(folder)
