"""The policy loss, a token at a time."""

import torch
from torch import Tensor

# PPO's clip leaves the ratio unbounded where the advantage is negative, and one stale token could
# then outweigh a batch. The second bound is that of dual-clip PPO (Ye et al., 2020).
_LARGEST_RATIO = 3.0


def clipped_loss(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether a bound took its gradient away.

    The ratio is to the weights that sampled the token, whichever version they were, so it corrects
    for staleness and for repeated updates alike.
    """
    log_ratio = logprobs - sampler_logprobs
    # min(r A, clip(r) A), with r bounded before exp so that it cannot overflow.
    lowest = torch.where(advantages > 0, 0, 1 - clip).log()
    highest = torch.where(advantages > 0, 1 + clip, _LARGEST_RATIO).log()
    bounded = log_ratio.clamp(lowest, highest)
    return -bounded.exp() * advantages, bounded != log_ratio
