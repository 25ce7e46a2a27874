"""Every check before a run, ordered so that most mistakes are found before torch loads."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.checkpoint.manager import folder_of
from headrace.checkpoint.manifest import Checkpoint
from headrace.checkpoint.rundir import is_run
from headrace.checks import host
from headrace.checks.check import Check, Checklist, Name, plural
from headrace.checks.devices import check_devices
from headrace.checks.env_var_hints import current_shell
from headrace.checks.limits import check_limits
from headrace.config import Config
from headrace.config.metric_names import require_known_metrics
from headrace.diagnose.node_info import inspect_node
from headrace.preflight.plan import Plan
from headrace.preflight.ray_job import check_working_dir
from headrace.runtime.address import cluster_address, uses_other_ray
from headrace.runtime.cpus import cpu_limit
from headrace.runtime.launch import check_temp_folder, ray_session
from headrace.runtime.roles import ROLLOUT, plan_roles
from headrace.workloads import check_engine, check_job, worker_checks

if TYPE_CHECKING:
    from headrace.core.protocols import Workload


def check_machine() -> Checklist:
    """Check this machine for any Ray job, without a config."""
    node, checklist = inspect_node(ask_torch=True), Checklist()
    checklist.add(check_devices(node, None, current_shell()))
    checklist.add(host.gpu_memory(node, []))
    checklist.add([_cpus(), host.host_memory(node, {}), *host.shared_memory(node)])
    checklist.add([host.disk(Path.cwd()), check_temp_folder(), host.compiler(node, needed_by=None)])
    checklist.add([*check_limits(actors=1), *host.versions(node, [], [])])
    return checklist


def _cpus() -> Check:
    ours, all_ = cpu_limit(), os.cpu_count() or 1
    if ours >= all_:
        return Check("cpus", "ok", plural(ours, "CPU"))
    found = f"this job may use {ours} of {all_} CPUs. Headrace sizes its Ray by that"
    return Check("cpus", "ok", f"{found}; for your own, pass ray.init(num_cpus={ours})")


def _trackers(config: Config) -> Iterator[Check]:
    for name in config.metrics.trackers:
        if importlib.util.find_spec(name) is None:
            found = f"metrics.trackers names {name}, which is not installed"
            yield Check("versions", "fail", found, f"pip install {name}")


class Preflight:
    """A job's checks. Each stage adds to `checklist`, unless an earlier failure rules it out."""

    def __init__(self, config: Config, out: Path, stack: ExitStack, *, thorough: bool) -> None:
        """Run the checks that need no torch. `stack` holds the connection to a cluster."""
        self.checklist = checklist = Checklist(config.checks.skip)
        self.plan: Plan | None = None
        self._config, self._out = config, out
        self._changes: list[str] = []
        actors = 0 if uses_other_ray(config) else sum(role.count for role in plan_roles(config))
        checklist.add(check_limits(actors))
        checklist.require()  # the other checks would fail too, and blame the wrong thing
        with checklist.attempt("settings"):
            require_known_metrics(config)
        with checklist.attempt("placement"):
            if uses_other_ray(config):
                stack.enter_context(ray_session(cluster_address(config)))
            elif config.has_actors:
                checklist.add([check_temp_folder()])
            self.plan = Plan(config, thorough=thorough)
            checklist.add(self.plan.check_nodes())
            checklist.add(check_engine(config, self.plan.nodes_of(ROLLOUT)))
        checklist.add(_trackers(config))
        # `headrace doctor`, the thorough caller, is not told where the run would be.
        checklist.add(check_working_dir(config, None if thorough else out))
        self._load = check_job(config, checklist, thorough=thorough, resumes=is_run(out))
        if self.plan and not checklist.having("fail") and (on_worker := worker_checks(config)):
            for node, checks in self.plan.on_other_nodes(on_worker).items():
                checklist.add(check.on(node.name) for check in checks or [])

    def load(self, start: Checkpoint | None = None) -> "Workload | None":
        """Run the checks that need torch and the model's config, and return the workload.

        `start` is the checkpoint that the run resumes, or takes its first weights from.
        """
        if (workload := self._load(start)) is None:
            return None
        sizes, config = workload.sizes(), self._config
        if plan := self.plan:
            sizes = workload.fit_memory(lambda s: plan.shortfall(s.rollout, s.learner, s.teacher))
            self.checklist.add(plan.check_memory(sizes.rollout, sizes.learner, sizes.teacher))
        if sizes.note:
            self._changes.append(sizes.note)
            name: Name = "gpu_memory" if config.learner.gpus_per_worker else "host_memory"
            self.checklist.add([Check(name, "ok", sizes.note)])
        every = config.checkpoint.every or config.steps
        # The oldest checkpoint is deleted only after the newest is complete.
        at_once = min(config.checkpoint.keep + 1, -(-config.steps // every))
        at_once += config.checkpoint.keeps_best
        if folder := folder_of(config, self._out).local:
            self.checklist.add([host.disk(folder, sizes.weights, at_once * sizes.checkpoint)])
        return workload

    def notes(self) -> list[str]:
        warnings = [f"{check.found}; {check.fix}" for check in self.checklist.having("warn")]
        return self._changes + warnings


def examine(config: Config, out: Path, *, thorough: bool) -> Preflight:
    """Run every check without starting the job."""
    with ExitStack() as stack:
        preflight = Preflight(config, out, stack, thorough=thorough)
        preflight.load()
    return preflight
