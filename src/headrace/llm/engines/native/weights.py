"""Copying the learner's weights into the built-in engine's model, and checking them there."""

from typing import Any

import torch
from torch import Tensor

from headrace.llm.model.lora import is_adapter
from headrace.llm.model.parts import Model, text_parameters
from headrace.runtime.weights import Weights, fingerprints, not_taken


class EngineWeights:
    """The parameters of the engine's model that the learner updates: all of them, or an adapter."""

    def __init__(self, model: Model) -> None:
        self.dtype: torch.dtype = model.dtype
        self.device: torch.device = model.device
        self.destinations: dict[str, Any] = {}
        """By name, each parameter, or a stand-in for it that has `copy_` and `first_column`."""
        self._aliases: dict[str, list[str]] = {}
        """Every name of each tensor. The learner sends a tied tensor under its first name only."""
        first_names: dict[int, str] = {}
        has_adapter = any(is_adapter(name) for name, _ in model.named_parameters())
        for name, parameter in text_parameters(model, tied_twice=True):
            if is_adapter(name) or not has_adapter:
                self.destinations[name] = parameter
                first_name = first_names.setdefault(id(parameter), name)
                self._aliases.setdefault(first_name, []).append(name)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Copy the tensors in, and raise unless every parameter then matches the learner's."""
        if weights.tensors is not None:
            missing = set(self._aliases)
            for name, tensor in weights.tensors:
                if name not in missing:
                    raise not_taken(weights, f"the engine has no place for {name}")
                missing.remove(name)
                for alias in self._aliases[name]:
                    self.destinations[alias].copy_(tensor)
            if missing:
                raise not_taken(weights, f"{min(missing)} was not sent")
        loaded = (
            (name, stored if isinstance(stored, Tensor) else stored.first_column())
            for name, stored in self.destinations.items()
        )
        for name, value in fingerprints(loaded, weights.dtype).items():
            if value != weights.fingerprint.get(name):
                raise not_taken(weights, f"the engine's {name} differs from the learner's")
