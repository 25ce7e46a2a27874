"""What a run keeps from its checkpoint, so that it goes on as it began after an upgrade."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.checkpoint.manifest import Checkpoint
from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.diagnose.redact import redact
from headrace.llm.model import lora
from headrace.llm.model.loading import ModelInfo
from headrace.llm.sources import Source
from headrace.llm.teacher import Teacher


def old_logprobs(start: Checkpoint | None, llm: LLMConfig) -> str:
    """Resolve `llm.old_logprobs`. A checkpoint without the key always used the sampler's."""
    if llm.old_logprobs or not (start and start.resumes):
        return llm.old_logprobs or "recomputed"
    return str(start.manifest["workload"].get("old_logprobs", "sampler"))


def cpu_dtype(start: Checkpoint | None) -> str | None:
    """What `llm.dtype=auto` meant for a resumed run. Without the key, it meant float32 on a CPU."""
    return (
        start.manifest["workload"].get("cpu_dtype", "float32") if start and start.resumes else None
    )


def stored_commit(start: Checkpoint | None, llm: LLMConfig) -> str | None:
    """Return the commit that `start` was trained from, unless the settings name another model."""
    if start is None:
        return None
    if "commit" in (state := start.manifest["workload"]):
        is_named = state["model"] in (llm.model, redact(llm.model))
        is_same = is_named and llm.revision in (None, state["revision"])
        return state["commit"] if is_same else None
    # An earlier release recorded the commit only in the model's identity, or not at all.
    named = re.fullmatch(r"(.+) at ([0-9a-f]{40})", start.manifest["identity"]["llm.model"])
    return named[2] if named and named[1] == llm.model and not llm.revision else None


def teachers_version(start: Checkpoint | None, llm: LLMConfig) -> str | None:
    """Return the `Teacher.version` that a resumed run began with, unless it names another."""
    state = start.manifest["workload"] if start and start.resumes else {}
    is_same = state.get("teacher") == redact(llm.teacher or "")
    return state.get("teacher_version") if is_same else None


def holdout_notes(start: Checkpoint | None, config: Config) -> Iterator[str]:
    """Warn of a share that has rows which `start` did not hold out."""
    if not (start and config.eval.holdout):
        return
    before = start.manifest["identity"]
    share, seed = before.get("eval.holdout", "0"), before.get("eval.holdout_seed", "0")
    if float(share) < float(f"{config.eval.holdout:g}") or int(seed) != config.eval.holdout_seed:
        yield (
            f"{start.folder} was trained with eval.holdout={share} and eval.holdout_seed={seed}; "
            "if that was on the same data, it has seen rows that are now held out"
        )


def new_state(
    llm: LLMConfig,
    resolved: LLMConfig,
    teacher: Teacher | None,
    legacy_data: bool,
    legacy_calls: bool,
) -> dict[str, Any]:
    """Return what a checkpoint stores for the functions here to read."""
    state = {
        "old_logprobs": resolved.old_logprobs,
        "legacy_data": legacy_data,
        "legacy_calls": legacy_calls,
        "model": redact(llm.model),
        "revision": llm.revision,
        "commit": resolved.revision,
    }
    if resolved.dtype != llm.dtype:
        state["cpu_dtype"] = resolved.dtype
    if teacher:
        state |= {"teacher": redact(llm.teacher or ""), "teacher_version": teacher.version}
    return state


def identity(
    config: Config,
    llm: LLMConfig,
    model: ModelInfo,
    sources: Mapping[str, Source],
    start: Checkpoint | None,
) -> dict[str, str]:
    """Return what must not change when the run is resumed."""
    train = {name: source.train for name, source in sources.items() if source.train}

    def each(values: Mapping[str, object]) -> str:
        return "; ".join(f"{name}: {value}".removeprefix(": ") for name, value in values.items())

    found = {
        "llm.algorithm": llm.algorithm,
        "llm.model": _model_identity(start, llm, model),
        "llm.data": each({name: rows.dataset.identity for name, rows in train.items()}),
        "the weights in llm.data": each({source.name: f"{source.weight:g}" for source in llm.mix}),
        "eval.holdout": f"{config.eval.holdout:g}",
        "eval.holdout_seed": str(config.eval.holdout_seed),
        "the number of rows that fit": each({name: len(rows.rows) for name, rows in train.items()}),
        "seed": str(config.seed),
        "llm.prompt_key": each({name: sources[name].llm.prompt_key for name in train}),
        "llm.lora_rank": str(llm.lora_rank),
        "llm.lora_targets": str(lora.named_targets(model.shapes, llm) if llm.lora_rank else []),
        "llm.lora_alpha": f"{lora.alpha(llm):g}",
    }
    return _without_secrets(found, start)


def _model_identity(start: Checkpoint | None, llm: LLMConfig, model: ModelInfo) -> str:
    """Identify the model. A run that began without recording a commit keeps its old identity."""
    unpinned = f"{llm.model} at {llm.revision}"
    if start and start.resumes and start.manifest["identity"]["llm.model"] == unpinned:
        return unpinned
    return model.source.identity(model.config)


def has_legacy_data(start: Checkpoint | None) -> bool:
    """Whether the run needs a legacy `Dataset`. A checkpoint without the key always does."""
    return bool(start and start.resumes and start.manifest["workload"].get("legacy_data", True))


def has_legacy_calls(start: Checkpoint | None) -> bool:
    """Whether the run's `Chat` needs `legacy_calls`. A checkpoint without the key always does."""
    return bool(start and start.resumes and start.manifest["workload"].get("legacy_calls", True))


def _without_secrets(identity: dict[str, str], start: Checkpoint | None) -> dict[str, str]:
    """Redact an identity. What the run's checkpoint already holds stays, so that it matches."""
    stored = start.manifest["identity"] if start and start.resumes else {}
    return {
        name: value if value == stored.get(name) else redact(value)
        for name, value in identity.items()
    }
