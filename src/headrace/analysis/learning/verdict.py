"""The learning verdict."""

from pathlib import Path

from headrace.analysis.learning.finding import Finding, LearningVerdict
from headrace.analysis.learning.history import History


def learning_verdict(history: History, folder: Path) -> LearningVerdict:
    """Judge the run in `folder`, whose metrics `history` has been given."""
    parts = {kind: warning.split("; ", 1) for kind, warning in history.warnings().items()}
    findings = [Finding(kind, 0, summary, fix) for kind, (summary, fix) in parts.items()]
    if findings:
        return LearningVerdict("problem", "learning is going wrong", findings=findings)
    return LearningVerdict("unclear", "there is no sign of trouble")
