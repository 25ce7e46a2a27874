"""What a reward is given and gives, and the requests that a reward process answers."""

from dataclasses import dataclass

from headrace.diagnose.failure import Cause
from headrace.llm.types import FinishReason, Message, RewardResult, Row

Score = RewardResult | Cause | None
"""A result, a failure, or None, which in TRL means "does not apply to this row"."""
Scores = dict[str, Score]
"""One sample's scores, by the name of the reward."""


@dataclass(frozen=True)
class Sample:
    """A finished episode, as reward functions see it."""

    completion: str
    row: Row
    messages: list[Message]
    finish_reason: FinishReason | None
    token_ids: list[int]
    replies: int = 1
    """How many of the messages follow the prompt."""
    prefill: str = ""
    """The start of the reply that the completion continues, such as a template's `<think>`."""

    @property
    def prompt(self) -> list[Message]:
        return self.messages[: len(self.messages) - self.replies]


@dataclass(frozen=True)
class Scoring:
    """A request to score samples.

    Plain functions get each sample as it ends. Async and TRL-style functions get a group's samples
    afterwards, in a request that has `together` set.
    """

    samples: list[Sample]
    together: bool = False
    step: int = 0

    def __str__(self) -> str:
        return f"scoring {self.samples[0].completion!r}{' and its group' if self.together else ''}"


@dataclass(frozen=True)
class Offer:
    """A `Scoring` request whose answer also lists, as `Postponed`, the calls left to the worker."""

    scoring: Scoring

    def __str__(self) -> str:
        return str(self.scoring)


@dataclass(frozen=True)
class Postponed:
    """A call to a reward that the worker must make, or repeat, when its throttle allows."""

    name: str
    samples: list[int]
    """The places in the request of the samples that the call scores."""
    is_async: bool
    failed: list[Score] | None = None
    """What the call gave, if it has been made once."""


@dataclass(frozen=True)
class RewardCall:
    """A request for one call to one reward. The answer is a score for each sample."""

    name: str
    scoring: Scoring

    def __str__(self) -> str:
        return str(self.scoring)


@dataclass(frozen=True)
class Poll:
    """A request to start calls to async rewards, and to let all that are open run for a moment.

    The answer has the scores of the calls that have ended, by their ids.
    """

    calls: dict[int, RewardCall]
    timeout_s: float

    def __str__(self) -> str:
        return "running async rewards"
