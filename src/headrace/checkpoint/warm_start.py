"""Making the weights of `checkpoint.init_from` a run's `llm.model`, where it needs that.

A new adapter is trained on top of those weights, and a KL penalty keeps the policy close to its
warm-up. The run's `config.toml` then names them, so that everything which reads the run finds them.
"""

import json
from pathlib import Path

from headrace.analysis.settings import read_settings
from headrace.checkpoint.manifest import MANIFEST
from headrace.checkpoint.resume import initial_checkpoint
from headrace.config import Config
from headrace.config.root import changed
from headrace.diagnose.redact import redact
from headrace.errors import InputError

_KL_WITHOUT_ADAPTER = (
    "the KL penalty is from llm.model, without the adapter of checkpoint.init_from; to stay close "
    "to the warm-up instead, export it, and set llm.model to that folder"
)


def with_warm_start(config: Config, resumed: Path | None = None) -> tuple[Config, list[str]]:
    """Return the settings to run with, and notes. `resumed` is the directory of a resumed run."""
    if not ((llm := config.llm) and config.checkpoint.init_from):
        return config, []
    if resumed:  # it keeps the choice that it made, as the checkpoint may be gone
        stored = read_settings(resumed)
        if not _descends(model := str(stored.get("llm.model")), llm.model):
            return config, []
        return _based_on(config, model, stored.get("checkpoint.init_from")), []
    initial = initial_checkpoint(config)
    if not (initial and (folder := initial.folder.local)):
        return config, []
    is_warm_up = initial.manifest["identity"].get("llm.algorithm", "grpo") != "grpo"
    if (folder / "adapter").is_dir():
        notes = [_KL_WITHOUT_ADAPTER] if is_warm_up and llm.kl_coef else []
        model = initial.manifest["workload"].get("model", "")
        if model != llm.model and _descends(model, llm.model):
            notes.append(f"that adapter was trained on top of {model}, which is now llm.model")
            config = _based_on(config, model, config.checkpoint.init_from)
        return config, notes
    if not (llm.lora_rank or (is_warm_up and llm.kl_coef)):
        return config, []
    model = str(folder.absolute() / "model")
    if not _descends(model, llm.model):
        raise InputError(
            f"checkpoint.init_from: {folder} was not trained from {llm.model}; to use its weights "
            f"all the same, set llm.model={model}"
        )
    use = "the adapter is trained on top of" if llm.lora_rank else "the KL penalty is from"
    return _based_on(config, model, None), [f"{use} {model}, which is now llm.model; keep it"]


def _descends(model: str, base: str) -> bool:
    """Whether `model` is in a checkpoint, and is `base` or was trained from it, maybe in stages."""
    seen = set[str]()
    while model not in seen and Path(model).name == "model":
        seen.add(model)
        if not (Path(model).parent / MANIFEST).is_file():
            break
        manifest = json.loads((Path(model).parent / MANIFEST).read_bytes())
        if base == model or redact(base) == (model := manifest["workload"].get("model", base)):
            return True
    return False


def _based_on(config: Config, model: str, init_from: str | None) -> Config:
    changes = {"llm.model": model, "llm.revision": None, "checkpoint.init_from": init_from}
    return changed(config, changes)
