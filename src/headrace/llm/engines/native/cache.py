"""The bookkeeping of the paged KV cache: which slots are in use, and which prefixes they hold.

A slot holds one token's keys and values, and is written once. Sequences with a common prefix
therefore share its slots, and nothing is ever copied. A slot stands for its whole prefix: two
sequences that have the same slot at one position have the same slots before it.
"""

import bisect
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.llm.model.packing import Ints

NO_SLOTS: Ints = np.empty(0, np.int64)
PADDING_SLOT = 0
"""Never given to a sequence. Padding reads it under a mask, and may write to it."""
TOKEN_BYTES = 4
_RUNNING, _CACHED = 0, 1


def key_of(tokens: list[int]) -> bytes:
    """Return tokens in a form that Python compares quickly."""
    return array("i", tokens).tobytes()


def shared_tokens(one: bytes, other: bytes) -> int:
    """Return the length of the common prefix of two keys."""
    count = min(len(one), len(other)) // TOKEN_BYTES
    differ = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    return int(differ.argmax()) if differ.any() else count


class Match(NamedTuple):
    """The part of a prompt that need not be computed."""

    slots: Ints
    state: Any
    """The recurrent layers' state after those slots, if the model has any."""
    seen: int
    """The length of the longest cached prefix, even if it has no state and so cannot be used."""


@dataclass(frozen=True)
class _Entry:
    slots: Ints
    state: Any
    is_fork: bool


class PagedCache:
    """The slots of running sequences, and of finished ones whose prefixes may be needed again.

    `max_states` is None for a model without recurrent layers. With them, a prefix can be reused
    only up to a point at which their state was saved.
    """

    def __init__(self, capacity: int, max_entries: int, max_states: int | None) -> None:
        self.capacity = capacity
        self.running = 0
        """The number of slots that running sequences hold. The others are free or evictable."""
        self.extent = PADDING_SLOT + 1
        """One more than the highest slot that has been given out."""
        self._max_entries, self._max_states = max_entries, max_states
        self._users = np.zeros((2, self.extent), np.int32)
        self._free: list[int] = []
        self._entries: dict[bytes, _Entry] = {}  # the least recently used is first
        self._sorted: list[bytes] = []

    def allocate(self, count: int) -> Ints:
        """Take slots, evicting prefixes if needed. At most `capacity - running` can be had."""
        while len(self._free) + self.capacity + 1 - self.extent < count:
            self._evict(next(iter(self._entries)))
        kept = max(len(self._free) - count, 0)
        fresh = count - (len(self._free) - kept)
        slots = np.array([*self._free[kept:], *range(self.extent, self.extent + fresh)], np.int64)
        del self._free[kept:]
        self.extent += fresh
        if self.extent > self._users.shape[1]:
            self._users = np.pad(self._users, ((0, 0), (0, self.extent)))
        self.hold(slots)
        return slots

    def idle_among(self, slots: Ints) -> int:
        """Return how many of these slots no running sequence holds."""
        return int(np.count_nonzero(self._users[_RUNNING, slots] == 0))

    def hold(self, slots: Ints) -> None:
        self.running += self.idle_among(slots)
        self._users[_RUNNING, slots] += 1

    def release(self, slots: Ints) -> None:
        self._drop(_RUNNING, slots)
        self.running -= self.idle_among(slots)

    def match(self, key: bytes) -> Match:
        """Find the longest usable prefix of `key`."""
        at = bisect.bisect(self._sorted, key)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        seen, best = max(((shared_tokens(key, x), x) for x in neighbours), default=(0, b""))
        if self._max_states is not None:
            usable = (x for x, entry in self._entries.items() if entry.state and key.startswith(x))
            best = max(usable, key=len, default=b"")
        if not (seen and best):
            return Match(NO_SLOTS, None, seen)
        entry = self._entries[best] = self._entries.pop(best)
        return Match(entry.slots[:seen], entry.state, seen)

    def add(self, key: bytes, slots: Ints, state: Any = None, *, is_fork: bool = False) -> None:
        """Keep a prefix, in place of those that it extends, such as its episode's last turn.

        The state at a fork stays, because several sequences continue from there.
        """
        if key in self._entries and (self._entries[key].state or not state):
            return
        self._users[_CACHED, slots] += 1
        for older in list(filter(key.startswith, self._entries)):
            entry = self._entries[older]
            if not entry.state or (state and not entry.is_fork):
                self._evict(older)
        self._entries[key] = _Entry(slots, state, is_fork)
        bisect.insort(self._sorted, key)
        if len(self._entries) > self._max_entries:
            self._evict(next(iter(self._entries)))
        if state:
            with_state = [x for x, entry in self._entries.items() if entry.state]
            if len(with_state) > (self._max_states or 0):
                self._evict(with_state[0])

    def clear(self) -> None:
        """Forget every prefix. Running sequences keep their slots."""
        for key in list(self._entries):
            self._evict(key)
        if not self.running:
            self.extent, self._free = PADDING_SLOT + 1, []

    def _evict(self, key: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, key)]
        self._drop(_CACHED, self._entries.pop(key).slots)

    def _drop(self, kind: int, slots: Ints) -> None:
        self._users[kind, slots] -= 1
        self._free += slots[~self._users[:, slots].any(0)].tolist()
