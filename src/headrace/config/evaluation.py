from pydantic import Field

from headrace.config.llm import Location
from headrace.config.section import Section


class EvalConfig(Section):
    every: int = Field(0, ge=0)
    """Steps between evaluations, also run before the first step and after the last; 0 is never."""
    data: Location | None = None
    """A JSONL file of held-out rows. Training rows are never split off."""
    samples: int = Field(1, ge=1)
    """Completions of each held-out prompt."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
