"""A run directory: recognising one, locking it, and keeping its settings."""

import itertools
import os
import re
import shutil
import time
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from headrace.config.secrets import redacted_toml
from headrace.diagnose.probes import disk
from headrace.errors import InputError
from headrace.log import ignoring
from headrace.posix import is_disk_full

LOCK = ".lock"
_STARTS = ".starts"  # one random id for each time that the run was started
_LOCK_WAIT_S = 2  # the forks of a killed run hold its lock until they are killed too
_URL = re.compile(r"[a-zA-Z][\w+.:-]+:/")  # `Path` has removed the second slash


def local_path(path: str | os.PathLike[str], what: str, instead: str) -> Path:
    """Return an absolute path. A URL is refused, as it would become a local folder named `s3:`."""
    if _URL.match(os.fspath(path)):
        raise InputError(f"{what} must be a folder on a disk, and not a URL; {instead}")
    return Path(path).expanduser().absolute()


def named(out: str | os.PathLike[str]) -> Path:
    return local_path(
        out,
        "the run directory",
        "give --out a folder, and set checkpoint.dir to the URL. The same command with --resume "
        "then goes on from those checkpoints, even if the folder is lost",
    )


def is_run(path: Path) -> bool:
    """Whether a run has used this folder. Users delete the parts that they do not need."""
    parts = ("logs", "metrics.jsonl", "events.jsonl", _STARTS)
    has_settings = (path / "config.toml").is_file()
    return (has_settings and any((path / part).exists() for part in parts)) or bool(_saves(path))


def settings_file(path: Path) -> Path:
    """Return the run's `config.toml`, or else its newest checkpoint's."""
    folders = (path, *_saves(path))
    return next((file for f in folders if (file := f / "config.toml").exists()), path)


def _saves(path: Path) -> list[Path]:
    folders = [manifest.parent for manifest in path.glob("checkpoints/step-*/checkpoint.json")]
    return sorted(folders, key=lambda folder: (len(folder.name), folder.name), reverse=True)


def check_unused(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} already exists, and is not a folder; choose another with --out")
    left = (LOCK, _STARTS, "logs")  # by a run that was killed as it began, or by `rm -r DIR/*`
    if any(entry.name not in left or any(entry.glob("*")) for entry in path.glob("*")):
        resume = "add --resume to go on with it, or " if is_run(path) else ""
        raise InputError(
            f"{path} already exists, and a run never overwrites one; "
            f"{resume}choose another with --out"
        )


def unused_name(stem: str = "run", parent: Path = Path("runs")) -> Path:
    base = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := parent / name).exists())


@contextmanager
def locked(path: Path, setting: str = "--out") -> Iterator[None]:
    """Hold a folder's lock, which the system releases however the process ends."""
    lock = filelock.FileLock(path / LOCK, thread_local=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(_LOCK_WAIT_S)
    except filelock.Timeout:
        raise InputError(f"a live run holds {path}; stop it, or choose another {setting}") from None
    except OSError as error:
        raise InputError(f"cannot use {path}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def refusing_a_full_disk(out: Path) -> Iterator[None]:
    """Explain a lack of space before the run has a watchdog to do so."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        where = Path(error.filename).parent if error.filename else out
        raise InputError(
            f"cannot start: {error.strerror}, and {disk(where)}; free space there, and "
            "run the same command again"
        ) from None


class RunDirectory:
    """The directory of this start of a run, which users may delete or move at any time."""

    def __init__(self, path: Path) -> None:
        self.path, self.start_id = path, uuid.uuid4().hex

    def start_ids(self) -> list[str]:
        """List the starts of the run that is there now. A copy has those made before it was."""
        try:
            return (self.path / _STARTS).read_text("ascii", "replace").split()
        except (FileNotFoundError, NotADirectoryError):
            return []

    def begin(self, config_toml: str) -> list[str]:
        """Record this start and its settings, and return the settings that changed.

        The earlier settings, and any earlier failure record, move to `logs/`.
        """
        settings, failure, logs = (self.path / n for n in ("config.toml", "failure.json", "logs"))
        logs.mkdir(exist_ok=True)
        self.replace(_STARTS, "".join(f"{id_}\n" for id_ in [*self.start_ids(), self.start_id]))
        if failure.exists():
            failure.rename(next_file(logs, "failure", ".json"))
        stored = settings.read_text("utf-8-sig", "replace") if settings.exists() else ""
        if stored == config_toml:
            return []
        if before := redacted_toml(stored):  # an earlier release stored secrets as they were
            next_file(logs, "config", ".toml").write_text(before, "utf-8")
        self.replace(settings.name, config_toml)
        with ignoring(ValueError, because="the old settings were edited and are no longer TOML"):
            old, new = map(tomllib.loads, (before or config_toml, config_toml))
            return list(_differing(old, new))
        return []

    @property
    def is_ours(self) -> bool:
        has_files = any((self.path / name).exists() for name in ("config.toml", "events.jsonl"))
        return has_files and self.start_ids()[-1:] == [self.start_id]

    def require(self) -> None:
        """Stop the run if its directory has gone. Only `logs/` is put back."""
        if not self.is_ours:
            reused = ", and another run now uses that path" if is_run(self.path) else ""
            raise InputError(
                f"the run directory {self.path} was deleted or moved while the run was using "
                f"it{reused}; stop a run before you remove its directory"
            )
        (self.path / "logs").mkdir(exist_ok=True)

    def replace(self, name: str, text: str) -> None:
        """Write a file whole or not at all, even on a full disk."""
        draft = self.path / "logs" / f".{name}"
        try:
            draft.write_text(text, "utf-8")
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)


def _differing(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in old | new:
        before = old.get(key, {})  # an earlier release lacks the newer tables
        if isinstance(before, dict) and isinstance(new.get(key), dict):
            yield from _differing(before, new[key], f"{prefix}{key}.")
        elif old.get(key) != new.get(key):
            yield prefix + key


def clear(path: Path, *, keep_folder: bool) -> None:
    """Empty the directory of a run that never started. The folder may be a link or a mount."""
    with ignoring(OSError, because="the user needs the error that stopped the run"):
        for entry in path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if not keep_folder:
            path.rmdir()


def next_file(folder: Path, stem: str, suffix: str) -> Path:
    """Return the first unused path of the form `stem.N.suffix`."""
    return next(p for n in itertools.count() if not (p := folder / f"{stem}.{n}{suffix}").exists())
