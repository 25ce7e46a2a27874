"""The steps that a run keeps for `headrace replay`, each in a folder `replay/step-N`.

A step is written in `replay/.draft` and then renamed, so it is whole or absent. Its `step.json`
describes the step and its groups, and lists the learner's files with their checksums.
"""

import json
import re
import zlib
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from headrace.checkpoint.storage import StoragePath
from headrace.errors import InputError
from headrace.formats import require_known, stamp
from headrace.telemetry.jsonl import without_secrets

FOLDER, MANIFEST = "replay", "step.json"
NOT_KEPT = "step_not_kept"
"""The name of the incident that says why a step was not kept."""


class KeepReason(StrEnum):
    """Why a step is kept, from the least important reason to the most."""

    NONFINITE_AGAIN = auto()
    """The step before it had no finite gradient either."""
    SPIKE = auto()
    NONFINITE = auto()
    NAMED = auto()


def step_folder(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step}"


def kept_steps(run: Path) -> list[int]:
    names = (path.name for path in (run / FOLDER).glob("step-*") if path.is_dir())
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[1-9][0-9]*", name))


def without_nan(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None at any depth."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    manifest = stamp() | without_secrets(without_nan(manifest))
    StoragePath(str(folder)).write(MANIFEST, json.dumps(manifest | {"crc32": _crc32(manifest)}))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        require_known(manifest, folder)
        if manifest.pop("crc32") == _crc32(manifest):
            return manifest
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        raise _damaged(folder, f"{MANIFEST} cannot be read") from None
    raise _damaged(folder, f"{MANIFEST} has changed")


def verify_files(folder: Path, manifest: dict[str, Any]) -> None:
    stored = StoragePath(str(folder))
    for name, measures in manifest["files"].items():
        try:
            if list(stored.measure(name)) != measures:
                raise _damaged(folder, f"{name} has changed")
        except OSError:
            raise _damaged(folder, f"{name} is missing or cannot be read") from None


def _crc32(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _damaged(folder: Path, problem: str) -> InputError:
    return InputError(
        f"{folder} is damaged: {problem}. Copy that folder again from the original run, or "
        "delete it and repeat this command to see how to keep the step again"
    )
