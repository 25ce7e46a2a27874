"""Going through a log of any size, in bounded time and memory.

Most of a log is skipped at the speed of a substring search. Lines are read only around the words
that begin a failure, and at the end.
"""

import codecs
import gzip
import io
import itertools
import os
import time
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from headrace.diagnose import crashes
from headrace.diagnose.failure import shorten
from headrace.diagnose.findings import Finding, Weight
from headrace.diagnose.prefixes import Prefixes
from headrace.diagnose.tracebacks import HEADER, Reader

_NCCL = "NCCL WARN"
_WORDS = ["Traceback (most recent call last)", "in its creation task", _NCCL, *crashes.MARKERS]
_MARKERS = [words.encode() for words in _WORDS]
_CHUNK = 1 << 20
_END = 1 << 18  # always read, line by line
_BEFORE_A_MARKER = 1024
_QUIET_LINES = 100  # read after the last sign of a failure
_LONGEST_LINE = 4000
_MOST_PROCESSES = 512
_KEPT_AT_EACH_END = 40  # findings of each weight
_MOST_WARNINGS = 3
_TAIL_LINES, _TAIL_WIDTH = 12, 200


@dataclass
class Scan:
    name: str
    findings: list[Finding] = field(default_factory=list)
    nccl_warnings: list[str] = field(default_factory=list)
    tail: str = ""
    size: int = 0
    unread: int = 0
    """Bytes that were passed over to keep the deadline."""
    modified: float = 0


def scan_file(path: Path, deadline: float, since: int = 0) -> Scan:
    with path.open("rb") as file:
        if since:
            file.seek(since)
        scan = scan_stream(file, str(path), deadline)
        scan.modified = os.fstat(file.fileno()).st_mtime
    return scan


def scan_text(text: str) -> Scan:
    data = io.BytesIO(text.encode(errors="replace"))
    return scan_stream(io.BufferedReader(data), "", time.monotonic() + 1)


def scan_stream(stream: io.BufferedReader, name: str, deadline: float) -> Scan:
    """Past `deadline`, on the monotonic clock, go straight to the end."""
    scanner, held = _Scanner(Scan(name)), b""
    scan, head = scanner.scan, stream.peek(2)[:2]
    source: IO[bytes] | gzip.GzipFile = gzip.open(stream) if head == b"\x1f\x8b" else stream  # noqa: SIM115
    wide = head in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # how PowerShell redirects
    can_jump = source is stream and not wide and stream.seekable()
    for chunk in _chunks(source, wide):
        held += chunk
        if len(held) <= _CHUNK + _END:
            continue
        # Cut at a line's end, if there is one.
        cut = held.rfind(b"\n", 0, len(held) - _END) + 1 or len(held) - _END
        block, held = held[:cut], held[cut:]
        if time.monotonic() < deadline:
            scanner.skim(block, deadline)
            continue
        scanner.pass_over(len(block))
        if can_jump and (ahead := os.fstat(stream.fileno()).st_size - stream.tell() - _END) > 0:
            stream.seek(ahead, os.SEEK_CUR)
            scanner.pass_over(len(held) + ahead)
            held = stream.read(_END)
            break
    cut = held.rfind(b"\n", 0, max(len(held) - _END, 0)) + 1
    scanner.skim(held[:cut], deadline)
    scanner.finish(held[cut:])
    return scan


def _chunks(source: IO[bytes] | gzip.GzipFile, wide: bool) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder("utf-16")("replace")
    try:
        while chunk := source.read(_CHUNK):
            yield decoder.decode(chunk).encode() if wide else chunk
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return  # what came before the damage still counts


class _Scanner:
    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self._prefixes = Prefixes()
        self._readers: dict[str, Reader] = {}
        self._first: dict[Weight, list[Finding]] = {weight: [] for weight in Weight}
        self._last = {weight: deque[Finding](maxlen=_KEPT_AT_EACH_END) for weight in Weight}
        self._attention = 0

    def skim(self, block: bytes, deadline: float) -> None:
        at, upcoming = 0, [block.find(marker) for marker in _MARKERS]
        while at < len(block):
            if not self._attention:
                upcoming = [
                    block.find(marker, at) if 0 <= found < at else found
                    for marker, found in zip(_MARKERS, upcoming, strict=True)
                ]
                if (marker_at := min((i for i in upcoming if i >= 0), default=-1)) < 0:
                    break
                near = max(marker_at - _BEFORE_A_MARKER, at)
                at = block.rfind(b"\n", at, near) + 1 or at
                self._attention = _QUIET_LINES + block.count(b"\n", at, marker_at)
                self._rest()
            end = block.find(b"\n", at) + 1 or len(block)
            self._read(block[at:end], self.scan.size + at)
            at = end
            if time.monotonic() > deadline:
                self.scan.unread += len(block) - at
                self._attention = 0
                break
        self.scan.size += len(block)

    def pass_over(self, size: int) -> None:
        self.scan.size += size
        self.scan.unread += size
        self._attention = 0

    def finish(self, end: bytes) -> None:
        if not self._attention:
            self._rest()
        for raw in end.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True):
            self._read(raw, self.scan.size)
            self.scan.size += len(raw)
        kept = itertools.chain(*self._first.values(), *self._last.values())
        self.scan.findings = sorted(kept, key=lambda finding: finding.start)
        lines = [line for line in end[-_END:].splitlines() if line.strip()][-_TAIL_LINES:]
        self.scan.tail = "\n".join(_legible(line) for line in lines)

    def _read(self, raw: bytes, offset: int) -> None:
        if len(raw) > _LONGEST_LINE:
            raw = raw[: _LONGEST_LINE // 2] + b" ... " + raw[-_LONGEST_LINE // 2 :]
        # A progress bar redraws itself with carriage returns.
        text = raw.rstrip(b"\r\n").rpartition(b"\r")[2].decode(errors="replace")
        line = self._prefixes.split(text)
        self._reader(line.process).read(line, offset)
        header = HEADER.search(line.text)
        # What stands before it may be a prefix, or just the end of a sentence: try both.
        if header and "::" not in header[0]:
            before = line.text[: header.start()]
            if before.strip(" |") and self._prefixes.learn(before.removesuffix("  ")):
                line = self._prefixes.split(text)
                self._reader(line.process).read(line, offset)
        warnings = self.scan.nccl_warnings
        if _NCCL in text and len(warnings) < _MOST_WARNINGS:
            warnings.append(text[text.index(_NCCL) :])
        in_traceback = header or 'File "' in text
        self._attention = _QUIET_LINES if in_traceback else max(self._attention - 1, 0)

    def _reader(self, process: str) -> Reader:
        if process not in self._readers:
            if len(self._readers) == _MOST_PROCESSES:
                del self._readers[next(iter(self._readers))]
            self._readers[process] = Reader(process, self._keep)
        return self._readers[process]

    def _keep(self, finding: Finding) -> None:
        # By weight, so that a flood of logged errors cannot push out a death.
        first = self._first[finding.weight]
        (first if len(first) < _KEPT_AT_EACH_END else self._last[finding.weight]).append(finding)

    def _rest(self) -> None:
        for reader in self._readers.values():
            reader.rest()


def _legible(line: bytes) -> str:
    text = line[-_LONGEST_LINE:].decode(errors="replace")
    junk = text.count("\ufffd") + text.count("\0")
    return "(binary data)" if 10 * junk > len(text) else shorten(text, _TAIL_WIDTH)
