"""Deaths that leave no Python traceback, and the lines that report them."""

import re
from dataclasses import dataclass

_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Killed": "SIGKILL",
}
_SPELT = "|".join(_SIGNALS)

# (words to search a large log for, pattern, type). A pattern's groups may give `type` and
# `message`; the message is otherwise the whole line.
_FATAL = [
    ("Fatal Python error", rf"Fatal Python error: (?P<message>(?P<type>{_SPELT})|.*)", "SIGABRT"),
    (" received at time=", r"\*\*\* (?P<type>SIG(?:SEGV|ABRT|BUS|ILL|FPE)) received at time=", ""),
    ("terminate called after", r"terminate called after throwing .*? '(?P<type>[^']+)'", ""),
    (None, rf"^(?:.*\b\d+ )?(?P<type>{_SPELT})(?: +\(core dumped\)|  +\S|$)", ""),
    (None, r"(?P<message>Check failed: .*|Assertion `.*' failed.*)", "SIGABRT"),
    (None, r"(?P<message>libgomp: Thread creation failed.*)", "SystemExit"),
    (None, r"Out of memory: Killed process|Detected \d+ oom[-_]kill event|OOMKilled", "SIGKILL"),
    (
        "due to memory pressure",
        r"(?P<message>[1-9]\d* Workers .* killed due to memory pressure[^,]*)",
        "OutOfMemoryError",
    ),
]
_COMPILED = [(re.compile(pattern), name) for _, pattern, name in _FATAL]
_ANY = re.compile("|".join(re.sub(r"\(\?P<\w+>", "(?:", pattern) for _, pattern, _ in _FATAL))

MARKERS = [marker for marker, _, _ in _FATAL if marker]


@dataclass(frozen=True)
class Crash:
    type: str
    message: str


def crash_in(text: str) -> Crash | None:
    if not _ANY.search(text):
        return None
    for pattern, default in _COMPILED:
        if match := pattern.search(text):
            parts = match.groupdict()
            name = parts.get("type") or default
            return Crash(_SIGNALS.get(name, name), parts.get("message") or text.strip())
    return None
