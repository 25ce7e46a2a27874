"""An optional speed-up for AMD's CPUs: attention and its gradient, from oneDNN's products.

torch's own kernel gives its products to MKL, which is slow there. As in flash attention, the scores
are float32, exist for one block of queries at a time, and are computed again in the backward pass.
They have a column for each query, so that a product's bias can shift each query's scores.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.llm.model.attention import additive_mask
from headrace.llm.model.cpu_kernels import onednn_is_faster, onednn_linear

MOST_QUERIES = 192
"""In a block. With more, its scores no longer stay in the CPU's cache."""
_NARROWEST_HEAD = 64  # below this, the calls cost more than they save
_LOG2_E = math.log2(math.e)  # `exp2` is several times as fast as `exp`


class QueryBlock(NamedTuple):
    """Consecutive queries, and what they attend to."""

    keys: Tensor
    """The index of each key that any of them sees."""
    mask: Tensor
    """Of shape (keys, queries * heads for each key head), less any first keys that all see."""

    @classmethod
    def of(cls, keys: Tensor, allowed: Tensor, groups: int) -> "QueryBlock":
        """`allowed` has the shape (queries, keys)."""
        masked = allowed[:, int(allowed.all(0).cumprod(0).sum()) :].T
        return cls(keys, additive_mask(masked.repeat_interleave(groups, 1), torch.float32))


def suits(q: Tensor) -> bool:
    has_products = q.is_cpu and q.dtype in (torch.float32, torch.bfloat16)
    return has_products and q.shape[-1] >= _NARROWEST_HEAD and onednn_is_faster()


def attend(q: Tensor, k: Tensor, v: Tensor, blocks: Sequence[QueryBlock], scale: float) -> Tensor:
    """Map inputs of (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
    by_key_head = q[0].unflatten(0, (k.shape[1], -1)).transpose(1, 2).flatten(1, 2)
    function: Any = _Attention.apply
    output: Tensor = function(by_key_head, k[0].contiguous(), v[0].contiguous(), blocks, scale)
    return torch.unflatten(output, 1, (q.shape[2], -1)).transpose(0, 1).flatten(1, 2)[None]


class _Attention(torch.autograd.Function):
    """Its tensors have the shape (key heads, rows, width)."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: Sequence[QueryBlock], scale: float
    ) -> Tensor:
        output, log_totals = q.new_empty(*q.shape[:2], v.shape[2]), torch.empty(q.shape[:2])
        scaled, exact = q.float() * (scale * _LOG2_E), k.float()
        for block, rows in zip(blocks, _rows(blocks), strict=True):
            keys, values = exact.index_select(1, block.keys), v.index_select(1, block.keys)
            for head in range(len(q)):
                scores = _scores(keys[head], scaled[head, rows], block)
                largest = scores.amax(0)
                total = scores.sub_(largest).exp2_().sum(0)
                summed = onednn_linear(values[head].T, scores.to(q.dtype).T)
                output[head, rows] = (summed / total).T
                log_totals[head, rows] = total.log2_().add_(largest)
        ctx.save_for_backward(q, k, v, output, log_totals)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, output, log_totals), grad = ctx.saved_tensors, grads[0].contiguous()
        scaled, exact = q.float() * (ctx.scale * _LOG2_E), k.float()
        shifts, offsets = -log_totals, -(grad.float() * output).sum(-1)
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros(k.shape), torch.zeros(v.shape)
        for block, rows in zip(ctx.blocks, _rows(ctx.blocks), strict=True):
            keys, rounded, values = (x.index_select(1, block.keys) for x in (exact, k, v))
            for head in range(len(q)):
                queries, above = q[head, rows], grad[head, rows]
                scores = _scores(keys[head], scaled[head, rows], block, shifts[head, rows])
                weights = scores.exp2_().to(q.dtype)
                grad_scores = onednn_linear(values[head], above, offsets[head, rows]).mul_(weights)
                grad_q[head, rows] = onednn_linear(rounded[head].T, grad_scores.T).T
                grad_k[head].index_add_(
                    0, block.keys, onednn_linear(grad_scores, queries.T).float()
                )
                grad_v[head].index_add_(0, block.keys, onednn_linear(weights, above.T).float())
        return grad_q.mul_(ctx.scale), grad_k.mul_(ctx.scale), grad_v, None, None


def _rows(blocks: Sequence[QueryBlock]) -> list[slice]:
    rows, start = [], 0
    for block in blocks:
        rows.append(slice(start, start := start + block.mask.shape[1]))
    return rows


def _scores(
    keys: Tensor, queries: Tensor, block: QueryBlock, shift: Tensor | None = None
) -> Tensor:
    scores = onednn_linear(keys, queries, shift)
    scores[len(keys) - len(block.mask) :] += block.mask
    return scores
