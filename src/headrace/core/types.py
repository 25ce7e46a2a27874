"""The data that passes between the loop, the rollout workers and the learner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.analysis.profile import Cost
    from headrace.checks.host import Footprint
    from headrace.core.schedule import Outcome
    from headrace.diagnose.failure import Cause
    from headrace.telemetry.events import Record, Span

Metrics = dict[str, float]
PROCESS_BYTES = 400 << 20
"""The memory that Python and torch use before any model is loaded."""


@dataclass(frozen=True)
class ResourceEstimate:
    """The memory and disk that a job is expected to need."""

    rollout: Footprint
    learner: Footprint
    weights: int
    """The fewest bytes that a checkpoint can take."""
    checkpoint: int
    """The bytes that a checkpoint is expected to take, with the optimizer's state."""
    note: str | None = None
    """A message about the settings that the workload changed so that the job fits."""
    teacher: Footprint | None = None
    """Set if the teacher has workers of its own."""


Shortfall = Callable[[ResourceEstimate], int]
"""Given an estimate, returns the bytes of memory that the nodes lack for it."""


@dataclass(frozen=True)
class Task:
    """A request to a rollout worker for one group."""

    about: dict[str, int | str]
    """The fields that identify the task to the user, in `groups.jsonl` and in messages."""
    payload: Any
    """The workload's own description of the work. The loop does not read it."""
    is_evaluation: bool = False
    result: Group | None = None
    """The finished group, for a task that needs no worker. The loop gives it its id and version."""


@dataclass(frozen=True)
class Group:
    """A finished task: all completions of one prompt, or one fragment of environment steps."""

    id: int
    outcome: Outcome
    oldest_version: int
    """The oldest version of the weights that sampled any part of the group."""
    rewards: list[float | None]
    """The reward of each completion or episode, or None where the reward function failed."""
    payload: Any
    """The workload's own training data. The loop does not read it."""
    record: dict[str, Any] = field(default_factory=dict)
    """The workload's own fields in `groups.jsonl`."""
    spans: list[Span] = field(default_factory=list)
    error: Cause | None = None
    """The cause of the group's first failed reward."""
    cost: Cost | None = None
    usage: Record | None = None
    """The worker's time, CPU and memory use. Attached to about one group a second."""
    about: dict[str, int | str] = field(default_factory=dict)
    """The `about` of its task. The worker's host attaches it."""
    incidents: dict[str, str] = field(default_factory=dict)
    """Messages for the user, by kind. Only the first of each kind is shown."""
    needs_logprobs: bool = False
    """Whether a `TokenScorer` has yet to score its tokens."""
    video: bytes | None = None
    """For an evaluation's group, an animated WebP image of its episode."""

    @property
    def source(self) -> str:
        """The name of its row's source in a mix, or else ""."""
        return str(self.about.get("source", ""))


@dataclass(frozen=True)
class TrainResult:
    """What the learner reports after training on one batch."""

    metrics: Metrics
    incidents: dict[str, str] = field(default_factory=dict)
    """Messages for the user about this step, by kind."""


def with_gradient(metrics: Mapping[str, float]) -> float | None:
    """Return the share of a step's groups that gave a gradient."""
    counts = [metrics.get(f"groups/{end}") or 0 for end in ("trained", "zero_variance", "filtered")]
    return counts[0] / sum(counts) if sum(counts) else None
