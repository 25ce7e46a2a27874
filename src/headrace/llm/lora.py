"""LoRA adapters, through PEFT. It is imported only for runs that use one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from headrace.config.llm import LLMConfig
from headrace.errors import InputError, suggest
from headrace.llm.hub import Model

_NAME = "default"


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def saved_name(name: str) -> str:
    """As PEFT's files have it."""
    return f"base_model.model.{name.replace(f'.{_NAME}.', '.')}"


def targets(model: Model, llm: LLMConfig) -> list[str]:
    head = model.get_output_embeddings()
    known = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    }
    for name in set(llm.lora_targets) - known:
        raise InputError(
            f"llm.lora_targets: the model has no linear layer {name}; {suggest(name, known)}"
        )
    return sorted(llm.lora_targets or known)


def add_adapter(model: Model, llm: LLMConfig, seed: int = 0) -> Model:
    """In place. Every other weight is frozen."""
    import peft

    config = peft.LoraConfig(
        r=llm.lora_rank,
        lora_alpha=llm.lora_alpha or 2 * llm.lora_rank,  # type: ignore[arg-type]
        target_modules=targets(model, llm),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=llm.model,
        # The hub's main branch may have moved on by the time that the adapter is merged.
        revision=getattr(model.config, "_commit_hash", None) or llm.revision,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, model, _NAME)
    return model.eval()


@torch.no_grad()
def load_adapter(model: Model, folder: Path) -> None:
    saved = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    own = {saved_name(name): p for name, p in model.named_parameters() if is_adapter(name)}
    if {name: p.shape for name, p in own.items()} != {name: t.shape for name, t in saved.items()}:
        raise InputError(
            "the checkpoint's adapter has another shape; give it its own llm.model, llm.lora_rank "
            "and llm.lora_targets"
        )
    for name, parameter in own.items():
        parameter.copy_(saved[name])


def save_adapter_config(model: Model, folder: Path) -> None:
    model.peft_config[_NAME].save_pretrained(str(folder))


def merged(model: Model, folder: Path) -> Model:
    """A plain model, with the adapter in `folder` added to its weights."""
    import peft

    plain = peft.PeftModel.from_pretrained(
        model, str(folder), torch_device="cpu"
    ).merge_and_unload()
    return plain.requires_grad_(True)


def adapter_of(model: Model, name: str) -> tuple[Any, Any, float, bool] | None:
    """For a weight that has one: its A and B, their scale, and whether it is stored transposed."""
    if not name.endswith(".base_layer.weight"):
        return None
    layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
    down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
    return down, up, layer.scaling[_NAME], layer.fan_in_fan_out


@contextmanager
def without_adapter(model: Model) -> Iterator[None]:
    """By its scale: PEFT's own switch also changes which parameters need gradients."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.set_scale(_NAME, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_NAME, 1)
