"""What `headrace probe` and the learning verdict report."""

from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.diagnose.failure import labelled


@dataclass(frozen=True)
class Finding:
    """One reason why a job does not learn, or would not."""

    kind: str
    step: int
    """The step where it began. It is 0 for what is found before training."""
    summary: str
    """One sentence, with no capital and no full stop, like `evidence` and `fix`."""
    fix: str
    evidence: list[str] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)
    """Each is one line, which quotes a completion."""

    def to_json(self) -> dict[str, Any]:
        message = "\n".join([self.summary, *self.evidence, *self.examples])
        return {"kind": self.kind, "step": self.step, "message": message, "fix": self.fix}

    def __str__(self) -> str:
        rows = {"seen": self.evidence, "sample": self.examples, "fix": [self.fix]}
        since = f", from step {self.step}" if self.step else ""
        title = f"{self.kind.replace('_', ' ')}{since}: {self.summary}"
        return labelled(title, [(label, "\n".join(rows[label])) for label in rows if rows[label]])


@dataclass(frozen=True)
class LearningVerdict:
    """Whether a run is learning, with the evidence and what has gone wrong."""

    state: Literal["learning", "problem", "unclear"]
    title: str
    evidence: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """The most serious comes first. There is at least one if `state` is "problem"."""
    caveats: list[str] = field(default_factory=list)
    """What cannot be judged from this run's records, and how to record it."""

    def to_json(self) -> dict[str, Any]:
        """Return the keys that the verdict adds to `headrace report --json`."""
        learning = {key: getattr(self, key) for key in ("state", "title", "evidence", "caveats")}
        return {"learning": learning, "findings": [found.to_json() for found in self.findings]}

    def __str__(self) -> str:
        rows = [("seen", "\n".join(self.evidence)), ("note", "\n".join(self.caveats))]
        summary = labelled(self.title, [(label, text) for label, text in rows if text])
        return "\n\n".join([summary, *map(str, self.findings)])
