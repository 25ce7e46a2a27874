"""Attention over a tree of short sequences, with all of its blocks of queries in one batch.

On a CPU, so small a block takes longer to call than to compute, and cannot keep two threads busy.
The attention weights are kept for the backward pass, which is why the sequences must be short.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headrace.llm.model.attention import Options, additive_mask, attention_scores, attention_weights

LONGEST_SEQUENCE = 128
MOST_QUERIES = 64
"""In a block. Larger ones would mostly multiply a branch's queries with other branches' keys."""


class BlockBatch:
    """The padded blocks of one tree, for the layers with one window and one number of heads."""

    def __init__(self, blocks: Iterable[tuple[Tensor, Tensor]], q: Tensor, k: Tensor) -> None:
        """A block is the nodes that it sees, and which of its queries sees which of them."""
        seen, allowed = zip(*blocks, strict=True)
        keys, sizes = pad_sequence(list(seen), batch_first=True), torch.tensor([*map(len, allowed)])
        # A short block is padded with its last query.
        offsets = torch.arange(int(sizes.max())).minimum(sizes[:, None] - 1)
        visible = torch.zeros(*offsets.shape, keys.shape[1], dtype=torch.bool)
        for padded, own, rows in zip(visible, allowed, offsets, strict=True):
            padded[:, : own.shape[1]] = own[rows]
        # These index a tensor's (token, head) rows, by key head, block, query head and then query.
        heads = torch.arange(q.shape[1]).view(k.shape[1], 1, -1, 1)
        queries = ((sizes.cumsum(0) - sizes)[:, None] + offsets)[:, None] * q.shape[1] + heads
        self._queries = queries.flatten()
        self._keys = (keys * k.shape[1] + torch.arange(k.shape[1])[:, None, None]).flatten()
        self._places = torch.empty(q.shape[1] * q.shape[2], dtype=torch.int64)
        self._places[self._queries] = torch.arange(len(self._queries))
        self._mask = additive_mask(visible.repeat(k.shape[1], heads.shape[2], 1), q.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """Map inputs of (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
        queries = self._batch(q, self._queries)
        keys, values = self._batch(k, self._keys), self._batch(v, self._keys)
        scores = attention_scores(queries * options.scale, keys, options)
        weights = attention_weights([scores], self._mask, options).to(v.dtype)
        output = (weights @ values).flatten(0, 1).index_select(0, self._places)
        return output.view(1, q.shape[2], q.shape[1], -1)

    def _batch(self, x: Tensor, rows: Tensor) -> Tensor:
        chosen = x[0].transpose(0, 1).flatten(0, 1).index_select(0, rows)
        return chosen.view(len(self._mask), -1, x.shape[-1])
