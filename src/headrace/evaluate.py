"""`headrace eval`: evaluating a checkpoint, or a config's initial weights, in this process."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import Progress

from headrace.analysis.answers import NOT_COMPARABLE, accuracy_change, answers_file, write_answers
from headrace.analysis.videos import video_file, video_in, write_video
from headrace.checkpoint import rundir
from headrace.checkpoint.manifest import (
    MANIFEST,
    SETTINGS,
    Checkpoint,
    find_checkpoint,
    named_in_settings,
)
from headrace.checkpoint.resume import initial_checkpoint, require_same_meaning
from headrace.checkpoint.storage import StoragePath
from headrace.checkpoint.warm_start import with_warm_start
from headrace.config import Config
from headrace.config.mix import is_mix
from headrace.config.root import resolved
from headrace.config.section import REASONING_GYM
from headrace.config.sources import Sources
from headrace.core.types import Group, Metrics, Task
from headrace.diagnose.diagnosis import diagnose
from headrace.diagnose.exceptions import event_of
from headrace.diagnose.failure import RunError
from headrace.diagnose.redact import redact
from headrace.errors import InputError, nearest
from headrace.llm.export import for_scoring
from headrace.recipes import recipes
from headrace.telemetry.jsonl import finite
from headrace.watchdog import heartbeat
from headrace.watchdog.postmortem import ON_THIS_NODE, with_notes
from headrace.workloads import workload_of

if TYPE_CHECKING:
    from headrace.core.protocols import RolloutWorker, Workload

# These may hold a secret or name a variable, which an evaluation should not need.
_NO_STORAGE = ["checkpoint={}", "cluster={}"]
_ON_A_CPU = ["rollout.gpus_per_worker=0", "rollout.colocate=false"]
# What only training uses may be missing now, or may have been a Python object.
_NO_TRAINING = ["llm.data=unused", "llm.advantage=grpo", "llm.loss=ppo", "llm.old_logprobs=sampler"]
_BUILT_IN_ENGINE = ["llm.engine=native", "llm.engine_args={}"]


def score(
    path: str | os.PathLike[str], overrides: Iterable[str], out: Path | None = None
) -> tuple[StoragePath | None, Metrics]:
    """Evaluate a run, a checkpoint, a recipe or a config file, and save the results in `out`.

    Returns the checkpoint that was evaluated, or None for untrained weights, and the metrics.
    """
    saved = None if _names_a_config(os.fspath(path)) else find_checkpoint(path)
    step = saved.step if saved else 0
    if out:
        _require_unused(out, step)
    with ExitStack() as stack:
        folder = stack.enter_context(saved.opened()) if saved else None
        config = _config(folder / SETTINGS if folder else path, list(overrides), bool(saved))
        config = config if saved else with_warm_start(config)[0]
        if initial := None if saved else initial_checkpoint(config):
            folder = stack.enter_context(initial.opened())
        if config.llm:
            stack.enter_context(for_scoring(config, config.llm, folder))
        # A run's data is read as a resume would read it.
        start = replace(saved, resumes=True) if saved else initial if config.gym else None
        if config.eval.video and not out:
            note("to record the video, add --out DIR")
            config.eval.video = False
        workload = workload_of(config, start)
        if initial:
            require_same_meaning(initial, workload.identity())
        for message in workload.notes:
            note(message)
        # The tasks are shared out as in the run, since that decides Gymnasium's seeds.
        tasks = workload.eval_tasks(config.evaluators or config.rollout.workers or 1)
        groups = _evaluated(workload, folder, tasks)
    metrics, answers = workload.summarise_eval(groups), workload.answers(groups)
    if saved and step and answers and (first := _first_answers(path, saved)):
        metrics |= (change := accuracy_change(first, answers, config.set_names))
        if not change:
            note(NOT_COMPARABLE)
    metrics = {"eval/version": step, **metrics}
    if out:
        _save(out, step, metrics, answers, video_in(groups))
    return source.folder if (source := saved or initial) else None, metrics


def _evaluated(workload: "Workload", folder: Path | None, tasks: list[Task]) -> list[Group]:
    """Return the tasks' groups. The engine is closed before a model loads to score their tokens."""
    needed = [task for task in tasks if not task.result]
    sampled = iter(run_tasks(partial(workload.saved_rollout, folder), needed) if needed else [])
    groups = [task.result or next(sampled) for task in tasks]
    if not (unscored := [group for group in groups if group.needs_logprobs]):
        return groups
    with diagnosed():
        scored = iter(workload.saved_scorer().score(unscored))
    return [next(scored) if group.needs_logprobs else group for group in groups]


def run_tasks(start: Callable[[], "RolloutWorker"], tasks: Sequence[Task]) -> list[Group]:
    """Start a rollout worker in this process, and return the tasks' groups, in their order."""
    with diagnosed(), closing(start()) as rollout:
        rollout.submit(dict(enumerate(tasks)))
        bar = Progress(
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        with bar:
            groups = list(bar.track(_finished(rollout), len(tasks), description="evaluating"))
    return sorted(groups, key=lambda group: group.id)


@contextmanager
def diagnosed() -> Iterator[None]:
    """Turn an unexpected error into a `RunError`, with its cause and its fix."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        failure = diagnose([], ON_THIS_NODE, event_of(error))
        raise RunError(with_notes(failure, error, heartbeat.last_context())) from error


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available() or torch.backends.mps.is_available()


def _finished(rollout: "RolloutWorker") -> Iterator[Group]:
    while rollout.busy:
        yield from rollout.advance()


def metrics_file(out: Path, step: int) -> Path:
    return out / f"metrics-step-{step}.json"


def _names_a_config(source: str) -> bool:
    """A run or a checkpoint takes precedence over a recipe of the same name."""
    path = Path(source).expanduser()
    if path.is_dir():
        return source in recipes() and not (rundir.is_run(path) or (path / MANIFEST).exists())
    is_recipe = path.name == source and nearest(source, recipes(), 0.8)  # or a misspelt one
    return path.suffix == ".toml" or path.is_file() or bool(is_recipe)


def _config(source: str | os.PathLike[str], overrides: list[str], is_saved: bool) -> Config:
    """Load the settings for one process, without those that only training needs."""
    given = Sources(source, Config)
    changes = [*_NO_STORAGE, *_ON_A_CPU, *(_NO_TRAINING if given.value("llm") else [])]
    for override in overrides:
        given.override(override)
    if given.value("eval.holdout") and any(o.startswith("eval.data") for o in overrides):
        changes.append("eval.holdout=0")
    # Without `eval.holdout` it is not read, but it may choose the rewards.
    data = given.value("llm.data")
    if given.value("eval.holdout") or is_mix(data) or str(data).startswith(REASONING_GYM):
        changes = [change for change in changes if change != "llm.data=unused"]
    given = Sources(source, Config)
    has_gpus = given.value("rollout.gpus_per_worker")
    if given.value("llm") and (has_gpus or given.value("llm.engine") == "vllm"):
        changes += _BUILT_IN_ENGINE
    if not is_saved and (initial := given.value("checkpoint.init_from")):
        changes.append(f"checkpoint.init_from={initial}")
    config = resolved(Config.load(source, [*changes, *overrides]))
    if config.llm and not config.held_out_sources:
        raise InputError("there are no held-out rows to evaluate; add eval.data=FILE")
    if config.llm and config.llm.teacher and not _needs_the_teacher(config):
        config.llm = config.llm.model_copy(update={"algorithm": "grpo", "teacher": None})
    if config.llm and config.llm.algorithm != "grpo":  # so a model may score the held-out tokens
        on_gpu = (config.learner.gpus_per_worker or config.teacher.gpus_per_worker) and has_gpu()
        config.learner.workers = 0
        config.learner.gpus_per_worker = config.teacher.gpus_per_worker = int(bool(on_gpu))
    if config.llm and has_gpus and not any("rollout.gpus_per_worker" in o for o in overrides):
        if has_gpu():
            config.rollout.gpus_per_worker = 1
        else:
            note("the settings ask for a GPU, and there is none here, so this runs on the CPU")
    return config


def _needs_the_teacher(config: Config) -> bool:
    """It scores only what is sampled as in training, and may have been deleted since."""
    return any(
        config.eval.temperature_for(llm) == llm.temperature or not llm.is_scored
        for llm in config.llm_sources.values()
    )


def _first_answers(path: str | os.PathLike[str], saved: Checkpoint) -> Path | None:
    """Find the answers of step 0 of the run that saved a checkpoint."""
    runs = [Path(path).expanduser()]
    if (local := saved.folder.local) and local.resolve().parent.name == "checkpoints":
        runs.append(local.resolve().parents[1])
    if origin := saved.manifest.get("run"):  # another run may have taken that directory since
        here = StoragePath(str(local.absolute())) if local else saved.folder
        if any(f / f"step-{saved.step}" == here for f in named_in_settings(StoragePath(origin))):
            runs.append(Path(origin))
    return next((file for run in runs if (file := answers_file(run, 0)).is_file()), None)


def _require_unused(out: Path, step: int) -> None:
    """Refuse a folder in which the results cannot be saved, before any time is spent on them."""
    if rundir.is_run(out):
        raise InputError(f"{out} is a run, which has its own evaluations; choose another --out")
    for path in (answers_file(out, step), video_file(out, step), metrics_file(out, step)):
        if path.exists():
            raise InputError(f"{path} already exists; delete it, or choose another --out")
    existing = next(folder for folder in (out, *out.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{existing} is not a folder that you can write to; choose another --out")


def _save(
    out: Path, step: int, metrics: Metrics, answers: list[dict[str, Any]], video: bytes | None
) -> None:
    _require_unused(out, step)  # another evaluation may have ended meanwhile
    try:
        out.mkdir(parents=True, exist_ok=True)
        if answers:
            write_answers(answers_file(out, step), answers)
        if video:
            write_video(video_file(out, step), video)
        metrics_file(out, step).write_text(json.dumps(finite(metrics), indent=2) + "\n", "utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None


def note(message: str) -> None:
    print(f"note: {redact(message)}", file=sys.stderr)
