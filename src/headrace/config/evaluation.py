from typing import Any, Self

from pydantic import Field, model_validator

from headrace.config.llm import Location
from headrace.config.section import Section


class EvalConfig(Section):
    every: int = Field(0, ge=0)
    """Steps between evaluations, also run before the first step and after the last; 0 is never."""
    workers: int = Field(0, ge=0)
    """Actors that only evaluate, each like a rollout worker; 0 borrows the rollout workers."""
    parallel: bool = False
    """True: training goes on during an evaluation. `workers` is then 1 unless it is set."""
    data: Location | None = None
    """LLM: a JSONL file of held-out rows. Training rows are never split off."""
    samples: int = Field(1, ge=1)
    """LLM: completions of each held-out prompt."""
    temperature: float = Field(0.0, ge=0)
    """LLM: 0 is greedy."""
    episodes: int = Field(10, ge=1)
    """Gymnasium: episodes to play."""
    deterministic: bool = True
    """Gymnasium: take the likeliest action instead of sampling."""
    max_episode_steps: int = Field(100_000, ge=1)
    """Gymnasium: an episode is cut off here, in case it has no time limit of its own."""

    @model_validator(mode="before")
    @classmethod
    def _parallel_implies_a_worker(cls, settings: Any) -> Any:
        is_parallel = isinstance(settings, dict) and settings.get("parallel") is True
        return {"workers": 1} | settings if is_parallel else settings

    @model_validator(mode="after")
    def _parallel_needs_workers(self) -> Self:
        if self.parallel and not self.workers:
            raise ValueError("parallel = true needs workers = 1 or more")
        return self
