"""Drawing tokens from logits, with each completion's own random numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from headrace.diagnose.failure import Failure, RunError
from headrace.llm.model.logprobs import log_distribution, probabilities, slices
from headrace.llm.types import Sampling

# A running sum over the whole vocabulary is slow, so a draw finds its block first.
_BLOCK = 256


class Drawn(NamedTuple):
    """What was sampled. Each list is indexed by row, then by step, and then by sample."""

    tokens: list[list[list[int]]]
    logprobs: list[list[list[float]]]
    entropies: list[list[float]]


class TokenSampler:
    """Samples one or more steps of the same rows. Nothing waits for the device until `drawn`.

    Every completion supplies its own random numbers, so its tokens do not depend on what else is
    in the batch. The model's own generation defaults are never used.
    """

    def __init__(
        self, samplings: Sequence[Sampling], draws: NDArray[np.float64], device: torch.device
    ) -> None:
        """`draws` are uniform in [0, 1), and have the shape (steps, rows, samples)."""
        # Shares lie in (0, 1], so a token with no probability is never reached.
        self._shares = torch.from_numpy(1 - draws).float().to(device)
        kinds = dict.fromkeys(samplings)
        rows = [[at for at, own in enumerate(samplings) if own == kind] for kind in kinds]
        self._rows = {k: torch.tensor(x, device=device) for k, x in zip(kinds, rows, strict=True)}
        self._places = torch.cat(list(self._rows.values())).argsort()
        self._steps: list[Sequence[Tensor]] = []

    def __call__(self, logits: Tensor) -> Tensor:
        """Sample the next step, and return the token of each row's first sample."""
        shares = self._shares[len(self._steps)]
        if len(self._rows) == 1:
            step: Sequence[Tensor] = _sample(logits, next(iter(self._rows)), shares)
        else:
            parts = [_sample(logits[at], kind, shares[at]) for kind, at in self._rows.items()]
            step = [torch.cat(values)[self._places] for values in zip(*parts, strict=True)]
        self._steps.append(step)
        return step[0][:, 0]

    def drawn(self) -> Drawn:
        return Drawn(*(torch.stack(x, 1).tolist() for x in zip(*self._steps, strict=True)))


def require_finite(logprob: float) -> None:
    if not math.isfinite(logprob):
        summary = "the model's logits are not finite, so nothing can be sampled"
        fix = "lower learner.lr if training has diverged; else check the model's weights"
        raise RunError(Failure("nonfinite", summary, fix=fix))


def _sample(logits: Tensor, sampling: Sampling, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens and their logprobs, each shaped like `shares`, and each row's entropy."""
    parts = [_sample_slice(logits[rows], sampling, shares[rows]) for rows in slices(logits)]
    tokens, logprobs, entropy = map(torch.cat, zip(*parts, strict=True))
    return tokens, logprobs, entropy


def _sample_slice(logits: Tensor, sampling: Sampling, shares: Tensor) -> tuple[Tensor, ...]:
    if not sampling.temperature:
        tokens = logits.argmax(-1, keepdim=True).expand_as(shares)
        return tokens, logits.log_softmax(-1).gather(1, tokens), logits.new_zeros(len(logits))
    log_p, dropped = log_distribution(logits, sampling)
    p = probabilities(log_p, dropped)
    whole = p.shape[1] - p.shape[1] % _BLOCK
    blocks = p[:, :whole].unflatten(1, (whole // _BLOCK, _BLOCK)).sum(-1)
    blocks = torch.cat([blocks, p[:, whole:].sum(-1, keepdim=True)], 1)
    block, within = _search(blocks[:, None], shares)
    columns = block[..., None] * _BLOCK + torch.arange(_BLOCK, device=p.device)
    inside = columns.clamp(max=p.shape[1] - 1)
    weights = p.gather(1, inside.flatten(1)).view_as(columns).masked_fill_(columns != inside, 0)
    tokens = inside.gather(2, _search(weights, within)[0][..., None])[..., 0]
    logprobs = log_p.gather(1, tokens)
    return tokens, logprobs, -log_p.mul_(p).nansum(-1)


def _search(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Find where the running sum reaches each share of the total, and how far into that weight.

    A weight of 0 is never chosen, although on CUDA the sum can rise there by a rounding error.
    """
    sums = weights.cumsum(-1).masked_fill_(weights == 0, 0).cummax(-1).values
    targets = shares[..., None] * sums[..., -1:]
    index = ((sums < targets) | (sums == 0)).sum(-1, keepdim=True).clamp_(max=sums.shape[-1] - 1)
    bounds = F.pad(sums, (1, 0)).expand(*shares.shape, -1)
    low, high = bounds.gather(2, index), bounds.gather(2, index + 1)
    return index[..., 0], ((targets - low) / (high - low))[..., 0]
