"""Attention from a padded batch of queries to their slots in the KV cache.

There are two ways to read the slots. Gathering them into a dense batch works everywhere. On a CPU
that copy costs as much as the attention, so decoding rows read their slots in place instead.
"""

import warnings
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.llm.engines.native.storage import LayerCache
from headrace.llm.model.attention import (
    Options,
    additive_mask,
    attention_scores,
    attention_weights,
    masked_attention,
    prefers_plain_products,
)

# In place, each query head reads its key head again. With more than this, gathering is faster.
_MOST_HEADS_FOR_A_KEY = 4


def can_read_in_place(q: Tensor, stored: LayerCache) -> bool:
    """`q` has the shape (tokens, heads, head_dim)."""
    is_cpu_float32 = q.device.type == "cpu" and q.dtype == torch.float32
    return is_cpu_float32 and q.shape[1] <= _MOST_HEADS_FOR_A_KEY * len(stored.keys)


@dataclass
class Bucket:
    """A batch of sequences, for layers whose caches have one shape."""

    slots: Tensor
    """Of shape (rows, keys)."""
    allowed: Tensor
    """Of shape (rows, queries, keys)."""
    shared: Tensor | None = None
    """The slots of a prefix that every row sees before its own. Needs one query in each row."""
    in_place: bool = False
    """Needs one query in each row, and `can_read_in_place`."""
    _mask: Tensor | None = field(default=None, init=False)
    _pattern: Tensor | None = field(default=None, init=False)
    _own_rows: Tensor | None = field(default=None, init=False)

    def attend(self, q: Tensor, stored: LayerCache, options: Options) -> Tensor:
        """Map queries of shape (rows * queries, heads, head_dim) to outputs in the same order."""
        (rows, queries, _), heads = self.allowed.shape, len(stored.keys)
        if self._mask is None:
            copies = q.shape[1] // heads if queries > 1 else 1
            self._mask = additive_mask(self.allowed.repeat(1, copies, 1)[:, None], q.dtype)
        is_plain_decode = queries == 1 and prefers_plain_products(q)
        if not (self.in_place or is_plain_decode) and self.shared is None:
            k, v = (self._own(x).transpose(0, 1) for x in stored)
            q = q.unflatten(0, (rows, queries)).transpose(1, 2)
            return masked_attention(q, k, v, self._mask, options).flatten(0, 1)
        # From here on, tensors start with (key heads, rows, query heads for each key head).
        q = (q * options.scale).unflatten(1, (heads, -1)).transpose(0, 1).contiguous()
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.view(heads, 1, -1, 1))
        scores, mask = self._scores(q, stored.keys, options), self._mask.transpose(0, 1)
        if self.shared is None:
            weights = attention_weights([scores], mask, options).to(q.dtype)
            output = self._output(weights, stored.values)
        else:
            k, v = (x.index_select(1, self.shared) for x in stored)
            common = torch.unflatten(attention_scores(q.flatten(1, 2), k, options), 1, (rows, -1))
            weights = attention_weights([common, scores], mask, options).to(q.dtype)
            output = self._output(weights[..., len(self.shared) :], stored.values)
            output.flatten(1, 2).baddbmm_(weights[..., : len(self.shared)].flatten(1, 2), v)
        return output.transpose(0, 1).flatten(1, 2)

    def _scores(self, q: Tensor, keys: Tensor, options: Options) -> Tensor:
        if not self.in_place:
            return attention_scores(q, self._own(keys), options)
        if self._pattern is None:
            self._pattern = _pattern(self.slots, keys, q.shape[2])
        table = keys.flatten(0, 1).T
        sampled = torch.sparse.sampled_addmm(self._pattern, q.flatten(0, 2), table, beta=0)
        scores: Tensor = sampled.values().view(*q.shape[:3], -1)
        return scores

    def _output(self, weights: Tensor, values: Tensor) -> Tensor:
        if self._pattern is None:
            return weights @ self._own(values)
        flat = weights.flatten(0, 2)
        read = self._pattern.col_indices().view_as(flat)
        summed = F.embedding_bag(read, values.flatten(0, 1), per_sample_weights=flat, mode="sum")
        return summed.view(*weights.shape[:3], -1)

    def _own(self, stored: Tensor) -> Tensor:
        """Gather `slots`. A CPU uses several threads for that only along the first dimension."""
        if self._own_rows is None:
            self._own_rows = _in_every_head(self.slots, stored).flatten()
        rows = stored.flatten(0, 1).index_select(0, self._own_rows)
        return rows.view(len(stored), *self.slots.shape, -1)


def _in_every_head(slots: Tensor, stored: Tensor) -> Tensor:
    """Return the rows of `stored.flatten(0, 1)` that hold the slots, with heads first."""
    heads, size, _ = stored.shape
    return slots + size * torch.arange(heads, device=slots.device)[:, None, None]


def _pattern(slots: Tensor, keys: Tensor, copies: int) -> Tensor:
    """Return a sparse matrix with a row for each query head, and an entry for each key it reads.

    The product that samples it visits entries one by one, so they need not be sorted or distinct.
    """
    heads, size, _ = keys.shape
    columns = _in_every_head(slots, keys)[:, :, None].expand(-1, -1, copies, -1).flatten()
    starts = torch.arange(0, len(columns) + 1, slots.shape[1])
    shape = len(starts) - 1, heads * size
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        values = torch.zeros(len(columns))
        return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)
