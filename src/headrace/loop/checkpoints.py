"""Writing checkpoints: whole or not at all, and the old ones go only afterwards."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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
