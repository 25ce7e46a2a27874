"""Attention from a padded batch of queries to their slots in the KV cache.

There are two ways to read the slots. Gathering them into a dense batch works everywhere. On a CPU
that copy costs as much as the attention, so decoding rows read their slots in place instead.
"""

import warnings
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.llm.model.attention import Options, additive_mask, attention_weights, masked_attention

# In place, each query head reads its key head again. With more than this, gathering is faster.
_MOST_HEADS_FOR_A_KEY = 4


def can_read_in_place(q: Tensor, stored: Tensor) -> bool:
    """`q` has the shape (tokens, heads, head_dim), and `stored` is a layer's cache."""
    is_cpu_float32 = q.device.type == "cpu" and q.dtype == torch.float32
    has_few_heads = q.shape[1] <= _MOST_HEADS_FOR_A_KEY * stored.shape[1]
    return is_cpu_float32 and has_few_heads and stored.shape[2] == 2 * q.shape[2]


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

    def attend(self, q: Tensor, stored: Tensor, options: Options) -> Tensor:
        """Map queries of shape (rows * queries, heads, head_dim) to outputs in the same order."""
        (rows, queries, _), (_, heads, width) = self.allowed.shape, q.shape
        if self._mask is None:
            copies = heads // stored.shape[1] if queries > 1 else 1
            self._mask = additive_mask(self.allowed.repeat(1, copies, 1)[:, None], q.dtype)
        if self.in_place:
            if self._pattern is None:
                self._pattern = _pattern(self.slots, stored, heads)
            own: _Keys = _InPlace(stored.view(-1, width), self._pattern)
        else:
            own = _Gathered(stored, self.slots, width)
            if self.shared is None:
                q = q.unflatten(0, (rows, queries)).transpose(1, 2)
                return masked_attention(q, own.k, own.v, self._mask, options).flatten(0, 1)
        # With key heads first, the shared prefix takes one matrix product for each of them.
        q = (q * options.scale).unflatten(1, (stored.shape[1], -1)).transpose(0, 1).contiguous()
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.view(len(q), 1, -1, 1))
        scores, mask = own.scores(q), self._mask.transpose(0, 1)
        if self.shared is None:
            output = own.output(attention_weights([scores], mask, options))
        else:
            prefix = stored.index_select(0, self.shared).transpose(0, 1)
            common = (q.flatten(1, 2) @ prefix[..., :width].mT).unflatten(1, (rows, -1))
            weights = attention_weights([common, scores], mask, options).to(q.dtype)
            output = own.output(weights[..., len(self.shared) :])
            common = weights[..., : len(self.shared)].flatten(1, 2)
            output.flatten(1, 2).baddbmm_(common, prefix[..., width:])
        return output.transpose(0, 1).flatten(1, 2)


class _Keys(Protocol):
    """Each row's own keys and values. Tensors start with (key heads, rows, heads for a key)."""

    def scores(self, q: Tensor) -> Tensor: ...

    def output(self, weights: Tensor) -> Tensor: ...


class _Gathered:
    def __init__(self, stored: Tensor, slots: Tensor, width: int) -> None:
        both = stored.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
        self.k, self.v = both[..., :width], both[..., width:]

    # A head at a time, because one product over all of them would first copy the keys.
    def scores(self, q: Tensor) -> Tensor:
        return torch.stack([own @ self.k[:, head].mT for head, own in enumerate(q)])

    def output(self, weights: Tensor) -> Tensor:
        return torch.stack([own @ self.v[:, head] for head, own in enumerate(weights)])


class _InPlace:
    """The cache as a table in which each key's row is followed by its value's."""

    def __init__(self, table: Tensor, pattern: Tensor) -> None:
        self._table, self._pattern = table, pattern

    def scores(self, q: Tensor) -> Tensor:
        sampled = torch.sparse.sampled_addmm(self._pattern, q.flatten(0, 2), self._table.T, beta=0)
        scores: Tensor = sampled.values().view(*q.shape[:3], -1)
        return scores

    def output(self, weights: Tensor) -> Tensor:
        flat = weights.flatten(0, 2)
        keys = self._pattern.col_indices().view_as(flat)
        summed = F.embedding_bag(keys, self._table[1:], per_sample_weights=flat, mode="sum")
        return summed.view(*weights.shape[:3], -1)


def _pattern(slots: Tensor, stored: Tensor, heads: int) -> Tensor:
    """Return a sparse matrix with a row for each query head, and an entry for each key it reads.

    The product that samples it visits entries one by one, so they need not be sorted or distinct.
    """
    size, key_heads, _ = stored.shape
    keys = 2 * (slots * key_heads + torch.arange(key_heads)[:, None, None])
    columns = keys[:, :, None].expand(-1, -1, heads // key_heads, -1).flatten()
    starts = torch.arange(0, len(columns) + 1, slots.shape[1])
    shape = len(starts) - 1, 2 * size * key_heads
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        values = torch.zeros(len(columns))
        return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)
