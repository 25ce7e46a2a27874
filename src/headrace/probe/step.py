"""Measuring the time and the memory of a training step, for either workload."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from headrace.config import Config
from headrace.core import clock
from headrace.core.protocols import RolloutWorker
from headrace.core.types import Group, ResourceEstimate, Task
from headrace.diagnose.probes import size
from headrace.probe.report import ProbeReport, duration

_POLL_S = 0.02


@dataclass(frozen=True)
class PartOfStep:
    """The seconds that a step spends on its rollouts, or on its update."""

    seconds: float
    basis: str = "measured"
    """How the figure was obtained. It opens with "measured" or "estimated"."""


@dataclass
class PeakMemory:
    """The most bytes that this process held during a block."""

    host: int = 0
    gpu: int = 0


@contextmanager
def peak_memory() -> Iterator[PeakMemory]:
    """Measure the block. A thread polls the host's memory while it runs."""
    peak, process, ended = PeakMemory(), psutil.Process(), threading.Event()

    def poll() -> None:
        peak.host = process.memory_info().rss
        while not ended.wait(_POLL_S):
            peak.host = max(peak.host, process.memory_info().rss)

    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    (thread := threading.Thread(target=poll, daemon=True)).start()
    try:
        yield peak
    finally:
        ended.set()
        thread.join()
    peak.gpu = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0


def run_until(rollout: RolloutWorker, tasks: dict[int, Task], deadline: float) -> list[Group]:
    """Return the groups that finish by the deadline, in the tasks' order, and cancel the rest."""
    groups: list[Group] = []
    rollout.submit(tasks)
    while rollout.busy and clock.now() < deadline:
        groups += rollout.advance()
    rollout.cancel(list(tasks))
    return sorted(groups, key=lambda group: group.id)


def report_step(
    report: ProbeReport,
    config: Config,
    rollouts: PartOfStep,
    update: PartOfStep | None,
    peak: PeakMemory | None,
    sizes: ResourceEstimate,
) -> None:
    """Add a step's time and memory, and the time of the whole run."""
    seconds = rollouts.seconds + (update.seconds if update else 0)
    parts = {"rollouts": rollouts, **({"update": update} if update else {})}
    lines = [
        f"{duration(part.seconds)} for the {name} ({part.basis})" for name, part in parts.items()
    ]
    report.add(
        "a step",
        "\n".join([f"{duration(seconds)} in one process on this machine:", *lines]),
        step={"seconds": seconds, **{name: vars(part) for name, part in parts.items()}},
    )
    roles = {"learner": sizes.learner, "rollout": sizes.rollout}
    lines = [f"{_bytes(peak.host, peak.gpu)} at the peak of the update (measured)"] if peak else []
    lines += [
        f"{_bytes(role.host, role.gpu)} for a {name} worker, as the job is laid out (estimated)"
        for name, role in roles.items()
    ]
    estimated = {name: {"host": role.host, "gpu": role.gpu} for name, role in roles.items()}
    memory = {"measured": peak and vars(peak), "estimated": estimated}
    report.add("memory", "\n".join(lines), memory=memory)
    report.add(
        "the run",
        f"about {duration(config.steps * seconds)} for {config.steps:,} such steps, "
        "without evaluations and checkpoints",
        run_seconds=config.steps * seconds,
    )


def _bytes(host: int, gpu: int) -> str:
    return f"{size(gpu)} on the GPU and {size(host)} on the host" if gpu else size(host)
