"""Reading the text files that users write."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from headrace.errors import InputError, nearest

# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def require_file(path: Path, what: str) -> None:
    if path.is_dir():
        raise InputError(f"{what}: {path} is a folder, not a file")
    if not path.exists():
        beside = [other.name for other in path.parent.glob(f"*{path.suffix}") if other.is_file()]
        hint = f"; did you mean {near}?" if (near := nearest(path.name, beside)) else ""
        raise InputError(f"{what}: no such file: {path}{hint}")


def read_lines(path: Path, what: str) -> Iterator[tuple[int, str]]:
    """Yield numbered lines of a UTF-8 file, or of one whose byte-order mark names its encoding."""
    require_file(path, what)
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
        # Bad bytes are let through as surrogates, so that the message can give their line.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line or not is_unicode(line):
                    raise InputError(f"{path}, line {number}: not UTF-8 text; save it as UTF-8")
                yield number, line
    except UnicodeError:
        raise InputError(f"{path}: not valid {encoding} text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{what}: cannot read {path}: {error.strerror}") from None


def is_unicode(text: str) -> bool:
    """False for a string that holds lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def release(version: str) -> tuple[int, ...]:
    """(2, 13) for "2.13.0+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
