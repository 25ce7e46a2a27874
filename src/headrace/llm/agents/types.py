"""What an agent is given, and what it gives back."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from headrace.diagnose.failure import Cause
from headrace.llm.types import RewardResult

AGENT = "agent"
"""The name of the reward that an agent returns."""
MODEL = "headrace"
"""The model's name for an agent. Frameworks would take `OWNER/` in a real one for a provider."""


@dataclass(frozen=True)
class Endpoint:
    """Where an agent reaches the model during one episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


AgentResult = RewardResult | str | Cause | None
"""A reward; the final answer, or None for the last reply, for `llm.reward` to score; or a failure.
"""


class RunningAgent(Protocol):
    """An agent in one episode. Neither method blocks."""

    result: Future[AgentResult]
    """It is `PROCESS_LOST` if the agent shared a process that another episode may have ended."""

    @property
    def has_started(self) -> bool:
        """False while the episode waits for a process, or for that process to load the agent."""

    def stop(self, why: str) -> None:
        """End the episode. Its result is a `TimeoutError` with this message and its stack."""
