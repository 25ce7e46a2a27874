"""What a probe found, as text and as JSON."""

import sys
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.analysis.intervals import wilson
from headrace.analysis.learning.finding import Finding
from headrace.diagnose.failure import shorten
from headrace.diagnose.redact import hide_remembered, printable, redact

_LABEL_WIDTH = 14
_QUOTED_CHARACTERS = 120


@dataclass
class ProbeReport:
    """A probe's measurements and findings. Each stage of the probe adds its own."""

    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    doubt: str | None = None
    """Why the lack of a finding would not show that the job is worth training."""
    conversation: str | None = None
    _lines: list[str] = field(default_factory=list)
    _values: dict[str, Any] = field(default_factory=dict)

    def add(self, label: str, text: str, **values: Any) -> None:
        """Add a labelled text for the reader, and the same measurements for the JSON."""
        indented = textwrap.indent(text, " " * (_LABEL_WIDTH + 1)).strip()
        self._lines.append(f"{label:<{_LABEL_WIDTH}} {indented}")
        self.record(**values)

    def record(self, **values: Any) -> None:
        self._values |= values

    def add_source(self, name: str, own: "ProbeReport") -> None:
        """Add the probe of one source of a mix."""
        parts = [
            f"the source {name}, as if the run had no other",
            own.conversation,
            "\n".join(own._lines),
        ]
        self.conversation = "\n\n".join(filter(None, [self.conversation, *parts]))
        self.notes += [note for note in own.notes if note not in self.notes]
        self.findings += [
            replace(f, summary=f"in the source {name}, {f.summary}") for f in own.findings
        ]
        self.doubt = self.doubt or (own.doubt and f"in the source {name}, {own.doubt}")
        self._values.setdefault("sources", {})[name] = own.to_json()

    @property
    def verdict(self) -> str:
        if kinds := dict.fromkeys(finding.kind.replace("_", " ") for finding in self.findings):
            return f"not as it stands ({', '.join(kinds)}); make the changes above, and probe again"
        if self.doubt:
            return f"it is too early to say: {self.doubt}"
        return "yes: there is a signal to learn from, and the probe found nothing in its way"

    def to_json(self) -> dict[str, Any]:
        record = {
            "worth_it": False if self.findings else None if self.doubt else True,
            "verdict": self.verdict,
            "findings": [finding.to_json() for finding in self.findings],
            "notes": self.notes,
        }
        return dict(_redacted(record | self._values))

    def __str__(self) -> str:
        notes = "\n".join(f"note: {note}" for note in self.notes)
        parts = [self.conversation, "\n".join(self._lines), notes, *map(str, self.findings)]
        return redact("\n\n".join([*filter(None, parts), f"Is this worth it? {self.verdict}"]))


def progress(message: str) -> None:
    print(redact(message), file=sys.stderr, flush=True)


def escaped(text: str) -> str:
    """Spell out the characters that would act on a terminal, which `redact` would replace."""
    return "".join(c if printable(c) == c else ascii(c)[1:-1] for c in hide_remembered(text))


def quoted(text: str) -> str:
    """Quote a text in one short line. It is redacted first, since a cut could split a secret."""
    return repr(shorten(redact(escaped(text)), _QUOTED_CHARACTERS))


def share_and_interval(share: float, count: int) -> tuple[str, dict[str, float]]:
    """Return a share and its 95% interval, as text and for the JSON."""
    low, high = wilson(share, count)
    return f"{share:.1%} (95%: {low:.1%} to {high:.1%})", {"mean": share, "low": low, "high": high}


def duration(seconds: float) -> str:
    for unit, length in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_redacted(part) for part in value]
    return redact(value) if isinstance(value, str) else value
