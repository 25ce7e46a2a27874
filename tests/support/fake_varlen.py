"""`torch.nn.attention.varlen.varlen_attn` on a CPU, as its documentation describes it.

Where a sequence has more keys than queries, flash attention aligns the mask at their ends.
"""

import contextlib
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F

from headrace.llm.model import varlen_attention


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa=False
):
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
    (left, right), outputs = window_size, []
    for (a, b), (c, d) in zip(pairwise(cu_seq_q), pairwise(cu_seq_k), strict=True):
        distance = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        allowed = ((distance <= left) | (left < 0)) & ((-distance <= right) | (right < 0))
        q, k, v = (x.transpose(0, 1) for x in (query[a:b], key[c:d], value[c:d]))
        output = F.scaled_dot_product_attention(
            q, k, v, allowed, scale=scale, enable_gqa=enable_gqa
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@contextlib.contextmanager
def installed(kernel=varlen_attn):
    """Make learners on a CPU take the path that they take on a GPU."""
    changes = {"_kernel": lambda: kernel, "_has_kernel": lambda device, dtype: True}
    with mock.patch.multiple(varlen_attention, **changes):
        yield
