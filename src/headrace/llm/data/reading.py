"""Reading a data source into a `Dataset`, whatever its format."""

import glob
import re
from io import TextIOWrapper
from pathlib import Path

from headrace.config.objects import OBJECT
from headrace.config.rows import Rows, RowSource
from headrace.config.section import BUILTIN, EPISODES, HUB, REASONING_GYM
from headrace.diagnose.redact import redact
from headrace.errors import InputError, suggest
from headrace.llm.data import arrow
from headrace.llm.data.data_sets import is_data_set, open_split
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.generated import GENERATED
from headrace.llm.data.reasoning_tasks import generate_rows
from headrace.llm.data.row_checks import Validator
from headrace.llm.data.rows import Keys, read_rows
from headrace.llm.data.tables import read_table
from headrace.text import read_text

_TRAINING_SEEDS, _HELD_OUT_SEEDS = range(10_000), range(10_000, 10_050)
_WILDCARD = re.compile(r"[*?]|\[.+\]")


def read_dataset(
    source: RowSource,
    setting: str,
    keys: Keys,
    check: Validator | None = None,
    *,
    legacy: bool = False,
) -> Dataset:
    if isinstance(source, Rows):
        dataset = Dataset(setting, keys, check)
        dataset.add(read_table(source.table, setting), setting, "row")
    else:
        names = [source] if isinstance(source, str) else source
        dataset = Dataset(" and ".join(names), keys, check, legacy=legacy)
        for part in dict.fromkeys(file for name in names for file in _matches(name, setting)):
            _add(dataset, part, setting)
    if not len(dataset):
        raise InputError(f"{setting}: {dataset.source} has no rows")
    return dataset


def _matches(name: str, setting: str) -> list[str]:
    """Return a glob's files in the order of their names, or else the name itself."""
    path = Path(name)
    is_named = name.startswith((BUILTIN, HUB, REASONING_GYM, OBJECT)) or "://" in name
    if is_named or not _WILDCARD.search(name) or path.exists():
        return [name]
    # A folder that exists is meant literally, even if its name has brackets.
    root = next(folder for folder in path.parents if folder.is_dir())
    found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not (files := [str(root / file) for file in sorted(found) if (root / file).is_file()]):
        raise InputError(f"{setting}: no file matches {name}; check the folder and the pattern")
    return files


def _add(dataset: Dataset, source: str, setting: str) -> None:
    is_held_out = not setting.startswith("llm.data")
    if source.startswith(REASONING_GYM):
        rows = generate_rows(source, setting, dataset.keys, is_held_out=is_held_out)
        dataset.add(enumerate(rows, 1), source, "row")
    elif source == EPISODES:
        seeds = _HELD_OUT_SEEDS if is_held_out else _TRAINING_SEEDS
        dataset.add(enumerate(({"seed": seed} for seed in seeds), 1), source, "row")
    elif source.startswith(BUILTIN):
        if source not in GENERATED:
            hint = suggest(source, [*GENERATED, EPISODES])
            raise InputError(f"{setting}: no data set {source}; {hint}")
        dataset.add(enumerate(GENERATED[source](), 1), source, "row")
    elif source.startswith(OBJECT):
        raise InputError(
            f"{setting} was given in Python, as a {source.removeprefix(OBJECT)}, and its rows were "
            "not saved; give the same rows again, in Python or in a file"
        )
    elif is_data_set(source):
        if isinstance(split := open_split(source, setting, legacy=dataset.legacy), list):
            for name, path in split:
                _add_file(dataset, name, Path(path), setting)
        else:
            dataset.add(split, source, "row")
    elif "://" in source:
        fix = f"download it, or name a data set on the hub as {HUB}OWNER/NAME"
        raise InputError(f"{setting}: {redact(source)} is a URL, not a file; {fix}")
    else:
        _add_file(dataset, source, Path(source), setting)


def _add_file(dataset: Dataset, name: str, path: Path, setting: str) -> None:
    def add_text(file: TextIOWrapper) -> None:
        dataset.add(read_rows(file, name, dataset.keys, legacy=dataset.legacy), name, "line")

    if arrow.is_parquet(path):
        dataset.add(arrow.read_parquet(path, name, legacy=dataset.legacy), name, "row")
    else:
        read_text(path, setting, add_text, dataset.notes)
