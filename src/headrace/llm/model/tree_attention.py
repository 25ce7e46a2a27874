"""Attention over a prefix tree, as the learner uses it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.llm.model import block_batch
from headrace.llm.model.attention import (
    Attention,
    Options,
    additive_mask,
    can_share_key_heads,
    heads_as_rows,
    masked_attention,
    prefers_plain_products,
    run_body,
)
from headrace.llm.model.block_batch import BlockBatch
from headrace.llm.model.delta_net import SHORTEST_SHARED_CHAIN, ChainScan, DeltaNet, Inputs, State
from headrace.llm.model.packing import PrefixTree, chains, pack
from headrace.llm.model.parts import Model
from headrace.llm.model.varlen_attention import VarlenPlan

_SMALLEST_CPU_BLOCK = 96
_SMALLEST_GPU_BLOCK = 1024
# Each block copies the keys of its ancestors, so a long sequence must not span many.
_BLOCKS_PER_SEQUENCE = 4
_LONGEST_FOR_PLAIN_PRODUCTS = 4096  # their masks grow with the square of the length


def _on_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def block_size(depth: int, *, on_cpu: bool) -> int:
    """Return the number of queries in a block, for a tree whose longest sequence is `depth`."""
    smallest = _SMALLEST_CPU_BLOCK if on_cpu else _SMALLEST_GPU_BLOCK
    return max(smallest, -(-depth // _BLOCKS_PER_SEQUENCE))


@dataclass(frozen=True)
class _Blocks:
    """What each block of queries attends to. Layers with equal windows and head groups share it."""

    keys: Tensor | None
    """The nodes that each block sees, concatenated. None if one block sees the whole tree."""
    sizes: list[int]
    masks: list[Tensor]


class TreeAttention(Attention):
    """Attention in which each node of a prefix tree attends only to itself and its ancestors.

    Queries are processed in blocks of consecutive nodes. A block needs only its own keys and those
    of its first node's ancestors. A tree of one sequence needs no mask. With a `prefix`, the whole
    tree comes after the prefix's tokens.
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        prefix: "SharedPrefix | None" = None,
        *,
        varlen: bool = False,
    ) -> None:
        """With `varlen`, the variable-length kernel takes the place of the blocks where it can."""
        super().__init__()
        self._tree, self._device, self._may_use_varlen = tree, device, varlen
        self._past = prefix.layers if prefix else []
        self._past_states = prefix.states if prefix else {}
        self._prefix_length = first = prefix.length if prefix else 0
        self._positions = np.concatenate([np.arange(first), first + tree.positions])
        self._ends = first + np.concatenate([np.full(first, len(tree)), tree.ends])
        self._depth = int(self._positions.max()) + 1
        self._block = block_size(self._depth, on_cpu=_on_cpu(device))
        self._blocks: dict[tuple[int | None, int], _Blocks] = {}
        self._batches: dict[tuple[int | None, int, int], BlockBatch] = {}

    def run(self, model: Model) -> Tensor:
        """Return the last hidden state of each of the tree's nodes."""
        tokens, positions = self._tree.tokens, self._positions[self._prefix_length :]
        return run_body(model, self._tensor(tokens), self._tensor(positions), self)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if self._past:
            k, v = (torch.cat(pair, 2) for pair in zip(self._past[layer], (k, v), strict=True))
        window = options.window if options.window and options.window < self._depth else None
        options = options._replace(window=window)
        if options.is_plain and self._prefers_plain_products(q):
            is_short = self._depth <= block_batch.LONGEST_SEQUENCE
            return (self._in_one_batch if is_short else self._in_blocks)(q, k, v, options)
        # A causal kernel also attends from the tokens of the prefix, so it suits only a short one.
        is_causal = self._tree.is_one_sequence and self._prefix_length <= len(self._tree)
        if is_causal and not window and options.is_plain:
            return _causal(q, k, v, options.scale)
        if self._may_use_varlen and self._varlen.suits(q, k, v, options):
            return self._varlen.attend(q, k, v, options)
        return self._in_blocks(q, k, v, options)

    def recur(self, layer: DeltaNet, inputs: Inputs) -> Tensor:
        return self._scanned(layer, inputs)[0]

    def _scanned(self, layer: DeltaNet, inputs: Inputs) -> tuple[Tensor, list[State]]:
        starts = [self._past_states.get(layer)] * len(self._scan)
        return self._scan.run(layer, inputs, starts)

    @cached_property
    def _scan(self) -> ChainScan:
        return ChainScan(chains(self._tree, SHORTEST_SHARED_CHAIN), len(self._tree), self._device)

    @cached_property
    def _varlen(self) -> VarlenPlan:
        return VarlenPlan(self._tree, self._prefix_length, self._device)

    def _prefers_plain_products(self, q: Tensor) -> bool:
        is_short = self._depth <= _LONGEST_FOR_PLAIN_PRODUCTS
        return is_short and _on_cpu(self._device) and prefers_plain_products(q)

    def _in_blocks(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        by_head = options.is_plain and _on_cpu(self._device) and not self._prefers_plain_products(q)
        window, groups = options.window, 1 if by_head else q.shape[1] // k.shape[1]
        if (window, groups) not in self._blocks:
            self._blocks[window, groups] = self._plan(window, groups, q.dtype)
        blocks = self._blocks[window, groups]
        if blocks.keys is not None:
            k, v = k.index_select(2, blocks.keys), v.index_select(2, blocks.keys)
        queries = q.split([len(mask) // groups for mask in blocks.masks], 2)
        keys, values = k.split(blocks.sizes, 2), v.split(blocks.sizes, 2)
        each = zip(queries, keys, values, blocks.masks, strict=True)
        if by_head:
            return torch.cat([heads_as_rows(*block, options.scale) for block in each], 1)
        return torch.cat([masked_attention(*block, options) for block in each], 1)

    def _in_one_batch(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if (kind := (options.window, q.shape[1], k.shape[1])) not in self._batches:
            seen = self._seen(options.window, block_batch.MOST_QUERIES)
            self._batches[kind] = BlockBatch(seen, q, k)
        return self._batches[kind].attend(q, k, v, options)

    def _bounds(self, size: int) -> Iterator[tuple[int, int]]:
        """Yield the blocks. One that starts with a branch needs no keys of the branch before it."""
        branches = np.flatnonzero(np.diff(self._positions) != 1) + 1
        start, end = self._prefix_length, len(self._ends)
        while start < end:
            stop = min(start + size, end)
            near = branches[(branches > start + size // 2) & (branches <= stop)]
            stop = int(near[-1]) if len(near) and stop < end else stop
            yield start, stop
            start = stop

    def _seen(self, window: int | None, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the nodes that each block of queries sees, and which query sees which of them."""
        positions, ends = self._tensor(self._positions), self._tensor(self._ends)
        for start, stop in self._bounds(size):
            visible = self._ends[:stop] > start
            if window:
                visible &= self._positions[:stop] > self._positions[start:stop].min() - window
            seen = self._tensor(np.flatnonzero(visible))
            queries = torch.arange(start, stop, device=self._device)[:, None]
            allowed = (seen <= queries) & (queries < ends[seen])
            if window:
                allowed &= positions[queries] - positions[seen] < window
            yield seen, allowed

    def _plan(self, window: int | None, groups: int, dtype: torch.dtype) -> _Blocks:
        keys, masks = [], []
        for seen, allowed in self._seen(window, self._block):
            keys.append(seen)
            masks.append(additive_mask(allowed.repeat(groups, 1), dtype))
        sizes = [len(seen) for seen in keys]
        return _Blocks(None if sizes == [len(self._ends)] else torch.cat(keys), sizes, masks)

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(values).to(self._device)


class SharedPrefix(TreeAttention):
    """The keys and values of a prefix that several micro-batches share, computed once.

    Each micro-batch's backward pass adds its gradient to these keys and values. `backward` then
    propagates the sum through the model.
    """

    def __init__(self, tokens: list[int], device: torch.device, *, varlen: bool = False) -> None:
        super().__init__(pack([tokens]), device, varlen=varlen)
        self.length = len(tokens)
        self.layers: list[Sequence[Tensor]] = []
        """The keys and values, detached so that a micro-batch's backward pass stops at them."""
        self.states: dict[DeltaNet, State] = {}
        """Likewise, each recurrent layer's state after the prefix."""
        self._detached: list[tuple[Tensor, Tensor]] = []

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if layer == len(self.layers):
            self.layers.append(self._detach(k, v))
        return super().attend(layer, q, k, v, options)

    def recur(self, layer: DeltaNet, inputs: Inputs) -> Tensor:
        output, (state,) = self._scanned(layer, inputs)
        if layer not in self.states:
            self.states[layer] = State(*self._detach(*state))
        return output

    def _detach(self, *computed: Tensor) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in computed]
        self._detached += zip(computed, leaves, strict=True)
        return leaves

    def backward(self, hidden: Tensor) -> None:
        """Backpropagate the accumulated gradients. `hidden` is what `run` returned.

        `hidden` is included with a zero gradient, because FSDP gathers a layer's weights only when
        the backward pass reaches that layer's output.
        """
        outputs, gradients = [hidden], [torch.zeros_like(hidden)]
        for computed, leaf in self._detached:
            if leaf.grad is not None:
                outputs.append(computed)
                gradients.append(leaf.grad)
        torch.autograd.backward(outputs, gradients)

    def release(self) -> None:
        """Break the cycle between this object and checkpointed layers, which Python cannot see."""
        self._detached.clear()
        self.states.clear()
        self.layers.clear()


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Plain causal attention. If there are fewer queries than keys, they are the last tokens."""
    if first := k.shape[2] - q.shape[2]:
        q = F.pad(q, (0, 0, first, 0))
    if k.shape[1] != q.shape[1] and not can_share_key_heads(q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    is_gqa = k.shape[1] != q.shape[1]
    output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=is_gqa)
    return output[:, :, first:].transpose(1, 2)
