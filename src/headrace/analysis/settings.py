"""Reads the settings that runs stored, and finds where they differ."""

import json
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from headrace.config.root import Config
from headrace.config.schema import settings_of
from headrace.config.secrets import redacted_toml
from headrace.log import ignoring

Settings = dict[str, Any]
"""JSON values by dotted name."""

_WORKLOADS = {"llm": "llm.model", "gym": "gym.env"}  # each section, and a setting that it requires
_OUTPUT_FOLDERS = ("checkpoint.dir",)


def read_settings(folder: Path) -> Settings:
    """Return a run's settings without their secrets, or none if its `config.toml` is unreadable.

    A setting that the run's release did not have gets its default.
    """
    with ignoring(OSError, ValueError, RecursionError, because="a report needs no settings"):
        table = tomllib.loads(redacted_toml((folder / "config.toml").read_text("utf-8-sig")))
        # A table such as `env_config` may hold a date or an infinity, which JSON lacks.
        stored = dict(_flattened(json.loads(json.dumps(table, default=str), parse_constant=str)))
        defaults = {
            name: field.get_default(call_default_factory=True)
            for name, field in settings_of(Config).items()
            if not field.is_required() and _applies(name, stored)
        }
        return stored | {name: value for name, value in _flattened(defaults) if name not in stored}
    return {}


def differences(runs: Sequence[Settings]) -> dict[str, list[Any]]:
    """Map each setting that differs to its value in each run, which is None where it is not set.

    A workload's settings are compared only among the runs of that workload.
    """
    found = {}
    for name in dict.fromkeys(name for run in runs for name in run):
        is_workload = name in _WORKLOADS.values()
        values = [run.get(name) for run in runs if _applies(name, run) or (run and is_workload)]
        if name not in _OUTPUT_FOLDERS and any(value != values[0] for value in values):
            found[name] = [run.get(name) for run in runs]
    return found


def _applies(name: str, run: Settings) -> bool:
    """Return whether a run could have a setting."""
    required = _WORKLOADS.get(name.partition(".")[0])
    return required in run if required else bool(run)


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
