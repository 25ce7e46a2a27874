"""An optional speed-up for GPUs: attention over a tree through torch's variable-length kernel.

Each chain of the tree is one sequence of queries. Its keys are those of all its ancestors and then
its own, so flash attention's causal mask, aligned at the end, is all the masking that it needs.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headrace.llm.model.attention import (
    Options,
    additive_mask,
    can_share_key_heads,
    masked_attention,
)
from headrace.llm.model.packing import Ints, PrefixTree, chains, pack
from headrace.log import logger

_SHORTEST_SHARED_CHAIN = 16
# Every chain copies its ancestors' keys. Many short ones after a long prompt are better masked.
_MOST_COPIES = 16
_TOLERANCE = 0.05


def _kernel() -> Callable[..., Any]:
    """It is in torch from 2.10, and has taken a scale and a window since 2.11."""
    kernel: Callable[..., Any] = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    return kernel


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def is_usable(device: torch.device, dtype: torch.dtype) -> tuple[bool, list[str]]:
    """Try the kernel against masked attention. Where it should work and does not, say why."""
    if not _has_kernel(device, dtype):
        return False, []
    try:
        if all(_matches_a_mask(device, dtype, window) for window in (None, 20)):
            return True, []
        problem = "gives other results here"
    except (ImportError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        logger.debug("variable-length attention failed its probe", exc_info=True)
        problem = f"failed ({type(error).__name__}); it needs torch 2.11 or later"
    return False, [f"shared prefixes train with slower, masked attention, as flash {problem}"]


class VarlenPlan:
    """The sequences that the kernel gets for one tree. All layers share it."""

    def __init__(self, tree: PrefixTree, prefix: int, device: torch.device) -> None:
        """The keys of a `prefix` of this length come before the tree's."""
        found = chains(tree, _SHORTEST_SHARED_CHAIN)
        keys: list[Ints] = []
        for chain in found:
            above = keys[chain.parent] if chain.parent >= 0 else np.arange(prefix)
            keys.append(np.concatenate([above, prefix + chain.nodes]))
        queries = [chain.nodes for chain in found]
        self._is_compact = sum(map(len, keys)) <= _MOST_COPIES * (prefix + len(tree))
        order = np.concatenate(queries)
        indices = order, np.concatenate(keys), np.unique(order, return_index=True)[1]
        self._queries, self._keys, self._places = (torch.from_numpy(x).to(device) for x in indices)
        bounds = (np.cumsum([0, *map(len, parts)]) for parts in (queries, keys))
        self._bounds = [torch.tensor(x, dtype=torch.int32, device=device) for x in bounds]
        self._longest = max(map(len, queries)), max(map(len, keys))

    def suits(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
        """Flash attention has limits on the width of heads, which vary with the GPU."""
        is_plain = options.is_plain and q.shape[-1] == v.shape[-1] and not q.shape[-1] % 8
        own = slice(-q.shape[2], None)
        return self._is_compact and is_plain and can_share_key_heads(q, k[:, :, own], v[:, :, own])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """The copied keys are not kept for the backward pass, which makes them again."""
        output: Tensor = checkpoint(self._attend, q, k, v, options, use_reentrant=False)
        return output.index_select(0, self._places)[None]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        q = q[0].transpose(0, 1).index_select(0, self._queries)
        k, v = (x[0].transpose(0, 1).index_select(0, self._keys) for x in (k, v))
        window = options.window - 1 if options.window else -1
        arguments = q, k, v, *self._bounds, *self._longest
        return _with_shared_heads(_kernel())(
            *arguments, scale=options.scale, window_size=(window, 0)
        )


@functools.cache
def _with_shared_heads(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Newer versions of torch refuse fewer key heads than query heads unless they are told."""
    has_option = "enable_gqa" in inspect.signature(kernel).parameters
    return functools.partial(kernel, enable_gqa=True) if has_option else kernel


@torch.enable_grad()
def _matches_a_mask(device: torch.device, dtype: torch.dtype, window: int | None) -> bool:
    stem = [0] * 40
    tree = pack([stem + [1] * 9, stem + [1, 2] * 15, [3] * 5])
    generator, options = torch.Generator().manual_seed(0), Options(0.2, window)
    q, k, v, gradient = (
        torch.randn(1, heads, len(tree), 64, generator=generator).to(device, dtype).requires_grad_()
        for heads in (4, 2, 2, 4)
    )
    nodes = np.arange(len(tree))
    allowed = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.ends)
    allowed &= tree.positions[:, None] - tree.positions < (window or len(tree))
    mask = additive_mask(torch.from_numpy(allowed).to(device).repeat(2, 1), dtype)

    def with_gradients(output: Tensor) -> Tensor:
        gradients = torch.autograd.grad(output, (q, k, v), gradient.transpose(1, 2))
        return torch.cat([x.detach().float().flatten() for x in (output, *gradients)])

    actual = with_gradients(VarlenPlan(tree, 0, device).attend(q, k, v, options))
    expected = with_gradients(masked_attention(q, k, v, mask, options))
    return bool((actual - expected).norm() < _TOLERANCE * expected.norm())
