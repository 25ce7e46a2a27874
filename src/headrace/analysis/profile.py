"""A summary of how a run spent its time, built from its events, live or from `events.jsonl`."""

from collections import defaultdict, deque
from dataclasses import dataclass, field, fields
from typing import Any

from headrace.telemetry.events import Phase, Record

_GROUPS_KEPT = 2000
_STEPS_KEPT = 200
_FIRST_STEPS_KEPT = 12
_WARM_UP_PAUSES = 3
_PAUSES: dict[str, str] = {
    Phase.EVAL: "eval",
    Phase.SAVE_CHECKPOINTS: "save",
    Phase.SAVE_HF_MODEL: "save",
}


@dataclass(frozen=True)
class RunLayout:
    """The settings and the hardware of a run, as far as they affect its speed.

    It is stored as `shape` in the `start` event, so its fields must keep their names.
    """

    steps: int
    groups_per_step: int
    max_staleness: int = 0
    drop_stale: bool = False
    sample_full_batch: bool = False
    workers: int = 1
    """The number of rollout actors. With 0, one worker runs in the driver."""
    remote_learner: bool = False
    colocate: bool = False
    splits_batch: bool = False
    """True if each worker makes one group of a step's batch, as in a Gymnasium run.

    Otherwise each worker generates many groups at once.
    """
    reward_processes: int = 0
    epochs: int = 1
    eval_every: int = 0
    checkpoint_every: int = 0
    cores: float = 1
    most_workers: int = 1
    """The most rollout workers that the GPUs and the memory have room for."""
    rollout_on_gpu: bool = False
    draws_by_difficulty: bool = False
    teachers: int = 0
    """The number of the teacher's own actors. With 0, any teacher shares the learner's."""
    trains_on_samples: bool = True

    @property
    def overlaps(self) -> bool:
        """Whether generation continues while the learner trains."""
        return self.max_staleness > 0 and (self.workers > 0 or self.remote_learner)


@dataclass(frozen=True)
class Cost:
    """The time that one group took.

    It is stored as `cost` in a `span` event, so its fields must keep their names.
    """

    own: float
    """The group's share of its worker's time, in seconds."""
    latency: float
    """The seconds for which the group was being generated, alongside any others."""
    tokens: int = 0
    """The length of the group's longest completion."""
    rewards: tuple[float, ...] = ()
    """The seconds of each call that ran in a reward process."""
    reward_cpu: float = 0
    process_start: float = 0
    """The CPU seconds that one reward process takes to start."""
    outcome: str = "GRADIENT"
    agent_seconds: float = 0
    """The mean seconds that an episode spent in its agent's own code, with no request open."""
    model_seconds: float = 0
    """The mean seconds that an episode's agent spent waiting for the model."""
    env_seconds: float = 0
    """The mean seconds that an episode waited for an environment that serves many at once."""
    max_open: int = 0
    """The most groups that its worker can have open at once, or 0 if there is no limit."""
    needs_processes: bool = False
    """Whether each episode needs a process, so that `max_open` grows with the reward processes."""
    source: str = ""
    """The source of its row, in a mix."""


@dataclass
class Pauses:
    """The durations of a run's evaluations, or of its saves.

    The first few are kept apart, because they also load code and touch new memory.
    """

    count: int = 0
    total: float = 0
    first: list[float] = field(default_factory=list)
    step: int = -1

    def add(self, step: int, seconds: float) -> None:
        """Add a span. The spans of one step count as one pause, since a save has several."""
        self.count += step != self.step
        self.step, self.total = step, self.total + seconds
        if self.count <= _WARM_UP_PAUSES:
            self.first += [0] * (self.count - len(self.first))
            self.first[-1] += seconds

    @property
    def usual(self) -> float:
        """The seconds that a pause takes after the warm-up."""
        if later := self.count - len(self.first):
            return (self.total - sum(self.first)) / later
        return self.first[-1] if self.first else 0

    def warm_up(self, count: int) -> float:
        """Return the extra seconds that the first pauses take, in a run with `count` of them."""
        return sum(seconds - self.usual for seconds in self.first[:count])


class Profile:
    """The timings that the speed verdict needs, in memory that does not grow with the run.

    One thread may add records while another reads, so a reader copies a collection before
    iterating.
    """

    def __init__(self) -> None:
        self.next_layout: RunLayout | None = None
        """The settings of a run that has started or resumed. They apply from the next `begin`."""
        self.begin()

    def begin(self) -> None:
        """Forget all timings, since a run may have other settings after a restart or a resume."""
        self.layout = self.next_layout
        self.groups: deque[Cost] = deque(maxlen=_GROUPS_KEPT)
        self.steps: dict[int, defaultdict[str, float]] = {}
        """For the first and the latest steps, the seconds of each phase and its `<phase>_cpu`."""
        self.trained = 0
        """The number of steps trained."""
        self.pauses = {"eval": Pauses(), "save": Pauses()}
        self._usage: dict[tuple[str, float | None], Record] = {}
        """The latest `account` event of each worker process."""

    def add(self, record: Record) -> None:
        """Add a record of `events.jsonl`."""
        kind = record.get("type")
        if kind == "start":
            self.next_layout = _from_record(RunLayout, record["shape"])
        elif kind == "begin":
            self.begin()
        elif kind == "account":
            self.add_usage(record["role"], record)
        elif kind == "span" and "cost" in record:
            self.groups.append(_from_record(Cost, record["cost"]))
        elif kind == "span" and record["role"] == "learner":
            self.add_phase(record["name"], record["step"], record["seconds"], record.get("cpu", 0))

    def add_phase(self, name: str, step: int, seconds: float, cpu: float) -> None:
        """Add one span of the learner's time."""
        if name in _PAUSES:
            self.pauses[_PAUSES[name]].add(step, seconds)
            return
        self.trained += name == Phase.RUN_TRAINING
        if step not in self.steps:
            if len(self.steps) >= _FIRST_STEPS_KEPT + _STEPS_KEPT:
                self.steps.pop(step - _STEPS_KEPT, None)
            self.steps[step] = defaultdict(float)
        self.steps[step][name] += seconds
        self.steps[step][f"{name}_cpu"] += cpu

    def add_usage(self, role: str, usage: Record) -> None:
        """Record a worker's running totals. A worker that replaces it has another `since`."""
        self._usage[role, usage.get("since")] = usage

    def seconds(self, role: str) -> defaultdict[str, float]:
        """Return the seconds in each state: the learner's, or the mean over the rollout workers."""
        usages = [(name, u) for (name, _), u in list(self._usage.items()) if name.startswith(role)]
        workers = len({name for name, _ in usages})
        mean: defaultdict[str, float] = defaultdict(float)
        for _, usage in usages:
            for state, seconds in usage["states"].items():
                mean[state] += seconds / workers
        return mean

    def worker_cores(self) -> float:
        """Return how many cores one rollout worker uses while it is working."""
        usages = [u for (name, _), u in list(self._usage.items()) if name.startswith("rollout")]
        busy = sum(usage["work_seconds"] for usage in usages)
        return float(sum(usage["work_cpu"] for usage in usages) / busy) if busy else 1.0

    @property
    def keep_rate(self) -> float:
        """The share of recent groups that were trained on, and not filtered out."""
        groups = list(self.groups)
        if not (groups and self.layout and self.layout.sample_full_batch):
            return 1
        return sum(group.outcome == "GRADIENT" for group in groups) / len(groups)


def _from_record(cls: Any, record: Record) -> Any:
    """Build a dataclass from a record, ignoring the keys that a newer Headrace may have added."""
    return cls(**{f.name: record[f.name] for f in fields(cls) if f.name in record})
