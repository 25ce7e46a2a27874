"""Loading the functions and classes that settings name, and pickling those given as objects."""

import atexit
import functools
import importlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from headrace.diagnose.failure import Cause
from headrace.errors import InputError, suggest
from headrace.sandbox.code_upload import pack
from headrace.sandbox.frozen_folder import FrozenFolder, module_name
from headrace.sandbox.snapshot import CodeSnapshot, arrange_path, current_snapshot
from headrace.text import require_file

Spec = str | bytes | Callable[..., Any]
"""A user's function: `where:name`, its pickle, or the function itself for use in this process."""

_OURS = ("importlib", str(Path(__file__).parent), "headrace/")
_outside_runs: dict[Path, CodeSnapshot] = {}
_scratch: Path | None = None


def keep_snapshots_in(folder: Path) -> None:
    """Name a folder that the parent will remove, for a process that ends by being killed."""
    global _scratch
    _scratch = folder


def serialize(value: Any, setting: str, *, for_other_processes: bool) -> Any:
    """Prepare a setting's value for a pipe, whose plain pickle cannot carry a closure."""
    if isinstance(value, str) or not for_other_processes:
        return value
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InputError(
            f"{setting} cannot be sent to another process ({error}); "
            f"put it in a file, and set {setting}=file.py:NAME"
        ) from None


def deserialize(value: Any) -> Any:
    return cloudpickle.loads(value) if isinstance(value, bytes) else value


def load_callable(source: str | Callable[..., Any], setting: str) -> Callable[..., Any]:
    """Load `file.py:name` or `module:name`. A function or class is returned as it is."""
    if not isinstance(source, str):
        return source
    where, colon, name = source.rpartition(":")
    if not colon:
        raise InputError(f"{setting}: write it as file.py:NAME or module:NAME, not {source!r}")
    is_file = where.endswith(".py")
    module = import_file(Path(where), setting) if is_file else importlib.import_module(where)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise InputError(
            f"{setting}: {where} has no function or class {name!r}; {suggest(name, defined)}"
        )
    return function


def built_in_or_own(
    source: str | Callable[..., Any], known: Mapping[str, Callable[..., Any]], setting: str
) -> Callable[..., Any]:
    """Look up a bare name in `known`, and load anything else as the user's code."""
    if isinstance(source, str) and ":" not in source:
        if source not in known:
            raise InputError(
                f"{setting}: {source!r} is neither a built-in nor file.py:function; "
                + suggest(source, known)
            )
        return known[source]
    with as_input_error(f"{setting} failed to load"):
        return load_callable(source, setting)


@contextmanager
def as_input_error(what: str) -> Iterator[None]:
    """Report an exception in the user's code in one line, with its place."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        cause = Cause.of(error)
        raise InputError(f"{what}: {cause}{their_place(cause)}") from error


def their_place(cause: Cause) -> str:
    """The cause's file and line, in parentheses, if it arose in the user's code."""
    theirs = cause.place and not any(part in cause.place for part in _OURS)
    return f" ({cause.place_and_caller})" if theirs else ""


def import_file(path: Path, setting: str) -> ModuleType:
    """Import a file as it was when the run started, or outside a run as it is now."""
    path, snapshot = path.absolute(), current_snapshot()
    if not (snapshot and snapshot.holds(path)):
        require_file(path, setting)
        snapshot = _own_snapshot(path)
    snapshot.activate()
    module = importlib.import_module(module_name(path))
    arrange_path()  # many files put their own folder first, which would hide its stubs
    return module


def frozen_script(argument: str) -> str:
    """A command's argument, or if it is one of the run's files, where that is as the run began."""
    snapshot = current_snapshot()
    for folder in snapshot.folders if snapshot else ():
        if Path(argument) in folder.sources and not folder.is_unchanged():
            copy = _copy_of(folder)
            return str(copy / Path(argument).relative_to(folder.path))
    return argument


@functools.cache
def _copy_of(folder: FrozenFolder) -> Path:
    copy = Path(tempfile.mkdtemp(prefix="script-", dir=_scratch or _temporary_folder()))
    folder.write_copy(copy)
    return copy


def _own_snapshot(path: Path) -> CodeSnapshot:
    """Read a file that is no run's. The snapshot lasts until the file is read again, changed."""
    with path.open("rb"):  # `pack` passes over a file that it may not read
        bundle = pack([f"{path}:"])
    if (old := _outside_runs.get(path)) and old.bundle == bundle:
        return old
    if old:
        old.close()
    directory = Path(tempfile.mkdtemp(prefix="code-", dir=_scratch or _temporary_folder()))
    snapshot = _outside_runs[path] = CodeSnapshot(bundle, directory, of_a_run=False)
    snapshot.save()
    return snapshot


@functools.cache
def _temporary_folder() -> str:
    """A folder that lasts until this process exits."""
    folder = tempfile.TemporaryDirectory(prefix="headrace-code-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return folder.name
