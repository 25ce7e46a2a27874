"""Finding one split of a Hugging Face data set, on the hub or in a folder.

The datasets package knows which files make up a split. Its readers guess types, though, so that
`007` becomes 7.0. Its CSV, JSON and Parquet files are therefore read as any other file is.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from headrace.config.section import HUB
from headrace.errors import InputError, suggest
from headrace.llm.data import arrow
from headrace.llm.data.header import DELIMITERS
from headrace.llm.data.rows import Numbered
from headrace.log import ignoring, logger

_OUR_FORMATS = ("csv", "json", "parquet")
# A builder's other options come from the data set's card, and change how its files are read.
_HARMLESS_OPTIONS = {"name", "version", "description", "data_dir", "data_files", "features", "sep"}


class DataFile(NamedTuple):
    """A local file of rows, and the name that messages give it."""

    name: str
    path: str


class _Address(NamedTuple):
    name: str
    config: str | None = None
    revision: str | None = None
    split: str = ""


def is_data_set(source: object) -> bool:
    return isinstance(source, str) and (
        source.startswith(HUB) or bool(source and Path(source).is_dir())
    )


def open_split(source: str, setting: str, *, legacy: bool) -> list[DataFile] | Numbered:
    """Return the files of a split, or its rows if only the datasets package can read them.

    `source` is a folder or `hf:OWNER/NAME[/CONFIG][@REVISION][:SPLIT]`. With `legacy`, that package
    reads every format.
    """
    try:
        import datasets
    except ImportError:
        raise InputError(f"{setting}: {source} needs the datasets package; install it") from None
    name, config, revision, split = _parse(source)

    def chosen(splits: Collection[str]) -> str:
        usual = "train" if setting.startswith("llm.data") else "test"
        wanted = split or (next(iter(splits)) if len(splits) == 1 else usual)
        if wanted not in splits:
            hint = suggest(wanted, list(map(str, splits)))
            raise InputError(f"{setting}: {source} has no split {wanted!r}; {hint}")
        return wanted

    try:
        if any(Path(name, mark).exists() for mark in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        elif legacy:
            loaded = datasets.load_dataset(name, config, revision=revision)
        else:
            loaded = _load(source, setting, chosen)
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{setting}: cannot load the data set {source}: {reason}") from None
    if isinstance(loaded, list):
        return loaded
    if isinstance(loaded, dict):
        loaded = loaded[chosen(loaded)]
    elif split:
        raise InputError(f"{setting}: {name} has no splits; leave out :{split}")
    return arrow.read_loaded(loaded, source, legacy=legacy)


def _parse(source: str) -> _Address:
    if not source.startswith(HUB):
        return _Address(source)
    name, _, split = source.removeprefix(HUB).partition(":")
    if Path(name).is_dir():
        return _Address(name, split=split)
    name, _, revision = name.partition("@")
    name, _, config = name.rpartition("/") if name.count("/") == 2 else (name, "", "")
    return _Address(name, config or None, revision or None, split)


def _load(source: str, setting: str, chosen: Callable[[Collection[str]], str]) -> Any:
    """Download only the wanted split. Returns its files, or a dict of splits from datasets."""
    import datasets

    name, config, revision, _ = _parse(source)
    record = None if Path(name).is_dir() else _record_of(f"{setting} {source}")
    try:
        builder = datasets.load_dataset_builder(name, config, revision=revision)
    except Exception:  # each way of being offline has an error of its own
        if files := _recorded(record):
            logger.debug(f"using the files of {source} from an earlier run", exc_info=True)
            return files
        raise
    if not (splits := builder.config.data_files):  # a script, or the package's own offline cache
        return _recorded(record) or datasets.load_dataset(name, config, revision=revision)
    split = chosen(splits)
    if builder.name not in _OUR_FORMATS or _has_options(builder.config):
        return datasets.load_dataset(name, config, revision=revision)
    manager, files = datasets.DownloadManager(base_path=builder.base_path), []
    for url, local in zip(splits[split], manager.download_and_extract(splits[split]), strict=True):
        files += [DataFile(str(url), str(path)) for path in manager.iter_files(local)]
    if record:
        with ignoring(OSError, because="only a later run with no network needs the record"):
            record.write_text(json.dumps(files), encoding="utf-8")
    return files


def _has_options(config: Any) -> bool:
    default = type(config)()
    names = {field.name for field in dataclasses.fields(config)} - _HARMLESS_OPTIONS
    is_delimiter_known = getattr(config, "sep", ",") in [*DELIMITERS]
    return not is_delimiter_known or any(getattr(config, n) != getattr(default, n) for n in names)


def _record_of(key: str) -> Path:
    """The file that lists a split's downloads, since listing them again would need the hub."""
    from huggingface_hub import cached_assets_path

    return cached_assets_path("headrace", "splits") / hashlib.sha256(key.encode()).hexdigest()


def _recorded(record: Path | None) -> list[DataFile]:
    with ignoring(OSError, ValueError, because="this split has not been downloaded before"):
        files = [DataFile(*pair) for pair in json.loads(record.read_bytes())] if record else []
        return files if all(Path(file.path).is_file() for file in files) else []
    return []
