"""Making the weights of `checkpoint.init_from` a run's `llm.model`, where it needs that.

A new adapter is trained on top of those weights, and a KL penalty keeps the policy close to its
warm-up. The run's `config.toml` then names them, so that everything which reads the run finds them.
"""

from pathlib import Path

from headrace.analysis.settings import read_settings
from headrace.checkpoint.resume import initial_checkpoint
from headrace.config import Config
from headrace.config.root import changed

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
        if not _is_in_a_checkpoint(model := str(stored.get("llm.model"))):
            return config, []
        return _based_on(config, model, stored.get("checkpoint.init_from")), []
    initial = initial_checkpoint(config)
    if not (initial and (folder := initial.folder.local)):
        return config, []
    is_warm_up = initial.manifest["identity"].get("llm.algorithm", "grpo") != "grpo"
    if (folder / "adapter").is_dir():
        notes = [_KL_WITHOUT_ADAPTER] if is_warm_up and llm.kl_coef else []
        model = initial.manifest["workload"].get("model", "")
        if _is_in_a_checkpoint(model) and model != llm.model:
            notes.append(f"that adapter was trained on top of {model}, which is now llm.model")
            config = _based_on(config, model, config.checkpoint.init_from)
        return config, notes
    if not (llm.lora_rank or (is_warm_up and llm.kl_coef)):
        return config, []
    model = str(folder.absolute() / "model")
    use = "the adapter is trained on top of" if llm.lora_rank else "the KL penalty is from"
    return _based_on(config, model, None), [f"{use} {model}, which is now llm.model; keep it"]


def _is_in_a_checkpoint(model: str) -> bool:
    folder = Path(model)
    return folder.name == "model" and folder.parent.name.startswith("step-")


def _based_on(config: Config, model: str, init_from: str | None) -> Config:
    changes = {"llm.model": model, "llm.revision": None, "checkpoint.init_from": init_from}
    return changed(config, changes)
