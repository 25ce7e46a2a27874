"""Packing sequences into a prefix tree.

A tree is one row with no padding, in which a shared prefix appears only once. Its nodes are laid
out depth first, so a node's descendants follow it directly: node `i` may attend to node `j` if and
only if `j <= i < ends[j]`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """A prefix tree of token sequences, as arrays with an entry for each node, depth first."""

    tokens: Ints
    positions: Ints
    """For each node, its position in the sequences that pass through it."""
    ends: Ints
    """For each node, the first node after it that does not descend from it."""
    paths: list[Ints]
    """For each sequence, the indices of its nodes."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_one_sequence(self) -> bool:
        return bool(self.positions[-1] == len(self) - 1)


def pack(sequences: Sequence[list[int]]) -> PrefixTree:
    """Build the prefix tree of these sequences."""
    capacity = sum(map(len, sequences))
    tokens, positions, ends = np.empty((3, capacity), np.int64)
    path = np.empty(0, np.int64)
    paths = [path] * len(sequences)
    size = 0
    for index, shared in _in_tree_order(sequences):
        sequence = sequences[index]
        new = np.arange(size, size + len(sequence) - shared)
        size += len(new)
        tokens[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
        path = paths[index] = np.concatenate([path[:shared], new])
        ends[path] = size
    return PrefixTree(tokens[:size], positions[:size], ends[:size], paths)


def split_by_budget(groups: Sequence[Sequence[list[int]]], budget: int) -> list[list[int]]:
    """Divide the sequences into packs of at most `budget` nodes, and return each pack's indices.

    Sequences are numbered consecutively across the groups. A group is split only if it exceeds the
    budget by itself, and a sequence is never split. A sequence that exceeds the budget shares its
    pack only with its own prefixes, such as the earlier turns of its episode.
    """
    packs: list[list[int]] = []
    room = first = 0
    for group in groups:
        order = list(_in_tree_order(group))
        if sum(len(group[index]) - shared for index, shared in order) > room:
            room = -1
        for index, shared in order:
            cost = len(group[index]) - shared
            extends = shared and shared == budget - room
            if cost > room and not extends:
                packs.append([])
                room, cost = budget, len(group[index])
            packs[-1].append(first + index)
            room -= cost
        first += len(group)
    return packs


def common_prefix(sequences: Sequence[list[int]]) -> int:
    """Return the length of the prefix that all of the sequences share."""
    return _shared(min(sequences), max(sequences))


def _in_tree_order(sequences: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Yield each index in sorted order, and the prefix length shared with the previous sequence."""
    previous: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        yield index, _shared(previous, sequence)
        previous = sequence


def _shared(one: list[int], other: list[int]) -> int:
    differ = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differ, min(len(one), len(other)))


class Chain(NamedTuple):
    """Nodes of a tree, each the child of the one before it."""

    nodes: Ints
    parent: int
    """The index of the chain that this one continues, or -1."""
    level: int
    """The number of chains above it."""


def chains(tree: PrefixTree, shortest: int) -> list[Chain]:
    """Cover the tree with chains, for layers that read tokens in order. Parents come first.

    A shared stretch of fewer than `shortest` nodes is repeated in each chain below it, which keeps
    the levels few.
    """
    forks = (np.diff(tree.positions) != 1) | (np.diff(tree.ends) != 0)
    found: list[Chain] = []
    # For each open ancestor: its end, and the beginning of any chain that starts below it.
    stack = [(len(tree), Chain(np.empty(0, np.int64), -1, 0))]
    for start, stop in pairwise([0, *np.flatnonzero(forks) + 1, len(tree)]):
        while stack[-1][0] <= start:
            stack.pop()
        begun = stack[-1][1]
        chain = begun._replace(nodes=np.concatenate([begun.nodes, np.arange(start, stop)]))
        if tree.ends[start] == stop or len(chain.nodes) >= shortest:
            found.append(chain)
            chain = Chain(chain.nodes[:0], len(found) - 1, chain.level + 1)
        stack.append((tree.ends[start], chain))
    return found


def similar_lengths(lengths: Sequence[int], overhead: int) -> list[list[int]]:
    """Divide indices into batches, longest first. A new batch costs as much as `overhead` pads."""
    batches: list[list[int]] = []
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    padding = 0
    for index in order:
        padding += lengths[batches[-1][0]] - lengths[index] if batches else 0
        if not batches or padding > overhead:
            batches.append([])
            padding = 0
        batches[-1].append(index)
    return batches
