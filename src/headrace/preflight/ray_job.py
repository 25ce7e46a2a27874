"""Checking that a run keeps nothing in the copy of a working directory that Ray has made.

`ray job submit --working-dir` runs its command in such a copy. It is a cache in Ray's temporary
folder, which Ray deletes when it needs the room, and which goes with the node.
"""

from collections.abc import Iterator
from pathlib import Path

from headrace.checkpoint.manager import folder_of
from headrace.checks.check import Check
from headrace.config import Config
from headrace.config.sources import CODE

_CACHE = "runtime_resources/working_dir_files/"
_WHERE = "Ray's temporary copy of the job's working directory"
_INPUTS = ("llm.model", "llm.data", "eval.data", "checkpoint.init_from", *CODE)


def check_working_dir(config: Config, out: Path | None) -> Iterator[Check]:
    """`out` is the run directory, if that is known."""
    fix = "give --out an absolute path on lasting storage"
    if _is_cached(config.checkpoint.dir):
        fix = "set checkpoint.dir to an absolute path on lasting storage, or to a URL"
        yield Check("disk", "fail", f"checkpoint.dir is in {_WHERE}, and would be lost", fix)
    elif out and _is_cached(folder_of(config, out).where):
        yield Check("disk", "fail", f"the run would be saved in {_WHERE}, and be lost", fix)
    elif out and _is_cached(out):
        yield Check("disk", "warn", f"the run's metrics and logs are in {_WHERE}", fix)
    if names := [name for name in _INPUTS if _is_cached(_setting(config, name))]:
        yield Check(
            "disk",
            "warn",
            f"the files of {', '.join(names)} are in {_WHERE}, so the run's config.toml will name "
            "files that are gone",
            "resume by submitting the same command again, or put them on storage that lasts",
        )


def _setting(config: Config, name: str) -> object:
    section, key = name.split(".")
    return getattr(getattr(config, section), key, None)


def _is_cached(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_cached, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | Path) and _CACHE in str(value).replace("\\", "/")
