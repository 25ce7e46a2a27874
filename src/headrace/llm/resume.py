"""What a run keeps from its checkpoint, so that it goes on as it began after an upgrade."""

import re

from headrace.checkpoint.manifest import Checkpoint
from headrace.config.llm import LLMConfig
from headrace.diagnose.redact import redact
from headrace.llm.model.loading import ModelInfo


def old_logprobs(start: Checkpoint | None, llm: LLMConfig) -> str:
    """Resolve `llm.old_logprobs`. A checkpoint without the key always used the sampler's."""
    if llm.old_logprobs or not (start and start.resumes):
        return llm.old_logprobs or "recomputed"
    return str(start.manifest["workload"].get("old_logprobs", "sampler"))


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


def model_identity(start: Checkpoint | None, llm: LLMConfig, model: ModelInfo) -> str:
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


def without_secrets(identity: dict[str, str], start: Checkpoint | None) -> dict[str, str]:
    """Redact an identity. What the run's checkpoint already holds stays, so that it matches."""
    stored = start.manifest["identity"] if start and start.resumes else {}
    return {
        name: value if value == stored.get(name) else redact(value)
        for name, value in identity.items()
    }
