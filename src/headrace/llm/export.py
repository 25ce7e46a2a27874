"""From a checkpoint to a folder that transformers and vLLM load."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.loop.saved import Checkpoint


def export(saved: Checkpoint, destination: Path, *, adapter: bool, base: str | None) -> None:
    """Whole or not at all. `base` stands in for an adapter's model, if that has moved."""
    if not saved.is_llm:
        raise InputError(f"{saved.folder} holds a Gymnasium policy; headrace.load_policy reads it")
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise InputError(f"{destination} already exists; name a new folder")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with saved.opened() as folder, TemporaryDirectory(dir=destination.parent) as beside:
            partial, has_adapter = Path(beside, "model"), (folder / "adapter").is_dir()
            if adapter and not has_adapter:
                raise InputError(f"{saved.folder} was trained without LoRA; leave out --adapter")
            if has_adapter and not adapter:
                _merge(folder / "adapter", partial, base)
            else:
                shutil.copytree(folder / ("adapter" if adapter else "model"), partial)
            if destination.exists():
                destination.rmdir()
            partial.rename(destination)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error}") from None


@contextmanager
def for_scoring(config: Config, llm: LLMConfig, checkpoint: Path) -> Iterator[None]:
    """Change a run's settings into those that evaluate what `export` would write."""
    if not config.eval.data:
        raise InputError("this run has no held-out rows; add eval.data=FILE")
    with TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as name:
        model = checkpoint.absolute() / "model"
        if (checkpoint / "adapter").is_dir():
            _merge(checkpoint / "adapter", model := Path(name), llm.model)
        plain: dict[str, object] = {
            "lora_rank": 0,
            "lora_alpha": None,
            "lora_targets": [],
            "revision": None,
        }
        # No training rows: they may be long gone.
        config.llm = llm.model_copy(update=plain | {"model": str(model), "data": ""})
        yield


def _merge(adapter: Path, into: Path, base: str | None) -> None:
    import torch

    from headrace.llm.hub import ModelSource, quiet_transformers
    from headrace.llm.lora import merged

    about = json.loads((adapter / "adapter_config.json").read_text())
    name = about["base_model_name_or_path"]
    source = ModelSource(base or name, about["revision"] if base in (None, name) else None)
    source.config()  # says what is wrong with a folder that has gone
    with quiet_transformers():
        merged(source.model(torch.float32, torch.device("cpu")), adapter).save_pretrained(into)
        source.tokenizer().save_pretrained(into)
