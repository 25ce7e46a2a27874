"""Choosing a config's workload, and running its checks."""

import functools
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from headrace.analysis.profile import RunLayout
from headrace.checkpoint.manifest import Checkpoint
from headrace.checks.check import Check, Checklist
from headrace.config import Config
from headrace.config.remarks import remarks
from headrace.config.root import user_code
from headrace.diagnose.node_info import NodeInfo
from headrace.errors import InputError
from headrace.llm.rewards.rate_limit import DEFAULT_CONCURRENCY
from headrace.log import ignoring
from headrace.sandbox.code_upload import CodeBundle, clashing_imports, pack, unpacked
from headrace.text import release

if TYPE_CHECKING:
    from headrace.core.protocols import Workload

OLDEST = {
    "huggingface-hub": "1.31",
    "math-verify": "0.8",
    "peft": "0.18",
    "torch": "2.6",
    "transformers": "5.0",
}
"""What training needs beyond the package's own loose bounds, as in its extras."""


def check_job(
    config: Config, checklist: Checklist, *, thorough: bool = False, resumes: bool = False
) -> Callable[[Checkpoint | None], "Workload | None"]:
    """Run the workload's checks that need no torch, and return a function that builds the workload.

    That function imports torch, which takes seconds. It is given the checkpoint that the run starts
    from, and returns None if a check has failed.
    """
    checklist.add(Check("settings", "warn", *remark) for remark in remarks(config))
    usable = False
    with checklist.attempt("versions"):
        needed = ["torch"]
        if config.llm:
            needed += ["transformers", "huggingface-hub"]
        if config.llm and config.llm.lora_rank:
            needed.append("peft")
        if "math" in _rewards(config) and _version("math-verify"):
            needed.append("math-verify")  # an older one would score every answer 0
        require_versions(needed)
        usable = True
    if not usable:
        return lambda start: None
    for one, other in clashing_imports(pack(user_code(config))):
        found = f"{one} and {other} are imported by one name, so only one of them is loaded"
        checklist.add([Check("env" if config.gym else "reward", "warn", found, "rename one")])
    if gym := config.gym:
        from headrace.gym.envs.preflight import check_env

        env = check_env(config, gym, checklist)

        def gym_workload(start: Checkpoint | None) -> "Workload | None":
            from headrace.gym.workload import GymWorkload

            return GymWorkload(config, gym, env, start) if env else None

        return gym_workload

    from headrace.llm.preflight import check_inputs

    llm = config.llm
    assert llm is not None
    task = check_inputs(config, checklist, thorough=thorough, resumes=resumes)

    def llm_workload(start: Checkpoint | None) -> "Workload | None":
        from headrace.llm.workload import checked_workload

        return checked_workload(config, llm, task, checklist, start)

    return llm_workload


def module_to_preload(config: Config) -> str | None:
    """Return what the actors will spend seconds importing, if the driver has yet to as well.

    Actors in a placement group are left out, since the checks decide what that group holds.
    """
    llm, rollout = config.llm, config.rollout
    is_simple = llm and llm.engine == "native" and rollout.workers and not rollout.colocate
    is_slow = is_simple and config.learner.workers < 2 and "transformers" not in sys.modules
    return "headrace.llm.rollout.worker" if is_slow else None


def run_layout(config: Config, workload: "Workload", cores: float, max_workers: int) -> RunLayout:
    """Describe a run for the speed verdict."""
    rollout, llm, gym = config.rollout, config.llm, config.gym
    reward_processes = rollout.reward_processes if llm else 0
    if llm and ("judge" in _rewards(config) or llm.rate_limit.per_second):
        reward_processes = DEFAULT_CONCURRENCY  # the server sets the pace, and processes do not
    return RunLayout(
        steps=config.steps,
        groups_per_step=workload.groups_per_step,
        max_staleness=rollout.max_staleness,
        drop_stale=rollout.on_stale == "drop",
        sample_full_batch=workload.replace_zero_variance,
        workers=rollout.workers,
        remote_learner=config.learner.workers > 0,
        colocate=rollout.colocate,
        splits_batch=gym is not None,
        reward_processes=reward_processes,
        epochs=gym.epochs if gym else 1,
        eval_every=config.eval.every,
        checkpoint_every=config.checkpoint.every,
        cores=cores,
        most_workers=max_workers,
        rollout_on_gpu=rollout.gpus_per_worker > 0,
        draws_by_difficulty=bool(llm and llm.draw_by_difficulty),
        teachers=config.teacher.workers,
        trains_on_samples=workload.trains_on_samples,
    )


def _rewards(config: Config) -> list[object]:
    return [reward for source in config.llm_sources.values() for reward in source.rewards]


def check_engine(config: Config, nodes: list[NodeInfo]) -> Iterator[Check]:
    if config.llm and config.llm.engine == "vllm" and config.generates:
        from headrace.llm.engines.vllm.preflight import check_node

        for node in nodes:
            yield from check_node(node)


def workload_of(config: Config, start: Checkpoint | None = None) -> "Workload":
    checklist = Checklist(config.checks.skip)
    load = check_job(config, checklist, resumes=bool(start and start.resumes))
    checklist.require()
    workload = load(start)
    checklist.require()
    assert workload is not None
    return workload


def worker_checks(config: Config) -> Callable[[], list[Check]] | None:
    """Return the checks that other nodes run on the user's code, or None if no actor uses it."""
    if config.rollout.workers or config.evaluators:
        with ignoring(Exception, because="starting the workers will say what cannot be pickled"):
            pickled = cloudpickle.dumps(_without_rows(config))
            code = pack(user_code(config))
            return functools.partial(_check_on_node, pickled, code, _registered_ids(config))
    return None


def _without_rows(config: Config) -> Config:
    """Rows that were given in Python may be large, and only the driver reads them."""
    sets = dict.fromkeys(config.eval.sources, "unused") or None
    changes = {"eval": config.eval.model_copy(update={"data": sets})}
    return config.model_copy(update=changes | {"llm": config.llm and config.llm.without_rows()})


def _registered_ids(config: Config) -> dict[str, bytes]:
    if not config.gym:
        return {}
    from headrace.gym.envs.registry import pickled_registry

    return pickled_registry()


def _check_on_node(pickled: bytes, code: CodeBundle, ids: dict[str, bytes]) -> list[Check]:
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder, unpacked(code, Path(folder)):
        if ids:
            from headrace.gym.envs.registry import register_missing

            register_missing(ids)
        return _check_user_code(pickle.loads(pickled))


def _check_user_code(config: Config) -> list[Check]:
    checklist = Checklist(config.checks.skip)
    if config.gym:
        from headrace.gym.envs.preflight import check_env

        check_env(config, config.gym, checklist)
    elif config.llm:
        from headrace.llm.preflight import check_on_worker

        check_on_worker(config, config.llm, checklist)
    return checklist.checks


def require_versions(packages: Iterable[str], *, by: str = "training") -> None:
    """Refuse, all at once, those of these packages that are older than in `OLDEST`."""
    found = {name: _version(name) for name in packages}
    old = [name for name, has in found.items() if not has or release(has) < release(OLDEST[name])]
    if old:
        needs = ", ".join(f"{name}>={OLDEST[name]} (found {found[name] or 'none'})" for name in old)
        wanted = " ".join(f"'{name}>={OLDEST[name]}'" for name in old)
        raise InputError(f"{by} needs {needs}; run pip install {wanted}")


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
