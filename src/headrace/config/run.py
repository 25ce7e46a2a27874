"""The small sections that apply to any run: checkpoints, metrics, cluster, deadlines, checks."""

from typing import Annotated, Literal

from pydantic import Field

from headrace.checks.check import Name
from headrace.config.section import Location, Names, Section, Text


class CheckpointConfig(Section):
    """`[checkpoint]`: when and where checkpoints are saved."""

    every: int = Field(10, ge=0)
    """The number of steps between checkpoints. With 0, only the final checkpoint is saved."""
    every_minutes: float = Field(0, ge=0)
    """A step that ends this many minutes after the last checkpoint is also saved. With 0, only
    `checkpoint.every` counts.
    """
    keep: int = Field(2, ge=1)
    """How many of the newest checkpoints are kept."""
    keep_best: bool = False
    """If true, the step with the best evaluation is also saved and kept."""
    best_metric: Text | None = None
    """The evaluation metric whose highest value is best, such as `eval/accuracy`, or a held-out
    loss, whose lowest is. Setting it implies `keep_best`. If unset, it is `eval/accuracy` where the
    rewards give `correct`, otherwise `eval/reward_mean`, and with no reward `eval/loss`.
    """
    dir: Location | None = None
    """A folder or an fsspec URL for the checkpoints, which no other run may use. If unset, it is
    `checkpoints` in the run directory.
    """
    init_from: Location | None = None
    """A checkpoint whose weights this run starts from. A run directory means its newest checkpoint.
    """

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.best_metric is not None


class MetricsConfig(Section):
    """`[metrics]`: where metrics are sent, besides the run directory."""

    trackers: Annotated[list[Literal["wandb", "tensorboard"]], Names] = Field(default_factory=list)
    """The experiment trackers to log to: `wandb`, `tensorboard` or both. Each needs Headrace's
    extra of the same name.
    """
    prefix: str = Field("headrace", pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")
    """The prefix of the names of the Prometheus series. Ray puts its own `ray_` before it."""


class ClusterConfig(Section):
    """`[cluster]`: which Ray the workers run on."""

    address: str | None = Field(None, min_length=1)
    """The Ray cluster to join: `auto` or `host:port`. With `local`, Headrace starts Ray on this
    machine. If unset, it follows `RAY_ADDRESS`, and otherwise means `local`. A Ray that your
    program has started is always used.
    """
    start_timeout_s: float | None = Field(None, gt=0)
    """How many seconds to wait for Ray to find resources for an actor, counted from that actor's
    creation. If unset, it is 1800 on a cluster that the run has joined, where a node may have to
    boot first, and otherwise 120.
    """


class DeadlinesConfig(Section):
    """`[deadlines]`: how long a process may go without progress before it counts as hung."""

    warn_s: float = Field(60, gt=0)
    """After this many seconds without progress, a warning shows where the process is stuck. The
    warning comes no later than halfway to the deadline.
    """
    start_s: float = Field(900, gt=0)
    """How many seconds a worker may go without progress while it loads or closes. Reading or
    writing data counts as progress.
    """
    rollout_s: float = Field(600, gt=0)
    """How many seconds generation may go without progress. Each token counts as progress."""
    train_s: float = Field(600, gt=0)
    """How many seconds training may go without progress. Each layer's forward or backward pass
    counts as progress.
    """
    sync_s: float = Field(600, gt=0)
    """How many seconds a weight sync may go without progress. Each tensor that is sent or received
    counts as progress.
    """
    checkpoint_s: float = Field(900, gt=0)
    """How many seconds saving a checkpoint may go without progress. Writing data counts as
    progress.
    """


class ChecksConfig(Section):
    """`[checks]`: the checks that are made before a run starts."""

    skip: Annotated[list[Name], Names] = Field(default_factory=list)
    """The checks to leave out, by the names that `headrace doctor` prints."""
