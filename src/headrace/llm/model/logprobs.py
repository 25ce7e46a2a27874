"""From hidden states to the logprobs of chosen tokens, with only a chunk of logits in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headrace.llm.model.packing import Ints
from headrace.llm.model.parts import Model
from headrace.llm.types import Sampling

LOGITS_AT_ONCE = 1 << 25
# Each chunk reads the whole head and adds a gradient of that size, so a GPU needs larger chunks.
_LOGITS_AT_ONCE_ON_A_GPU = 1 << 28


def head(model: Model, hidden: Tensor, linear: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Return float32 logits for hidden states. `linear` replaces the model's output layer."""
    config = model.config.get_text_config()
    logits: Tensor = (linear or model.get_output_embeddings())(hidden).float()
    scale = getattr(config, "logit_scale", None) or 1
    scale /= getattr(config, "logits_scaling", None) or 1
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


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


def chosen_logprobs(
    to_logits: Callable[[Tensor], Tensor],
    states: Tensor,
    nodes: Ints,
    tokens: Tensor,
    sampling: Sampling,
    size: int,
    *,
    uncut: bool = False,
) -> tuple[Tensor, ...]:
    """Return the logprob of each `tokens[i]` after `states[nodes[i]]`, and the entropy there.

    With `uncut`, a third tensor has the logprobs without top-k and top-p. Logits are computed for
    `size` states at a time. The chunks are planned on the CPU, so nothing here waits for the GPU.
    """
    order = np.argsort(np.asarray(nodes), kind="stable")
    needed, rows = np.unique(np.asarray(nodes)[order], return_inverse=True)
    counts = np.bincount(rows // size).tolist()
    choose: Any = _LogSoftmaxGather.apply

    def tensor(values: Ints) -> Tensor:
        return torch.from_numpy(values).to(states.device)

    def score(chunk: Tensor, rows: Tensor, tokens: Tensor) -> Any:
        logits = to_logits(chunk)
        scores = choose(logits, rows, tokens, sampling)
        if uncut:
            return *scores, choose(logits, rows, tokens, Sampling(sampling.temperature))[0]
        return scores

    *earlier, last = zip(
        states.index_select(0, tensor(needed)).split(size),
        tensor(rows % size).split(counts),
        tokens[tensor(order)].split(counts),
        strict=True,
    )
    # The backward pass starts with the last chunk, so only the others need recomputing.
    scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier] + [score(*last)]
    unsort = tensor(np.argsort(order))
    return tuple(torch.cat(parts).index_select(0, unsort) for parts in zip(*scores, strict=True))


class _LogSoftmaxGather(torch.autograd.Function):
    """Log-softmax and gather as one operation, which saves several passes over the logits."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, sampling: Sampling
    ) -> tuple[Tensor, Tensor]:
        log_p, dropped = log_distribution(logits, sampling)
        chosen, p = log_p[rows, tokens], log_p.exp()
        if dropped is not None:
            p.masked_fill_(dropped, 0)
        entropy = -log_p.mul_(p).nansum(-1)[rows]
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
