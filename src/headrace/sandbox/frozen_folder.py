"""Importing a folder's modules from a copy of their source, as if from the folder itself."""

import linecache
import os
import re
import zlib
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from headrace.log import ignoring

STUBS_PREFIX = "headrace-stubs-"
_STUB = """\
from headrace.sandbox.snapshot import import_for_stub

import_for_stub(__name__, {saved!r})
"""


class PackedFolder(NamedTuple):
    """A folder on the driver, with the files that are needed from it."""

    path: str
    files: dict[str, bytes]
    is_on_path: bool
    """Whether the driver has it on `sys.path` anyway, as it has a script's folder."""


def module_name(file: Path) -> str:
    """The name of a module that a setting gives as a file.

    The file's stem would not do: an installed module, or a file in another folder, may have it.
    """
    stem = re.sub(r"\W", "_", file.stem)[:100]
    return f"headrace_{stem}_{zlib.crc32(bytes(file)):x}"


def without_stubs(path: Sequence[str]) -> list[str]:
    return [entry for entry in path if STUBS_PREFIX not in str(entry)]


class FrozenFolder:
    """Some of a folder's Python files, as they were when they were read.

    Their modules keep the real `__file__`, so they find their data, and tracebacks name them.

    A process that starts with `spawn` or `forkserver` inherits `sys.path`, and no import hook. So
    `stubs` is a folder for `sys.path`, with a small module for each file that installs the hook.
    """

    def __init__(self, packed: PackedFolder, stubs: Path) -> None:
        path, files = Path(packed.path), packed.files
        self.path, self.stubs, self.real_path = path, stubs, os.path.realpath(path)
        self.sources = {path / name: source for name, source in files.items()}
        self.top_names = {name.partition("/")[0].removesuffix(".py") for name in files}
        self._by_module = {module_name(file): file for file in self.sources if file.parent == path}
        self._packages = {parent for file in self.sources for parent in file.parents}

    def write_stubs(self, saved: Path) -> None:
        names = [str(file.relative_to(self.path)) for file in self.sources]
        for name in [*names, *(f"{module}.py" for module in self._by_module)]:
            (self.stubs / name).parent.mkdir(parents=True, exist_ok=True)
            (self.stubs / name).write_text(_STUB.format(saved=str(saved)), "utf-8")

    def is_unchanged(self) -> bool:
        """Whether this node has the files, as they were when they were read."""
        with ignoring(OSError, because="a file that is gone has changed"):
            return all(file.read_bytes() == source for file, source in self.sources.items())
        return False

    def write_copy(self, into: Path) -> None:
        """Write the files for a program to run, with links to the data that is beside them."""
        for file, source in self.sources.items():
            copy = into / file.relative_to(self.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source)
            copy.chmod(0o700)
        for folder in filter(lambda folder: folder.is_relative_to(self.path), self._packages):
            for entry in folder.glob("*"):
                link = into / entry.relative_to(self.path)
                with ignoring(OSError, because="the copy has it, or the system has no links"):
                    link.symlink_to(entry)

    def conflicts_with(self, other: "FrozenFolder") -> bool:
        """Whether the two have different code under one name."""
        if self.path != other.path:
            return bool(self.top_names & other.top_names)
        return any(other.sources.get(file, own) != own for file, own in self.sources.items())

    def cache_lines(self) -> None:
        """Have tracebacks quote these sources, and not what the files hold now."""
        for file, source in self.sources.items():
            with ignoring(SyntaxError, ValueError, because="importing the file reports the error"):
                lines = [f"{line}\n" for line in decode_source(source).split("\n")]
                # linecache never reloads an entry that has no modification time.
                linecache.cache[str(file)] = len(source), None, lines, str(file)

    def forget_lines(self) -> None:
        for file in self.sources:
            linecache.cache.pop(str(file), None)

    def find_spec(self, name: str, search: Sequence[str]) -> ModuleSpec | None:
        """Find a module, if Python would have found it here when the files were read."""
        if file := self._by_module.get(name):
            return self._spec(name, file)
        if name.partition(".")[0] not in self.top_names:
            return None
        for index, entry in enumerate(search):
            place = self._folder_at(entry) / name.rpartition(".")[2]
            for file in (place / "__init__.py", place.with_name(f"{place.name}.py")):
                if file in self.sources:
                    earlier = PathFinder.find_spec(name, search[:index])
                    return None if earlier and earlier.loader else self._spec(name, file)
            if place in self._packages and place.is_relative_to(self.path):
                return _namespace_spec(name, place, search)
        return None

    def _folder_at(self, entry: str) -> Path:
        if Path(entry).is_relative_to(self.stubs):
            return self.path / Path(entry).relative_to(self.stubs)
        return self.path if os.path.realpath(entry) == self.real_path else Path(entry)

    def _spec(self, name: str, file: Path) -> ModuleSpec | None:
        loader = _Loader(name, str(file), self.sources[file])
        is_package = file.name == "__init__.py" and name not in self._by_module
        inside = [str(file.parent)] if is_package else None
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=inside)


def _namespace_spec(name: str, folder: Path, search: Sequence[str]) -> ModuleSpec | None:
    """Describe a package with no `__init__.py`, whose folder may be gone, or on another node."""
    found = PathFinder.find_spec(name, without_stubs(search))
    if found and found.loader:  # any other kind of module takes precedence
        return None
    spec = ModuleSpec(name, None, is_package=True)
    others = found and found.submodule_search_locations
    spec.submodule_search_locations = list(dict.fromkeys([str(folder), *(others or [])]))
    return spec


class _Loader(SourceFileLoader):
    """Loads a module from source in memory. It neither reads nor writes `__pycache__`."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)
