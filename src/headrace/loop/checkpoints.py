"""Writing checkpoints: whole or not at all, and the old ones go only afterwards."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.posix import flush_to_disk

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, run: Path, keep: int) -> None:
        self._run = run
        self._keep = keep
        self._saved: list[Path] = []

    def path(self, step: int) -> Path:
        return self._run / "checkpoints" / f"step-{step}"

    def has(self, step: int) -> bool:
        return self.path(step) in self._saved

    def save(self, step: int, state: Mapping[str, Any], write: Callable[[Path], None]) -> None:
        final = self.path(step)
        partial = final.with_name(f".{final.name}.partial")
        partial.mkdir(parents=True)
        try:
            write(partial)
            shutil.copyfile(self._run / "config.toml", partial / "config.toml")
            sizes = {
                file.relative_to(partial).as_posix(): file.stat().st_size
                for file in sorted(partial.rglob("*"))
                if file.is_file()
            }
            manifest = {"format_version": FORMAT_VERSION, "step": step, **state, "files": sizes}
            (partial / "checkpoint.json").write_text(json.dumps(manifest, indent=2) + "\n")
            for path in [*partial.rglob("*"), partial]:
                flush_to_disk(path)
            partial.rename(final)
            flush_to_disk(final.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._saved.append(final)
        while len(self._saved) > self._keep:
            shutil.rmtree(self._saved.pop(0), ignore_errors=True)


def step_of(folder: Path) -> int:
    return int(_manifest(folder)["step"])


def find_checkpoint(path: Path) -> Path:
    """A checkpoint that is whole and of a known format: `path` itself, or that run's newest."""
    folder = path.expanduser()
    if not folder.exists():
        raise InputError(f"no such folder: {folder}")
    if not (folder / "checkpoint.json").exists():
        saved = [*folder.glob("checkpoints/step-*[0-9]"), *folder.glob("step-*[0-9]")]
        if not saved:
            raise InputError(f"{folder} is not a checkpoint, nor a run that has saved one")
        folder = max(saved, key=lambda each: (len(each.name), each.name))
    for name, size in _manifest(folder)["files"].items():
        if name == "config.toml":  # users may edit it
            continue
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise InputError(f"{folder} is damaged: {name} is missing or has changed size")
    return folder


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / "checkpoint.json").read_text())
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder} is damaged: checkpoint.json cannot be read") from None
    if is_newer:
        raise InputError(f"{folder} was written by a newer Headrace; upgrade to read it")
    return manifest
