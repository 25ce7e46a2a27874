"""Replaying one kept step. Nothing here writes to the run directory."""

import math
from pathlib import Path
from statistics import fmean

from headrace.checkpoint import kept_steps
from headrace.checkpoint.rundir import is_run
from headrace.errors import InputError
from headrace.replay.missing import not_kept
from headrace.replay.result import Attribution, Explanation, KeptStep, Replay, number


def replay_step(run: Path, step: int) -> Replay:
    """Run a kept step again. Raises `InputError` for one that was not kept, or is damaged."""
    kept = _open(run, step)
    manifest, found = kept.manifest, _attribute(kept)
    norms, index = [number(norm) for norm in manifest["norms"]], manifest["update"]
    logged, norms[index] = norms[index], found.grad_norm
    if math.isfinite(logged):
        reproduced = math.isclose(found.grad_norm, logged, rel_tol=found.tolerance)
    else:
        reproduced = not math.isfinite(found.grad_norm)
    update = {"number": index + 1, "of": len(norms), "grad_norm": found.grad_norm}
    cause, fix = _advice(kept, found, reproduced=reproduced)
    return Replay(
        step=step,
        reason=manifest["reason"],
        grad_norm=fmean(norms),
        logged_grad_norm=number(manifest["grad_norm"]),
        usual_grad_norm=number(manifest["usual_grad_norm"]),
        reproduced=reproduced,
        update=update if len(norms) > 1 else None,
        groups=found.groups,
        tokens=found.tokens,
        transitions=found.transitions,
        cause=cause,
        fix=fix,
    )


def _open(run: Path, step: int) -> KeptStep:
    if step not in kept_steps.kept_steps(run):
        if not is_run(run):
            problem = "is not a run directory" if run.exists() else "does not exist"
            raise InputError(f"{run} {problem}; name the folder that holds a run's metrics.jsonl")
        raise not_kept(run, step)
    folder = kept_steps.step_folder(run, step)
    manifest = kept_steps.read_manifest(folder)
    if manifest["step"] != step:
        raise InputError(f"{folder} holds step {manifest['step']}; rename it to say so")
    kept_steps.verify_files(folder, manifest)
    return KeptStep(run, folder, manifest)


def _attribute(kept: KeptStep) -> Attribution:
    # These import torch, which takes seconds, and a refusal does not need it.
    if "policy.json" in kept.manifest["files"]:
        from headrace.replay.transitions import replay_ppo

        return replay_ppo(kept)
    from headrace.replay.tokens import replay_llm

    return replay_llm(kept)


def _advice(kept: KeptStep, found: Attribution, *, reproduced: bool) -> Explanation:
    if not reproduced:
        return Explanation(
            "the same weights and batch gave another gradient in training, so the difference comes "
            "from outside them: the device, a library, or a model that has changed since",
            "replay on the machine and with the packages and files that the run used. If the norm "
            "still differs, check that machine with `headrace doctor`",
        )
    if not kept.manifest["is_spike"]:
        return Explanation("the gradient is finite, and is not a spike", "nothing needs to change")
    if math.isfinite(found.grad_norm) and not kept.manifest["max_grad_norm"]:
        fix = f"{found.advice.fix}. Also set learner.max_grad_norm, as this update was not clipped"
        return found.advice._replace(fix=fix)
    return found.advice
