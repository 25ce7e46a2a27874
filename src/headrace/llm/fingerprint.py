"""A cheap witness that two copies of a tensor are the same version."""

import torch
from torch import Tensor


def fingerprint(tensor: Tensor, dtype: torch.dtype) -> int:
    """An exact sum over the first column, or over a whole vector, rounded to `dtype`."""
    sample = tensor.detach()[..., 0] if tensor.dim() > 1 else tensor.detach()
    values = sample.to(dtype).float().cpu()
    # A sum of bits is the same in any order. Devices differ on -0.0 and on subnormal numbers.
    values = values.where(values.abs() >= torch.finfo(torch.float32).tiny, 0.0)
    return int(values.view(torch.int32).sum(dtype=torch.int64))
