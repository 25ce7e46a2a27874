"""The settings under which a job runs in this process, on this machine's devices."""

from typing import Any

from headrace.checks.check import plural
from headrace.checks.devices import usable_count
from headrace.config import Config
from headrace.config.rollout import RolloutConfig
from headrace.config.root import changed
from headrace.diagnose.node_info import inspect_node
from headrace.llm.engines.vllm.arguments import gpu_fraction
from headrace.runtime.roles import plan_roles
from headrace.workloads import check_engine

_CALL_TIMEOUT_S = 30
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


def in_this_process(job: Config) -> tuple[Config, list[str]]:
    """Return the settings to probe with, and a note on each difference that affects the figures."""
    rollout, learner, notes = job.rollout, job.learner, []
    changes: dict[str, Any] = {
        "rollout.workers": 0,
        "rollout.colocate": False,
        "rollout.reward_processes": max(rollout.reward_processes, 1),
        "learner.workers": 0,
        "teacher.workers": 0,
        "teacher.gpus_per_worker": 0,
    }
    if rollout.call_timeout_s == RolloutConfig().call_timeout_s:  # longer than a whole probe
        changes["rollout.call_timeout_s"] = _CALL_TIMEOUT_S
    wanted = sum(role.reserved_gpus * max(role.count, 1) for role in plan_roles(job))
    node = inspect_node(ask_torch=wanted > 0)
    gpus = usable_count(node)
    engine_gpus = rollout.gpus_per_worker if rollout.gpus_per_worker <= gpus else min(gpus, 1)
    if job.llm and job.llm.engine == "vllm":
        lacking = [check.found for check in check_engine(job, [node]) if check.status == "fail"]
        if lacking or (rollout.gpus_per_worker and not gpus):
            changes |= {"llm.engine": "native", "llm.engine_args": {}}
            engine_gpus = min(engine_gpus, 1)
            why = lacking[0] if lacking else "there is no GPU for it"
            notes.append(f"the built-in engine sampled in place of vLLM: {why}")
        elif engine_gpus:
            is_smaller = engine_gpus < rollout.gpus_per_worker
            changes |= {f"llm.engine_args.{size}": None for size in _PARALLEL_SIZES if is_smaller}
            if not job.checkpoint.init_from:  # only then is no learner beside it on the GPU
                changes["llm.engine_args.gpu_memory_utilization"] = gpu_fraction(job, job.llm)
    changes["rollout.gpus_per_worker"] = engine_gpus
    changes["learner.gpus_per_worker"] = min(learner.gpus_per_worker, gpus)
    if wanted > (used := max(engine_gpus, min(learner.gpus_per_worker, gpus))):
        notes.append(
            f"the job is laid out for {plural(wanted, 'GPU')}, and this machine has "
            f"{gpus or 'none'}; it was probed on {plural(used, 'GPU') if used else 'the CPU'}, "
            "so the times here are not those of the job's own hardware"
        )
    elif max(rollout.workers, learner.workers) > 1:
        notes.append("the job has several workers; the times here are those of one process")
    return changed(job, changes), notes
