"""Planning a step's attention over the paged KV cache.

Sequences of similar length form a bucket, so the work follows their real lengths. A long prefix
that decoding rows share is read once, and multiplied with all of their queries together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.llm.engines.native.buckets import Bucket, can_read_in_place
from headrace.llm.engines.native.cache import NO_SLOTS, PADDING_SLOT
from headrace.llm.engines.native.storage import LayerCache
from headrace.llm.model.attention import Options
from headrace.llm.model.packing import Ints, similar_lengths

_SHORTEST_SHARED = 32


class Tuning(NamedTuple):
    """The sizes that suit a kind of device."""

    queries: int
    """The most queries of a prompt in one call. Each call skips the keys that come after them."""
    overhead: int
    """The elements that could be gathered in the time that one more bucket costs."""
    gathered: int
    """The most elements to gather at once. On a CPU, they should stay in its cache."""


ON_A_CPU = Tuning(queries=256, overhead=1 << 18, gathered=1 << 21)
ON_A_GPU = Tuning(queries=1024, overhead=1 << 25, gathered=1 << 27)


class Piece(NamedTuple):
    """Consecutive new tokens of one sequence."""

    first: int
    """The index of the first among the step's tokens."""
    size: int
    slots: Ints
    """The slots of the sequence, up to and including these tokens."""


class BucketPlan:
    """The buckets of one step, for the layers with one window and one shape of cache."""

    def __init__(
        self, pieces: Sequence[Piece], window: int | None, q: Tensor, stored: LayerCache
    ) -> None:
        """`q` and `stored` are those of the first such layer."""
        device, elements, self._in_place = q.device, stored.slot_size, can_read_in_place(q, stored)
        tuning = ON_A_CPU if device.type == "cpu" else ON_A_GPU
        self._window, self._device = window, device
        self._overhead, self._most = tuning.overhead // elements, tuning.gathered // elements
        self._buckets: list[Bucket] = []
        self._queries: list[Ints] = []
        pieces = [part for piece in pieces for part in _split(piece, tuning.queries, window)]
        single = [piece for piece in pieces if piece.size == 1]
        if not window:
            for length, members in _sharing(single, 0, self._overhead)[1]:
                own = [piece._replace(slots=piece.slots[length:]) for piece in members]
                self._add(own, members[0].slots[:length])
                taken = {piece.first for piece in members}
                single = [piece for piece in single if piece.first not in taken]
        self._add(single)
        longer = [piece for piece in pieces if piece.size > 1]
        for batch in similar_lengths([piece.size for piece in longer], tuning.queries // 4):
            self._add([longer[index] for index in batch])
        order = np.concatenate(self._queries)
        self._order = self._tensor(order)
        self._places = self._tensor(np.unique(order, return_index=True)[1])

    def attend(self, q: Tensor, stored: LayerCache, options: Options) -> Tensor:
        """Map queries of shape (tokens, heads, head_dim) to outputs in the same order."""
        parts = q.index_select(0, self._order).split([len(x) for x in self._queries])
        each = zip(self._buckets, parts, strict=True)
        outputs = [bucket.attend(queries, stored, options) for bucket, queries in each]
        return torch.cat(outputs).index_select(0, self._places)

    def _add(self, pieces: list[Piece], shared: Ints = NO_SLOTS) -> None:
        # A padded key costs more the more queries there are to multiply it with.
        queries = max((piece.size for piece in pieces), default=0)
        weight, in_place = 1 + queries // 8, self._in_place and queries == 1
        lengths = [len(piece.slots) for piece in pieces]
        for batch in similar_lengths(lengths, self._overhead // weight + len(shared)):
            rows = len(batch) if in_place else max(self._most // weight // lengths[batch[0]], 1)
            for part in np.array_split(batch, -(-len(batch) // rows)):
                self._add_bucket([pieces[index] for index in part], shared, in_place=in_place)

    def _add_bucket(self, pieces: list[Piece], shared: Ints, *, in_place: bool) -> None:
        slots = padded_slots([piece.slots for piece in pieces], len(pieces), len(pieces[0].slots))
        first, sizes, lengths = np.array([(x.first, x.size, len(x.slots)) for x in pieces]).T
        # A short piece is padded with its last query.
        offsets = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        positions = self._tensor((lengths - sizes)[:, None] + offsets)
        allowed = visible(positions, slots.shape[1], self._window)
        prefix = self._tensor(shared) if len(shared) else None
        self._buckets.append(Bucket(self._tensor(slots), allowed, prefix, in_place))
        self._queries.append((first[:, None] + offsets).ravel())

    def _tensor(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def padded_slots(sequences: Sequence[Ints], rows: int, length: int) -> Ints:
    table = np.full((rows, length), PADDING_SLOT, np.int64)
    for row, slots in zip(table, sequences, strict=False):
        row[: len(slots)] = slots
    return table


def visible(positions: Tensor, keys: int, window: int | None) -> Tensor:
    """Return whether a query at each position sees each of the first `keys` positions."""
    positions, columns = positions[..., None], torch.arange(keys, device=positions.device)
    allowed = columns <= positions
    return allowed & (columns > positions - window) if window else allowed


def _split(piece: Piece, most: int, window: int | None) -> list[Piece]:
    """Cut a piece into parts of at most `most` queries, each with only the keys that it sees."""
    if piece.size <= most and not window:
        return [piece]
    parts, before = [], len(piece.slots) - piece.size
    for start in range(0, piece.size, most):
        size = min(most, piece.size - start)
        oldest = max(before + start + 1 - window, 0) if window else 0
        parts.append(Piece(piece.first + start, size, piece.slots[oldest : before + start + size]))
    return parts


def _sharing(
    pieces: list[Piece], known: int, overhead: int
) -> tuple[int, list[tuple[int, list[Piece]]]]:
    """Choose the groups of pieces whose common prefix is gathered once.

    All of them share `known` slots. Returns the slots saved, and each group with its prefix's
    length. A system prompt may make one large group, or each prompt after it a small one.
    """
    at = known + _SHORTEST_SHARED
    by_slot: dict[int, list[Piece]] = {}
    for piece in pieces:
        if len(piece.slots) > at + 1:
            by_slot.setdefault(piece.slots[at], []).append(piece)
    total, chosen = 0, list[tuple[int, list[Piece]]]()
    for members in by_slot.values():
        longest = min(len(piece.slots) for piece in members) - 1
        if len(members) < 2 or sum(len(piece.slots) for piece in members[1:]) <= overhead:
            continue
        table = np.stack([piece.slots[at:longest] for piece in members])
        length = at + int(np.count_nonzero((table == table[0]).all(0)))
        together = length * (len(members) - 1) - overhead, [(length, members)]
        saved, groups = max(_sharing(members, length, overhead), together, key=lambda x: x[0])
        total, chosen = total + saved, chosen + groups
    return total, chosen
