"""From hidden states to the logprobs of chosen tokens, with only a chunk of logits in memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headrace.llm.model.packing import Ints
from headrace.llm.model.parts import Model
from headrace.llm.types import Sampling

LOGITS_AT_ONCE = 1 << 26
# Each chunk reads the whole head and adds a gradient of that size, so a GPU needs larger chunks.
_LOGITS_AT_ONCE_ON_A_GPU = 1 << 28
_LOGITS_IN_A_CPUS_CACHE = 400_000


Score = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]
"""Like `scores`, from a chunk of states or logits, the row of each token, and the tokens."""


class HeadScaling(NamedTuple):
    """What a model does to the product of its output layer to get its logits."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Model) -> "HeadScaling":
        config = model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or 1
        scale /= getattr(config, "logits_scaling", None) or 1
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, product: Tensor) -> Tensor:
        logits = product.float() if self.scale == 1 else product.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def head(model: Model, hidden: Tensor) -> Tensor:
    """Return float32 logits for hidden states."""
    return HeadScaling.of(model).logits(model.get_output_embeddings()(hidden))


def rows_at_once(vocabulary: int, budget: int, *, on_cpu: bool) -> int:
    """Return the number of tokens in a chunk of logits. On a GPU, `budget` limits it too."""
    if on_cpu:
        return max(LOGITS_AT_ONCE // vocabulary, 1)
    return max(min(_LOGITS_AT_ONCE_ON_A_GPU // vocabulary, budget // 2), 1)


def log_distribution(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """Return the policy's logprobs, and a mask of the tokens that top-k and top-p drop, if any.

    This is the one definition of the policy, for both the sampler and the learner. The
    probabilities of the tokens that are kept sum to 1. Dropped tokens keep finite logprobs, because
    older weights may have sampled one.
    """
    temperature, top_p, top_k = sampling
    log_p = torch.log_softmax(logits if temperature == 1 else logits / temperature, -1)
    if top_p == 1 and not top_k:
        return log_p, None
    ranked = log_p.topk(min(top_k or log_p.shape[1], log_p.shape[1])).values
    floor = ranked[:, -1:]
    if top_p < 1:
        p = ranked.softmax(-1)
        floor = ranked.gather(1, (p.cumsum(-1) - p < top_p).sum(-1, keepdim=True).clamp(min=1) - 1)
    dropped = log_p < floor
    return log_p - log_p.masked_fill(dropped, -torch.inf).logsumexp(-1, keepdim=True), dropped


def probabilities(log_p: Tensor, dropped: Tensor | None) -> Tensor:
    """Take the result of `log_distribution`. On a CPU, `softmax` is faster than `exp`."""
    return (log_p if dropped is None else log_p.masked_fill(dropped, -torch.inf)).softmax(-1)


def slices(logits: Tensor) -> list[slice]:
    """Divide the rows so that, on a CPU, several passes over a slice all find it in the cache."""
    rows, vocabulary = logits.shape
    size = max(_LOGITS_IN_A_CPUS_CACHE // vocabulary, 1) if logits.is_cpu else rows
    return [slice(start, start + size) for start in range(0, rows, size)]


def chosen_logprobs(
    score: Score, states: Tensor, nodes: Ints, tokens: Tensor, size: int
) -> tuple[Tensor, ...]:
    """Return what `score` gives for each `tokens[i]` after `states[nodes[i]]`.

    It gets `size` states at a time. The chunks are planned on the CPU, so nothing here waits for
    the GPU.
    """
    order = np.argsort(np.asarray(nodes), kind="stable")
    needed, rows = np.unique(np.asarray(nodes)[order], return_inverse=True)
    # The backward pass starts with the last chunk, so only the others are computed twice. The
    # first is therefore the short one.
    starts = np.arange(len(needed) - size, -size, -size)[::-1].clip(0)
    chunks = np.searchsorted(starts, rows, "right") - 1
    counts = np.bincount(chunks).tolist()

    def tensor(values: Ints) -> Tensor:
        return torch.from_numpy(values).to(states.device)

    *earlier, last = zip(
        states.index_select(0, tensor(needed)).split(np.diff([*starts, len(needed)]).tolist()),
        tensor(rows - starts[chunks]).split(counts),
        tokens[tensor(order)].split(counts),
        strict=True,
    )
    scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier] + [score(*last)]
    unsort = tensor(np.argsort(order))
    return tuple(torch.cat(parts).index_select(0, unsort) for parts in zip(*scores, strict=True))


def scores(
    logits: Tensor, rows: Tensor, tokens: Tensor, sampling: Sampling, *, uncut: bool = False
) -> Sequence[Tensor]:
    """Return the logprob of each `tokens[i]` in `logits[rows[i]]`, and the entropy there.

    With `uncut`, a third tensor has the logprobs without top-k and top-p.
    """
    choose: Any = _LogSoftmaxGather.apply
    found: Sequence[Tensor] = choose(logits, rows, tokens, sampling)
    if uncut:
        return *found, choose(logits, rows, tokens, Sampling(sampling.temperature))[0]
    return found


class _LogSoftmaxGather(torch.autograd.Function):
    """Log-softmax and gather as one operation, which saves several passes over the logits."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, sampling: Sampling
    ) -> tuple[Tensor, Tensor]:
        p, chosen, entropies = torch.empty_like(logits), logits.new_empty(len(rows)), []
        for part in slices(logits):
            log_p, dropped = log_distribution(logits[part], sampling)
            # A later slice overwrites what this one gives for rows beyond its own.
            own = log_p[(rows - part.start).clamp_(0, len(log_p) - 1), tokens]
            chosen = own.where(rows >= part.start, chosen)
            p[part] = probabilities(log_p, dropped)
            entropies.append(-log_p.mul_(p[part]).nansum(-1))
        entropy = torch.cat(entropies)[rows]
        ctx.save_for_backward(p, rows, tokens)
        ctx.temperature = sampling.temperature
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        p, rows, tokens = ctx.saved_tensors
        grad = grads[0] / ctx.temperature
        per_row = grad.new_zeros(len(p)).index_add_(0, rows, grad)
        grad_logits = p.mul_(-per_row[:, None]).index_put_((rows, tokens), grad, accumulate=True)
        return grad_logits, None, None, None
