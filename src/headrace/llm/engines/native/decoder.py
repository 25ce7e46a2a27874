"""Running a model that can be packed: all of a step's tokens in one forward pass."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.llm.engines.native.paged_attention import BucketPlan, Piece
from headrace.llm.engines.native.rows import Chunk, Row
from headrace.llm.engines.native.storage import SavedState, Storage
from headrace.llm.model.attention import Attention, Options, run_body
from headrace.llm.model.delta_net import ChainScan, DeltaNet, Inputs, State
from headrace.llm.model.logprobs import head
from headrace.llm.model.packing import Chain
from headrace.llm.model.parts import Model
from headrace.llm.types import Request

Body = Callable[[Tensor, Tensor, Attention], Tensor]
"""From a row of tokens and their positions to their last hidden states."""


class BatchedDecoder:
    """A `Decoder` over a paged KV cache of its own."""

    reuses_prefixes = True
    steps_at_once = 1

    def __init__(self, model: Model) -> None:
        self.model, self.storage = model, Storage()
        self.body: Body = lambda *arguments: run_body(model, *arguments)
        with torch.inference_mode():  # one token makes every layer create its storage
            self.storage.resize(2, 1)
            self.forward([probe_row([0], 1)], [])
            slots = sum(x[:, 0].nbytes for layer in self.storage.layers for x in layer)
            self.bytes_per_token = max(slots, 1)
            self.bytes_per_state = self.storage.nbytes - 2 * slots
            self.storage.resize(0, 0)
        self._most_rows = self._usual_slots = 0

    @property
    def cache_bytes(self) -> int:
        return self.storage.nbytes

    def reserve(self, slots: int, most_slots: int, most_rows: int) -> None:
        self._most_rows = most_rows
        if not slots:
            self.storage.resize(0, 0)
        elif slots > self.storage.slots:
            # A cache that was freed for the learner gets its old size back in one step.
            self._usual_slots = self._usual_slots if slots <= self._usual_slots else 2 * slots
            self.storage.resize(min(self._usual_slots, most_slots), self.storage.rows)

    def arranged(self, rows: list[Row]) -> list[Row]:
        if not self.bytes_per_state:
            return rows
        if (needed := self._padded(len(rows))) > self.storage.rows:
            self.storage.resize(self.storage.slots, needed)
        return self.storage.arranged(rows)

    def forward(self, decoding: Sequence[Row], chunks: Sequence[Chunk]) -> Tensor:
        parts = [*((row, 1) for row in decoding), *chunks]
        ends = list(itertools.accumulate(count for _, count in parts))
        tokens, positions, pieces, last = [], list[int](), [], []
        for (row, count), end in zip(parts, ends, strict=True):
            stop = row.computed + count
            tokens += row.tokens[row.computed : stop]
            positions += range(row.computed, stop)
            pieces.append(Piece(end - count, count, row.slots[:stop]))
            last += [end - 1] * (stop == len(row.tokens))
        device, states = self.model.device, [row.state for row, _ in chunks]
        attention = _StepAttention(self.storage, pieces, states, device)
        ids, places = torch.tensor([tokens, positions], device=device)
        hidden = self.body(ids, places, attention)
        for (row, _), state in zip(chunks, attention.new_states, strict=True):
            row.state = state or None
        return head(self.model, hidden[last]) if last else hidden[:0]

    def decode(self, rows: Sequence[Row], steps: int, sample: Callable[[Tensor], Tensor]) -> None:
        sample(self.forward(rows, []))

    def saved_state(self, row: Row) -> Any:
        return self.storage.saved(row.state) if self.bytes_per_state else None

    def forked_state(self, row: Row) -> Any:
        return row.state

    def _padded(self, rows: int) -> int:
        """Return the power of two that holds this many rows, or else the most that ever run."""
        return max(min(1 << (rows - 1).bit_length(), self._most_rows), rows)


def probe_row(tokens: list[int], first_slot: int) -> Row:
    """Return a row for trying a decoder outside an engine."""
    slots = first_slot + np.arange(len(tokens))
    return Row(0, Request(tokens, 1, 1, 0, ()), [], tokens, slots)


class _StepAttention(Attention):
    """Attention for one token of each decoding row, followed by chunks of prompts."""

    def __init__(
        self,
        storage: Storage,
        pieces: list[Piece],
        states: list[SavedState | None],
        device: torch.device,
    ) -> None:
        """`states` has the recurrent state before each chunk."""
        super().__init__()
        self._storage, self._pieces, self._states, self._device = storage, pieces, states, device
        self._decoding = len(pieces) - len(states)
        self._longest = max(len(piece.slots) for piece in pieces)
        written = np.concatenate([piece.slots[-piece.size :] for piece in pieces])
        self._written = torch.from_numpy(written).to(device)
        self._plans: dict[Hashable, BucketPlan] = {}
        self.new_states: list[SavedState] = [{} for _ in states]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        stored = self._storage.write(layer, self._written, k, v)
        window = options.window if options.window and options.window < self._longest else None
        q = q[0].transpose(0, 1)
        if (kind := (window, q.shape, stored.keys.shape)) not in self._plans:
            self._plans[kind] = BucketPlan(self._pieces, window, q, stored)
        return self._plans[kind].attend(q, stored, options)[None]

    def recur(self, layer: DeltaNet, inputs: Inputs) -> Tensor:
        rows, outputs = self._decoding, []
        if rows:
            batch = self._storage.batch(layer, inputs.mixed, rows)
            outputs.append(layer.step(Inputs(*(x[:rows] for x in inputs)), batch))
        if self._states:
            starts = [state[layer] if state else None for state in self._states]
            output, ends = self._scan.run(layer, Inputs(*(x[rows:] for x in inputs)), starts)
            outputs.append(output)
            for state, end in zip(self.new_states, ends, strict=True):
                state[layer] = State(*(x.clone() for x in end))  # a view would hold its batch
        return torch.cat(outputs)

    @cached_property
    def _scan(self) -> ChainScan:
        rows = self._decoding
        chains = [Chain(x.first - rows + np.arange(x.size), -1, 0) for x in self._pieces[rows:]]
        return ChainScan(chains, len(self._written) - rows, self._device)
