"""The logprobs of chosen tokens, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_AT_ONCE = 1 << 25


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    """The one definition of the policy, for the sampler and the learner."""
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, -1)


def chosen_logprobs(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    nodes: Tensor,
    tokens: Tensor,
    temperature: float,
    vocabulary: int,
) -> tuple[Tensor, Tensor]:
    """The logprob of `tokens[i]` after `states[nodes[i]]`, and the entropy there."""
    needed, rows = nodes.unique(return_inverse=True)
    size = max(LOGITS_AT_ONCE // vocabulary, 1)

    def score(chunk: Tensor, rows: Tensor, tokens: Tensor) -> Any:
        return _Choose.apply(head(chunk), rows, tokens, temperature)  # type: ignore[no-untyped-call]

    logprobs, entropy = torch.zeros(2, len(nodes), device=states.device).unbind()
    chunks = states.index_select(0, needed).split(size)
    for index, chunk in enumerate(chunks):
        own = (rows // size == index).nonzero()[:, 0]
        arguments = chunk, rows[own] - index * size, tokens[own]
        # The backward pass starts with the last chunk; the others' logits are computed again.
        last = index == len(chunks) - 1
        scores = score(*arguments) if last else checkpoint(score, *arguments, use_reentrant=False)
        logprobs, entropy = (
            logprobs.index_put((own,), scores[0]),
            entropy.index_put((own,), scores[1]),
        )
    return logprobs, entropy


class _Choose(torch.autograd.Function):
    """Log-softmax and gather in one, which saves several passes over the logits."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        log_p = log_distribution(logits, temperature)
        chosen, p = log_p[rows, tokens], log_p.exp()
        entropy = -log_p.mul_(p).nansum(-1)[rows]
        ctx.save_for_backward(p, rows, tokens)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        p, rows, tokens = ctx.saved_tensors
        grad = grads[0] / ctx.temperature
        per_row = grad.new_zeros(len(p)).index_add_(0, rows, grad)
        grad_logits = p.mul_(-per_row[:, None]).index_put_((rows, tokens), grad, accumulate=True)
        return grad_logits, None, None, None
