"""An optional speed-up for GPUs: the softmax over the vocabulary, fused by `torch.compile`.

Eager code makes several float32 copies of the logits, and reads each one back. The compiled
kernels read the head's own output, and write only its gradient.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.llm.model.capabilities import agrees
from headrace.llm.model.logprobs import HeadScaling, Score, scores
from headrace.llm.types import Sampling
from headrace.log import logger
from headrace.watchdog import heartbeat

# Compiling takes longer than a small vocabulary could ever repay.
_SMALLEST_VOCABULARY = 16_384
_PROBE_ROWS, _PROBE_TOKENS = 37, 53


def suits(device: torch.device, vocabulary: int, sampling: Sampling) -> bool:
    is_whole = sampling == Sampling(sampling.temperature)
    return device.type == "cuda" and vocabulary >= _SMALLEST_VOCABULARY and is_whole


def compile_if_possible(
    scaling: HeadScaling, temperature: float, like: Tensor
) -> tuple[Score | None, list[str]]:
    """Return the fused scores if they match the eager ones, or else a note that says why not.

    They take the output layer's product, whose dtype, device and width `like` has.
    """

    def eager(product: Tensor, rows: Tensor, tokens: Tensor) -> Sequence[Tensor]:
        return scores(scaling.logits(product), rows, tokens, Sampling(temperature))

    compiled = torch.compile(functools.partial(_plain_scores, scaling, temperature))

    def fused(product: Tensor, rows: Tensor, tokens: Tensor) -> Sequence[Tensor]:
        if len(product) < 2 or len(rows) < 2 or not product.requires_grad:
            return eager(product, rows, tokens)  # each would be compiled again, in mid-run
        rows, tokens = rows.clone(), tokens.clone()  # and so would a view
        for tensor in (product, rows, tokens):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.autocast(product.device.type, enabled=False):
            found: Sequence[Tensor] = compiled(product, rows, tokens)
        return found

    try:
        pairs = zip(_probe(fused, like), _probe(eager, like), strict=True)
        if all(agrees(actual, expected, like.dtype) for actual, expected in pairs):
            return fused, []
        problem = "it gives other logprobs"
    except Exception as error:
        logger.debug("the head could not be compiled", exc_info=True)
        problem = f"torch.compile failed ({type(error).__name__}); it needs Triton and a C compiler"
    finally:
        heartbeat.beat()
    return None, [f"the learner's softmax is not fused, as {problem}"]


def _plain_scores(
    scaling: HeadScaling, temperature: float, product: Tensor, rows: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    logits = scaling.logits(product) / temperature
    total = logits.logsumexp(-1)
    log_p = (logits - total[:, None]).detach()
    entropy = -(log_p.exp() * log_p).nansum(-1)
    chosen = scaling.logits(product[rows, tokens]) / temperature
    return chosen - total[rows], entropy[rows]


def _probe(score: Score, like: Tensor) -> Sequence[Tensor]:
    """Return logprobs, entropies and a gradient, for fixed inputs."""
    generator = torch.Generator().manual_seed(0)
    product = torch.randn(_PROBE_ROWS, like.shape[-1], generator=generator).mul_(3).to(like)
    steps = torch.arange(_PROBE_TOKENS, device=like.device)
    leaf = product.requires_grad_()
    with torch.enable_grad():
        logprobs, entropy = score(leaf.clone(), steps % _PROBE_ROWS, steps % like.shape[-1])
        (gradient,) = torch.autograd.grad(logprobs, leaf, steps.float().cos())
    return logprobs.detach(), entropy, gradient.float()
