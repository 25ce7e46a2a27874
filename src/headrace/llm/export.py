"""Exporting a checkpoint as a folder that transformers and vLLM can load.

`export_files` is imported late, because it loads torch, which a refused request does not need.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from headrace.checkpoint.manifest import Checkpoint
from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.errors import InputError


def require_language_model(saved: Checkpoint) -> None:
    if not saved.is_llm:
        raise InputError(
            f"{saved.folder} holds a Gymnasium policy; headrace.load_policy reads it, and "
            "`headrace export --onnx` exports it"
        )


def export(saved: Checkpoint, destination: Path, *, adapter: bool, base: str | None) -> None:
    """Write the trained model, or with `adapter` only its LoRA adapter, to a new folder.

    The folder appears complete or not at all. `base` is the new location of the model that the run
    started from, if that has moved.
    """
    require_language_model(saved)
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise InputError(f"{destination} already exists; name a new folder")
    from headrace.llm.model import export_files

    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with saved.opened() as folder, TemporaryDirectory(dir=destination.parent) as scratch:
            partial, has_adapter = Path(scratch, "model"), (folder / "adapter").is_dir()
            if adapter and not has_adapter:
                raise InputError(f"{saved.folder} was trained without LoRA; leave out --adapter")
            source = export_files.base_model(folder, base, saved.manifest["workload"])
            if has_adapter and not adapter:
                export_files.merge(folder / "adapter", partial, source)
            else:
                shutil.copytree(folder / ("adapter" if adapter else "model"), partial)
            export_files.add_untrained_parts(partial, source, adapter=adapter)
            if destination.exists():
                destination.rmdir()
            partial.rename(destination)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error}") from None


@contextmanager
def for_scoring(config: Config, llm: LLMConfig, checkpoint: Path | None) -> Iterator[None]:
    """Change `config.llm` in place, so that it evaluates the model that `export` would write.

    Without a checkpoint, that is the base model, which a new LoRA adapter does not change.
    """
    if not config.eval.holdout:  # the training data is not needed, and may no longer exist
        llm = llm.without_rows()
    changes: dict[str, object] = {"lora_rank": 0, "lora_alpha": None, "lora_targets": []}
    with TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as name:
        if checkpoint:
            model = checkpoint.absolute() / "model"
            if (adapter := checkpoint / "adapter").is_dir():
                from headrace.llm.model.export_files import base_model, merge

                merge(adapter, model := Path(name), base_model(checkpoint, llm.model, {}))
            changes |= {"model": str(model), "revision": None}
        config.llm = llm.model_copy(update=changes)
        yield
