"""The interfaces through which the loop uses a workload, its rollout workers and its learner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from headrace.core.types import Group, Metrics, ResourceEstimate, Shortfall, Task, TrainResult

if TYPE_CHECKING:
    import torch

    from headrace.runtime.roles import RoleSpec
    from headrace.runtime.snapshot import SnapshotMemory
    from headrace.runtime.weights import Weights
    from headrace.runtime.worker import SideChannel
    from headrace.telemetry.trackers import Example

WriteFiles = Callable[[Path], None]
"""Writes some of a checkpoint's files into a folder."""
OnWorkers = Callable[[Callable[[Any, int], Any]], list[Any]]
"""Runs a function of a rollout worker and its index on each of them, and returns the results."""


class Role(Protocol):
    """What every worker offers, whatever its job."""

    notes: list[str]
    """Messages for the user about how the worker started."""
    max_threads: int | None
    """The largest thread count that still speeds this role up."""

    def set_threads(self, count: int) -> None:
        """Set torch's thread count. A learner in the driver may get this from another thread."""

    def close(self) -> None: ...


class RolloutWorker(Role, Protocol):
    """A worker that turns tasks into groups, a short slice of work at a time."""

    dtype: torch.dtype
    """The precision in which the worker holds the weights."""

    def submit(self, tasks: dict[int, Task]) -> None: ...

    def cancel(self, ids: Sequence[int]) -> None: ...

    def load_weights(self, weights: Weights) -> None:
        """Switch to these weights at once, also for the tasks in progress."""

    def sleep(self) -> None:
        """Free the device for the learner, until the next weights arrive."""

    @property
    def busy(self) -> bool: ...

    def advance(self) -> list[Group]:
        """Do a short slice of work, such as one decode step, and return the finished groups.

        Must call `heartbeat.beat()` whenever it makes progress, or the worker is treated as hung.
        """

    def pop_wait_times(self) -> dict[str, float]:
        """Return the seconds spent on `environment` and `reward` since the last call.

        The key `idle` says how many of those seconds were spent waiting for another process.
        """


class TokenScorer(Protocol):
    """A worker that computes a model's logprobs of tokens that it did not sample.

    It is a teacher's worker, or else the learner, which then holds any teacher itself.
    """

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """Return the groups with the logprobs in their payloads, and `needs_logprobs` unset."""


class Learner(Role, Protocol):
    """One rank of the learner. Its factory takes a `ProcessGroup` and a `Checkpoint` or None."""

    update_began: bool
    """False from `prepare` until the batch first changes a weight or the optimizer's state.

    If training fails while this is False, the previous step can still be saved.
    """

    def prepare(self, groups: Sequence[Group]) -> None:
        """Convert a batch into training input."""

    def train(self, lr: float) -> TrainResult:
        """Train on the prepared batch, and move to the next version."""

    def weights(
        self, dtype: torch.dtype, channels: Sequence[SideChannel] = (), *, force: bool = False
    ) -> Weights:
        """Return this rank's share of the current weights.

        Given `channels` to the rollout workers, the learner may deliver the tensors itself. With
        `force`, the result holds the tensors even if they have not changed.
        """

    def model_files(self, snapshot: SnapshotMemory | None) -> Iterator[WriteFiles]:
        """Yield this rank's share of the model's files, in parts.

        Given `snapshot`, a part holds copies of the tensors, and may be written by another thread
        while training goes on. Otherwise it must be written before the next is asked for.
        """

    def optimizer_files(self, snapshot: SnapshotMemory | None) -> Iterator[WriteFiles]:
        """Yield the optimizer's files, as `model_files` does."""


class Workload(Protocol):
    """A kind of training job: its workers, its tasks and its metrics. It lives in the driver."""

    groups_per_step: int
    replace_zero_variance: bool
    """Whether a group with no learning signal is replaced by another, and left out of the batch."""
    trains_on_samples: bool
    """If false, training tasks come with their results, and workers need weights only to evaluate.
    """
    sends_directly: bool
    """Whether the learner sends weights itself, and so needs side channels to the workers."""
    saves_hf_model: bool
    """Whether saving the model is timed as the phase `save_hf_model`."""
    blank_record: dict[str, Any]
    """Stands in for `Group.record` where a group ended before it was generated."""
    notes: list[str]
    env_vars: dict[str, str]
    """Environment variables that the workers need from the driver, such as access tokens."""

    def roles(self) -> list[RoleSpec]:
        """List the workers to start, each with its factory."""

    def sizes(self) -> ResourceEstimate: ...

    def fit_memory(self, shortfall: Shortfall) -> ResourceEstimate:
        """Choose the memory settings that the user left unset, before any worker starts."""

    def reduce_memory(self) -> str | None:
        """Make the next learners use less memory, and say how. Returns None if it cannot."""

    def identity(self) -> dict[str, str]:
        """Return the settings that must not change on resuming. Checkpoints store these keys."""

    def state(self) -> dict[str, Any]:
        """Return the workload's state for a checkpoint, as JSON."""

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned. An empty state starts a new run."""

    def saved_rollout(self, checkpoint: Path | None) -> RolloutWorker:
        """Create a rollout worker in this process, with a checkpoint's weights or the first."""

    def saved_scorer(self) -> TokenScorer:
        """Create what scores the tokens of an evaluation's groups, for the same weights."""

    def task(self, index: int) -> Task:
        """Return the run's `index`th task, which depends only on the config and on `state`."""

    def eval_tasks(self, workers: int) -> list[Task]:
        """Return the tasks of one evaluation, to be shared among this many workers."""

    def generation_tasks(self, prompts: Iterable[Any]) -> list[Task]:
        """Return a task for each prompt, whose group has a completion as its payload."""

    def call_envs(
        self, on_workers: OnWorkers, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        """Call a method of every training environment. A user's mistake raises `InputError`."""

    def check(self, group: Group) -> None:
        """Inspect a training group on arrival. Raises `RunError` if the run cannot learn."""

    def summarise(self, groups: Sequence[Group]) -> Metrics:
        """Take note of the groups that ended in a step, and return their metrics."""

    def speed(self, groups: Sequence[Group], seconds: float) -> Metrics: ...

    def summarise_eval(self, groups: Sequence[Group]) -> Metrics:
        """Return an evaluation's metrics. The groups are in the order of `eval_tasks`."""

    def answers(self, groups: Sequence[Group]) -> list[dict[str, Any]]:
        """Return the lines of the same evaluation's `evals/step-N.jsonl`, if it has such a file."""

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        """Pick samples of a step's groups to show in experiment trackers."""
