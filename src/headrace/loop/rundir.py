"""Claiming a run directory."""

import itertools
import time
from pathlib import Path

from headrace.errors import InputError


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} already exists, and a run never overwrites one; choose another with --out"
        )


def unused_name(stem: str = "run") -> Path:
    base = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def create(path: Path, config_toml: str) -> None:
    check_unused(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        # Exclusive, so that of two runs started at once only one gets the directory.
        with (path / "config.toml").open("x", encoding="utf-8") as file:
            file.write(config_toml)
        (path / "logs").mkdir()
    except OSError as error:
        raise InputError(f"cannot create the run directory {path}: {error.strerror}") from None
