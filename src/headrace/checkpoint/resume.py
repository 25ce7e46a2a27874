"""Choosing the checkpoint that a run starts from, and rolling the run's logs back to it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.analysis.answers import EVALS, answered_steps, answers_file
from headrace.analysis.videos import VIDEOS, filmed_steps, video_file
from headrace.checkpoint.manager import CheckpointManager
from headrace.checkpoint.manifest import Checkpoint, find_checkpoint, named_in_settings, steps_in
from headrace.checkpoint.rundir import RunDirectory, next_file
from headrace.checkpoint.storage import StoragePath, storage_errors
from headrace.config import Config
from headrace.core.schedule import ScheduleState
from headrace.diagnose.redact import redact
from headrace.errors import InputError
from headrace.telemetry.jsonl import read_jsonl

_LATER_STATE = ".state"


def starting_points(
    config: Config, out: Path, checkpoints: CheckpointManager, *, resume: bool
) -> tuple[Checkpoint | None, Checkpoint | None]:
    """Return the checkpoint to resume from, or else the one to take the first weights from."""
    if not resume:
        checkpoints.require_none()
    checkpoints.check_owner()
    if resume:
        if saved := checkpoints.newest():
            return _with_later_state(saved, out), None
        _require_same_folder(out, checkpoints.folder)
    return None, initial_checkpoint(config)


def save_later_state(directory: RunDirectory, step: int, state: dict[str, Any]) -> None:
    """Keep a workload's state that changed between two steps, perhaps after that step was saved."""
    directory.require()
    directory.replace(_LATER_STATE, json.dumps({"step": step, "workload": state}) + "\n")


def _with_later_state(saved: Checkpoint, out: Path) -> Checkpoint:
    later = _later_state(out, saved.step)
    return replace(saved, manifest=saved.manifest | later) if later else saved


def _later_state(out: Path, step: int) -> dict[str, Any] | None:
    return next((line for line in read_jsonl(out / _LATER_STATE) if line.get("step") == step), None)


def initial_checkpoint(config: Config) -> Checkpoint | None:
    """Return the checkpoint that `checkpoint.init_from` names, if it is set."""
    if not (source := config.checkpoint.init_from):
        return None
    if (initial := find_checkpoint(source)).is_llm != bool(config.llm):
        raise InputError(f"checkpoint.init_from: {initial.folder} is of the other workload")
    return initial


def require_same_task(saved: Checkpoint, identity: dict[str, str]) -> None:
    before = ({"llm.algorithm": "grpo"} if saved.is_llm else {}) | saved.manifest["identity"]
    if changed := [name for name in before if before[name] != identity.get(name)]:
        name = changed[0]
        raise InputError(
            f"cannot resume: {name} has changed, from {redact(before[name])} to "
            f"{identity.get(name, 'nothing')}. Put it back, or start a new run from these weights "
            f"with checkpoint.init_from={saved.folder}"
        )


def require_same_meaning(initial: Checkpoint, identity: dict[str, str]) -> None:
    """Refuse settings under which initial weights of the right shape would compute differently."""
    before = initial.manifest["identity"]
    names = ["gym.activation"]
    if "0" not in (before.get("llm.lora_rank"), identity.get("llm.lora_rank")):
        names.append("llm.lora_alpha")
    for name in names:
        if before.get(name) != identity.get(name):
            raise InputError(
                f"checkpoint.init_from: {initial.folder} was trained with {name}={before[name]}, "
                f"and would act differently with {identity[name]}; set that too"
            )


def _require_same_folder(out: Path, folder: StoragePath) -> None:
    """Refuse to start from scratch if the run saved its checkpoints somewhere else."""
    for before in [
        *named_in_settings(StoragePath(str(out))),
        StoragePath(str(out / "checkpoints")),
    ]:
        with storage_errors(before):
            if before != folder and steps_in(before):
                raise InputError(
                    f"cannot resume: this run's checkpoints are in {before}, and not in {folder}; "
                    "set checkpoint.dir to that, or move them"
                )


def position_of(saved: Checkpoint | None) -> ScheduleState:
    if saved is None:
        return ScheduleState()
    tasks = saved.manifest["tasks"]
    return ScheduleState(saved.step, tasks["next"], tuple(tasks["open"]))


def roll_back(out: Path, saved: Checkpoint | None) -> None:
    """Make the logs hold each step up to the checkpoint's once, and no later step."""
    step = saved.step if saved and saved.step else -1
    for path in (out / "groups.jsonl", out / "metrics.jsonl"):
        # The old logs are kept, in case the checkpoints are only out of reach.
        if saved is None and path.exists() and path.stat().st_size:
            path.rename(next_file(out / "logs", path.stem, path.suffix))
    for name, steps, path_of in (
        (EVALS, answered_steps, answers_file),
        (VIDEOS, filmed_steps, video_file),
    ):
        if saved is None and steps(out):
            (out / name).rename(next_file(out / "logs", name, ""))
        for later in steps(out):
            if later > (saved.step if saved else -1):
                path_of(out, later).unlink()
    if not (saved and _later_state(out, saved.step)):
        (out / _LATER_STATE).unlink(missing_ok=True)
    _truncate(out / "groups.jsonl", step)
    last = _truncate(out / "metrics.jsonl", step)
    # A step's line is written after its checkpoint, which therefore holds a copy.
    with (out / "metrics.jsonl").open("a", encoding="utf-8") as file:
        for line in saved.manifest["metrics"] if saved else []:
            if last < line["step"] <= step:
                file.write(json.dumps(line) + "\n")


def _truncate(path: Path, step: int) -> int:
    """Remove the lines after `step`, and return the last step that remains."""
    last, size = -1, 0
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n"):
                break
            try:
                line_step = int(json.loads(line)["step"])
            except (ValueError, KeyError, TypeError):  # a line that the user added stays
                line_step = last
            if line_step > step:
                break
            last, size = line_step, size + len(line)
        file.truncate(size)
    return last
