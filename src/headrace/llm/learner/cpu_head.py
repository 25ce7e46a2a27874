"""An optional speed-up for CPUs: the softmax over the vocabulary, in the memory of the logits.

The general path makes float32 copies of the logits, and temporaries for every few rows of them,
which fragment the heap. This one allocates only two small buffers that stay in the CPU's cache.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.llm.model.logprobs import HeadScaling, Score, slices
from headrace.llm.types import Sampling

_LN_2 = math.log(2)  # `exp2` is several times as fast as `exp`


def suits(device: torch.device, scaling: HeadScaling, sampling: Sampling) -> bool:
    is_whole = sampling == Sampling(sampling.temperature)
    return device.type == "cpu" and is_whole and not scaling.softcap


def scorer(scaling: HeadScaling, temperature: float) -> Score:
    """Return the scores of the output layer's product. They overwrite that product."""

    def score(product: Tensor, rows: Tensor, tokens: Tensor) -> Sequence[Tensor]:
        function: Any = _InPlaceScores.apply
        found: Sequence[Tensor] = function(product, rows, tokens, scaling.scale / temperature)
        return found

    return score


class _InPlaceScores(torch.autograd.Function):
    """The product becomes the unnormalised probabilities, and then its own gradient."""

    @staticmethod
    def forward(
        ctx: Any, product: Tensor, rows: Tensor, tokens: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        chosen, parts = product[rows, tokens].float(), slices(product)
        largest, totals, moments = torch.empty(3, len(product))
        buffers = torch.empty(2, *product[parts[0]].shape)
        for part in parts:
            logits, weights = buffers[:, : len(largest[part])]
            torch.amax(logits.copy_(product[part]), -1, out=largest[part])
            logits.sub_(largest[part, None]).mul_(scale / _LN_2)
            torch.sum(torch.exp2(logits, out=weights), -1, out=totals[part])
            torch.nansum(logits.mul_(weights), -1, out=moments[part])
            product[part] = weights
        logprobs = (chosen - largest[rows]) * scale - totals.log()[rows]
        entropy = (totals.log() - _LN_2 * moments / totals)[rows]
        ctx.save_for_backward(product, rows, tokens, totals, logprobs.exp())
        ctx.scale = scale
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (weights, rows, tokens, totals, p), grad = ctx.saved_tensors, grads[0] * ctx.scale
        per_row = torch.zeros_like(totals).index_add_(0, rows, grad)
        result = weights.mul_((-per_row / totals).to(weights.dtype)[:, None])
        # At a likely token two terms nearly cancel, so these entries are summed in float32.
        _, entry = (rows * weights.shape[1] + tokens).unique(return_inverse=True)
        own = torch.zeros_like(grad).index_add_(0, entry, grad)[entry]
        result[rows, tokens] = (own - per_row[rows] * p).to(weights.dtype)
        return result, None, None, None
