"""Writes and reads JSONL files, which may be read while they are being written."""

import json
import math
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from headrace.diagnose.redact import hide_remembered, remembered
from headrace.log import ignoring, logger


def finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }


def is_number(value: object) -> TypeGuard[float]:
    """Return whether a stored value is a finite number that can be summed without overflow."""
    return isinstance(value, int | float) and abs(value) < 1e100


def without_secrets(value: Any) -> Any:
    """Hide the run's secrets in a record's text. Users' code may repeat them in its replies."""
    if isinstance(value, str):
        return hide_remembered(value)
    if isinstance(value, dict):
        return {key: without_secrets(part) for key, part in value.items()}
    return list(map(without_secrets, value)) if isinstance(value, list | tuple) else value


class JsonlWriter:
    """Appends records to a file, and flushes each one. Any thread may call `write`.

    What a full disk refuses is kept for the next write, so the file never has a gap.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self._lock = threading.Lock()
        self._unwritten = b""
        if self._file.tell():
            self._file.seek(-1, os.SEEK_END)
            if self._file.read() != b"\n":  # a crash cut the last line short
                self._unwritten = b"\n"

    def write(self, record: Mapping[str, Any]) -> None:
        values = without_secrets(finite(record)) if remembered() else finite(record)
        self._append(f"{json.dumps(values, allow_nan=False)}\n".encode())

    def flush_to_disk(self) -> None:
        self._append(b"")
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file, ignoring(OSError, because="the write that failed has reported it"):
            self._append(b"")

    def _append(self, data: bytes) -> None:
        with self._lock:
            self._unwritten += data
            while self._unwritten:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]


def read_jsonl(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's records, skipping a line that a crash cut short or that is being written."""
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                logger.debug(f"skipped a line of {path} that is not JSON")
                continue
            if isinstance(record, dict):
                yield record
