"""Saying what is missing for a step that was not kept, and how to get it."""

import shlex
import tomllib
from pathlib import Path
from typing import Any

from headrace.checkpoint.kept_steps import NOT_KEPT, kept_steps
from headrace.checkpoint.manifest import named_in_settings, steps_in
from headrace.checkpoint.rundir import settings_file
from headrace.checkpoint.storage import StoragePath
from headrace.errors import InputError, abridged
from headrace.log import ignoring
from headrace.telemetry.jsonl import read_jsonl


def not_kept(run: Path, step: int) -> InputError:
    kept = abridged(", ".join(map(str, kept_steps(run))), 200)
    listing = f"Kept steps: {kept}." if kept else "The run has kept no step."
    if step < 1:
        return InputError(f"step {step} has no update, as training begins at step 1. {listing}")
    last, line = 0, None
    for each in read_jsonl(run / "metrics.jsonl"):
        if isinstance(each.get("step"), int):
            last, line = each["step"], each if each["step"] == step else line
    if line and line.get("policy/grad_norm") == 0:
        return InputError(f"step {step} had no gradient, so it has no update to replay. {listing}")
    settings, saved = _settings(run), _saved_steps(run)
    if step > max([last, *saved]):
        problem = f"the run has no step {step}: it has finished {max([last, *saved])}."
    else:
        missing = "Its batch, as the learner got it, is missing"
        if step - 1 in saved:
            missing += f"; only the weights before it are saved, in checkpoint step-{step - 1}"
        else:
            missing += ", and so are the weights from before its update"
        problem = f"step {step} was not kept: {_reason(run, step, settings)}.\n{missing}."
    return InputError(f"{problem}\n{listing}\n{_how_to_keep(run, step, settings, saved)}")


def _reason(run: Path, step: int, settings: dict[str, Any]) -> str:
    noted = None
    for event in read_jsonl(run / "events.jsonl"):
        about, _, why = str(event.get("message")).partition(": ")
        if event.get("name") == NOT_KEPT and about.startswith(f"step {step} "):
            noted = why
    learner = settings.get("learner", {})
    if learner and "replay_gib" not in learner:
        return "the release of Headrace that trained it kept no steps"
    if learner.get("replay_gib") == 0:
        return "learner.replay_gib is 0"
    return noted or (
        "a run keeps only the steps whose gradient is a spike or is not finite, and those in "
        "learner.replay_steps"
    )


def _how_to_keep(run: Path, step: int, settings: dict[str, Any], saved: list[int]) -> str:
    changes, learner = [f"learner.replay_steps={step}"], settings.get("learner", {})
    if learner.get("replay_gib") == 0:
        changes.append("learner.replay_gib=4")
    if isinstance(steps := settings.get("steps"), int) and steps < step:
        changes.append(f"steps={step}")
    if max(saved, default=0) < step:
        command = shlex.join(["headrace", "train", str(run), "--resume", *changes])
        return f"To keep it, go on with the run:\n  {command}"
    if learner.get("lr_schedule") == "constant" and steps != step:
        changes.append(f"steps={step}")
    if "dir" in settings.get("checkpoint", {}):
        changes.append("checkpoint.dir=NEW_FOLDER")
    command = shlex.join(["headrace", "train", str(settings_file(run)), *changes])
    return (
        "To keep it, train again in a new run directory. The batch is the same only if the run was "
        f"synchronous, in one process and on a CPU:\n  {command}"
    )


def _settings(run: Path) -> dict[str, Any]:
    with ignoring(OSError, ValueError, because="the settings only make the advice more exact"):
        return tomllib.loads(settings_file(run).read_text("utf-8-sig"))
    return {}


def _saved_steps(run: Path) -> list[int]:
    folder = next(named_in_settings(StoragePath(str(run))), StoragePath(str(run / "checkpoints")))
    with ignoring(Exception, because="an object store may be out of reach"):
        return steps_in(folder)
    return []
