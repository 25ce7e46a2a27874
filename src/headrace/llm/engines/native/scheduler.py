"""Deciding what the built-in engine computes in each step, within its memory.

Requests are admitted in order, by the tokens that they have now. When the cache is full, it first
evicts finished prefixes. Then the newest rows are preempted: they go back to the queue, and are
computed again later. The oldest row always fits, so every request ends.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from headrace.llm.engines.native.cache import (
    NO_SLOTS,
    TOKEN_BYTES,
    Match,
    PagedCache,
    key_of,
    shared_tokens,
)
from headrace.llm.engines.native.rows import Chunk, Decoder, OpenSample, Row

# A prompt waits a step for another's prefill if that saves it this many tokens.
_WORTH_WAITING = 16
# A request is admitted only if every row could still grow by this much, and by a share of what it
# has generated. With less, the same rows are preempted and computed again many times.
_HEADROOM_TOKENS, _HEADROOM_SHARE = 16, 1 / 8
_PREFIXES_PER_SEQUENCE = 4


class Step(NamedTuple):
    """The work of one step. Every token in it already has a slot."""

    decoding: list[Row]
    chunks: list[Chunk]
    tokens: int
    """The number of tokens to sample for each row. It is 1 if there are chunks."""


class Scheduler:
    """The queue of waiting rows, the running rows from oldest to newest, and their cache."""

    def __init__(self, decoder: Decoder, budget: int, max_sequences: int, chunk: int) -> None:
        """`budget` is in bytes, and `chunk` is the most prompt tokens to compute in one step."""
        self._decoder, self._chunk = decoder, chunk
        states = None
        if size := decoder.bytes_per_state:
            # States get at most half of the memory, and half of those are saved with prefixes.
            max_sequences = states = max(min(max_sequences, budget // 4 // size), 1)
            budget -= min(2 * states * size, budget // 2)
        self.max_sequences = max_sequences
        slots = max(budget // decoder.bytes_per_token - 1, 0)  # one is for padding
        self.cache = PagedCache(slots, _PREFIXES_PER_SEQUENCE * max_sequences, states)
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []

    def submit(self, row: Row) -> None:
        row.key = key_of(row.tokens)
        self.waiting.append(row)

    def cancel(self, request_id: int) -> None:
        self.waiting = deque(row for row in self.waiting if row.request_id != request_id)
        for row in [row for row in self.running if row.request_id == request_id]:
            self.running.remove(row)
            self.cache.release(row.slots)

    def forget(self) -> None:
        """Drop what the old weights computed, except for rows that have begun to sample."""
        for row in self.running[::-1]:
            row.is_current = False
            if not (row.generated and row.is_decoding):
                self._preempt(row)
        self.cache.clear()

    def plan(self) -> Step:
        cache = self.cache
        while len(self._without_a_slot()) > cache.capacity - cache.running:
            self._preempt(self.running[-1])
        self._extend(self._without_a_slot(), 1)
        self._admit()
        decoding, chunks, room = [], [], self._chunk
        for row in self.running:
            if row.is_decoding:
                decoding.append(row)
            elif room > 0:
                count = min([len(row.tokens), *row.forks]) - row.computed
                chunks.append((row, min(count, room) if self._decoder.reuses_prefixes else count))
                room -= count
        tokens = 1
        if not chunks and all(len(row.samples) == 1 for row in decoding):
            spare = (cache.capacity - cache.running) // len(decoding)
            tokens = min(self._decoder.steps_at_once, 1 + spare, *(x.remaining for x in decoding))
            self._extend(decoding, tokens - 1)
        self._decoder.reserve(cache.extent, cache.capacity + 1, self.max_sequences)
        return Step(self._decoder.arranged(decoding), chunks, tokens)

    def prefilled(self, row: Row, count: int) -> None:
        """Record a computed chunk, and offer what the row has so far to other requests."""
        row.computed += count
        is_fork = row.computed in row.forks
        row.forks.discard(row.computed)
        if self._decoder.reuses_prefixes:
            key, slots = row.key[: row.computed * TOKEN_BYTES], row.slots[: row.computed]
            state = self._decoder.saved_state(row) if is_fork else None
            self.cache.add(key, slots, state, is_fork=is_fork)

    def sampled(self, outcomes: dict[Row, list[list[OpenSample]]]) -> None:
        """Fork each of these rows into its groups of unfinished samples."""
        running = []
        for row in self.running:
            if row not in outcomes:
                running.append(row)
                continue
            groups = outcomes[row]
            if sum(map(len, groups)) < len(row.samples):
                self._keep_prefix(row)
            for samples in groups[1:]:
                self.cache.hold(row.slots)
                tokens = row.request.prompt + samples[0].completion.tokens
                state = self._decoder.forked_state(row)
                running.append(replace(row, samples=samples, tokens=tokens, state=state))
            if groups:
                row.tokens += groups[0][0].completion.tokens[row.generated :]
                row.samples = groups[0]
                running.append(row)
            else:
                self.cache.release(row.slots)
        self.running = running

    def _keep_prefix(self, row: Row) -> None:
        """Cache a finished completion, for its episode's next turn."""
        if row.is_current and self._decoder.reuses_prefixes:
            # Its last token was never computed, unless the decoder ran on past it.
            tokens = row.request.prompt + row.samples[0].completion.tokens[:-1]
            state = self._decoder.saved_state(row) if len(tokens) == row.computed else None
            self.cache.add(key_of(tokens), row.slots[: len(tokens)], state)

    def _without_a_slot(self) -> list[Row]:
        return [row for row in self.running if len(row.slots) < len(row.tokens)]

    def _extend(self, rows: list[Row], count: int) -> None:
        if rows and count:
            new = self.cache.allocate(len(rows) * count).reshape(-1, count)
            for row, slots in zip(rows, new, strict=True):
                row.slots = np.concatenate([row.slots, slots])

    def _preempt(self, row: Row) -> None:
        self.running.remove(row)
        self.cache.release(row.slots)
        row.slots, row.computed, row.state, row.forks = NO_SLOTS, 0, None, set()
        row.key = key_of(row.tokens)
        self.waiting.appendleft(row)

    def _admit(self) -> None:
        if not self.waiting:
            return
        cache, postponed = self.cache, []
        prefilling = [row for row in self.running if not row.is_decoding]
        backlog = sum(len(row.tokens) - row.computed for row in prefilling)
        sequences = sum(len(row.samples) for row in self.running)
        headroom = sum(map(_headroom, self.running))
        while self.waiting:
            row = self.waiting[0]
            if (sequences := sequences + len(row.samples)) > self.max_sequences:
                break
            match = cache.match(row.key[:-TOKEN_BYTES])  # the last token gives the first logits
            if self._waits_for(prefilling, row, len(match.slots)):
                postponed.append(self.waiting.popleft())
                continue
            new = len(row.tokens) - len(match.slots)
            headroom += _headroom(row)
            needed = cache.running + cache.idle_among(match.slots) + new + headroom
            if self.running and (backlog >= self._chunk or needed > cache.capacity):
                break
            self._start(self.waiting.popleft(), match)
            backlog += new
            if not row.is_decoding:
                prefilling.append(row)
        self.waiting.extendleft(reversed(postponed))

    def _start(self, row: Row, match: Match) -> None:
        self.cache.hold(match.slots)
        row.computed, row.state, row.is_current = len(match.slots), match.state, True
        row.slots = np.concatenate(
            [match.slots, self.cache.allocate(len(row.tokens) - row.computed)]
        )
        if match.seen >= row.computed + _WORTH_WAITING:
            self._save_state_at(row, match.seen)
        if not row.generated:
            for number, sample in enumerate(row.samples):
                sample.completion.cached_tokens = len(row.tokens) if number else row.computed
        self.running.append(row)

    def _waits_for(self, prefilling: list[Row], row: Row, cached: int) -> bool:
        """Whether another row is about to compute a good part of this one's prompt."""
        wanted = cached + _WORTH_WAITING
        if wanted >= len(row.tokens) or not self._decoder.reuses_prefixes:
            return False
        prefix = row.key[: wanted * TOKEN_BYTES]
        for other in prefilling:
            if other.key.startswith(prefix):
                shared = shared_tokens(row.key[:-TOKEN_BYTES], other.key)
                if shared > other.computed:
                    self._save_state_at(other, shared)
                    return True
        return False

    def _save_state_at(self, row: Row, length: int) -> None:
        """Each fork costs the row a step, so of two that are close, only the earlier is kept."""
        is_covered = any(0 <= length - fork < _WORTH_WAITING for fork in row.forks)
        if self._decoder.bytes_per_state and not is_covered:
            row.forks = {x for x in row.forks if not 0 < x - length < _WORTH_WAITING} | {length}


def _headroom(row: Row) -> int:
    wanted = _HEADROOM_TOKENS + int(row.generated * _HEADROOM_SHARE)
    return len(row.samples) * min(wanted, row.remaining - 1)
