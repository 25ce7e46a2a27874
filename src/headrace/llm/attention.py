"""Attention over a packed tree, plugged into transformers' own models.

The model keeps its layers, norms and position encodings. Each forward pass brings an `Attention`
object, which its attention layers call in turn.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from headrace.llm.hub import Model
from headrace.llm.packing import Tree

IMPLEMENTATION = "headrace"
_SMALLEST_CPU_BLOCK = 128
_SMALLEST_GPU_BLOCK = 1024
# Each block copies the keys of its ancestors, so a long sequence must not span many.
_BLOCKS_A_SEQUENCE = 4
_UNSERVED_OPTIONS = ("softcap", "s_aux", "position_bias")


class Attention(ABC):
    def __init__(self) -> None:
        self.windows: list[int | None] = []
        """The sliding window of each layer that has run so far."""

    @abstractmethod
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """From (batch, heads, tokens, width) to (batch, tokens, heads, width)."""


def run_body(model: Model, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """The last hidden state of each token, as (tokens, width)."""
    output = model.base_model(
        input_ids=tokens, position_ids=positions, use_cache=False, headrace_attention=attention
    )
    hidden: Tensor = output.last_hidden_state
    return hidden.flatten(0, 1)


def _dispatch(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    if unserved := [name for name in _UNSERVED_OPTIONS if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {unserved[0]}")
    attention: Attention = options["headrace_attention"]
    layer, window = len(attention.windows), options.get("sliding_window")
    attention.windows.append(window)
    # Under autocast, rotary encoding leaves q and k in float32.
    q, k = q.to(v.dtype), k.to(v.dtype)
    return attention.attend(layer, q, k, v, options.get("scaling"), window), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Made once for all layers; given booleans, every call would convert and keep its own."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


class TreeAttention(Attention):
    """Takes the nodes in blocks. A block sees only itself and its first node's ancestors."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__()
        self._tokens, self._positions, self._ends = (
            torch.from_numpy(values).to(device)
            for values in (tree.tokens, tree.positions, tree.ends)
        )
        smallest = _SMALLEST_CPU_BLOCK if device.type == "cpu" else _SMALLEST_GPU_BLOCK
        self._block = max(smallest, int(tree.positions.max()) // _BLOCKS_A_SEQUENCE + 1)
        self._seen = [
            torch.from_numpy(np.flatnonzero(tree.ends[: start + self._block] > start)).to(device)
            for start in range(0, len(tree), self._block)
        ]
        self._all_seen = torch.cat(self._seen)
        self._masks: dict[int | None, list[Tensor]] = {}

    def run(self, model: Model) -> Tensor:
        return run_body(model, self._tokens[None], self._positions[None], self)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._make_masks(window, q.dtype)
        sizes = [len(seen) for seen in self._seen]
        if len(sizes) > 1:
            k, v = k.index_select(2, self._all_seen), v.index_select(2, self._all_seen)
        grouped = q.device.type == "cpu"
        if not grouped:  # the GPU kernels that take a mask need a key head for each query head
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        blocks = zip(
            q.split(self._block, 2),
            k.split(sizes, 2),
            v.split(sizes, 2),
            self._masks[window],
            strict=True,
        )
        outputs = [
            F.scaled_dot_product_attention(*block, scale=scale, enable_gqa=grouped).transpose(1, 2)
            for block in blocks
        ]
        return torch.cat(outputs, 1)

    def _make_masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        nodes = torch.arange(len(self._tokens), device=self._tokens.device)
        masks = []
        for own, seen in zip(nodes[:, None].split(self._block), self._seen, strict=True):
            allowed = (seen <= own) & (own < self._ends[seen])
            if window:
                allowed &= self._positions[own] - self._positions[seen] < window
            masks.append(additive(allowed, dtype))
        return masks
