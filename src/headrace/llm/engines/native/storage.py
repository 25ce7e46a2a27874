"""The tensors of the built-in engine's cache: keys and values, and recurrent states."""

import torch
from torch import Tensor

from headrace.llm.engines.native.cache import PADDING_SLOT
from headrace.llm.engines.native.rows import Row
from headrace.llm.model.delta_net import DeltaNet, State

SavedState = dict[DeltaNet, State]
"""One sequence's state in every recurrent layer. It is never changed."""


class Storage:
    """Tensors that grow by doubling. Each layer gets its own when it first runs.

    Their shapes come from what reaches the layer, which is more reliable than the model's config.
    The states of decoding rows are the first rows of a batch, where they are updated in place. Such
    a row's `state` is its index there, and any other row's is a `SavedState` or None.
    """

    def __init__(self) -> None:
        self.keys_and_values: list[Tensor] = []
        """For each attention layer, of shape (slots, heads, key_dim + value_dim)."""
        self.states: dict[DeltaNet, State] = {}
        self.slots = self.rows = 0
        self.moves = 0
        """How often the tensors have been replaced."""

    @property
    def nbytes(self) -> int:
        states = (tensor for state in self.states.values() for tensor in state)
        return sum(tensor.nbytes for tensor in (*self.keys_and_values, *states))

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store keys and values of shape (1, heads, tokens, width). Returns the layer's cache."""
        new = torch.cat([k[0].transpose(0, 1), v[0].transpose(0, 1)], -1)
        if layer == len(self.keys_and_values):
            self.keys_and_values.append(new.new_zeros(self.slots, *new.shape[1:]))
        return self.keys_and_values[layer].index_copy_(0, slots, new)

    def batch(self, layer: DeltaNet, like: Tensor, rows: int) -> State:
        """Return the states of the first rows."""
        if layer not in self.states:
            empty = layer.empty_state(like)
            self.states[layer] = State(*(x.new_zeros(self.rows, *x.shape) for x in empty))
        return State(*(tensor[:rows] for tensor in self.states[layer]))

    def resize(self, slots: int, rows: int) -> None:
        """One layer at a time, so that the old and new tensors are never both there in full."""
        if slots != self.slots:
            for layer, old in enumerate(self.keys_and_values):
                # On a CPU, the part that is never written takes no memory.
                new = self.keys_and_values[layer] = old.new_empty(slots, *old.shape[1:])
                new[: len(old)] = old[:slots]
                # A NaN would reach the attention's output even at a masked position.
                new[PADDING_SLOT : PADDING_SLOT + 1] = 0
        if rows != self.rows:
            for net, state in self.states.items():
                self.states[net] = State(*(x.new_zeros(rows, *x.shape[1:]) for x in state))
                for new, old in zip(self.states[net], state, strict=True):
                    new[: len(old)] = old[:rows]
        self.moves += (slots, rows) != (self.slots, self.rows)
        self.slots, self.rows = slots, rows

    def arranged(self, rows: list[Row]) -> list[Row]:
        """Give the rows the first places in the batch of states, moving as few as possible."""
        staying: dict[int, Row] = {}
        moving = []
        for row in rows:
            if isinstance(row.state, int) and row.state < len(rows) and row.state not in staying:
                staying[row.state] = row
            else:
                moving.append(row)
        placed = [staying.get(index) or moving.pop() for index in range(len(rows))]
        for index, row in enumerate(placed):
            if index not in staying:
                for layer, state in self.states.items():
                    self._place(layer, state, index, row.state)
                row.state = index
        return placed

    def saved(self, state: int | SavedState) -> SavedState:
        if not isinstance(state, int):
            return state
        return {net: State(*(x[state].clone() for x in own)) for net, own in self.states.items()}

    def _place(
        self, layer: DeltaNet, batch: State, index: int, source: int | SavedState | None
    ) -> None:
        for part, tensor in enumerate(batch):
            if isinstance(source, int):
                tensor[index] = tensor[source]
            else:
                tensor[index] = source[layer][part] if source else 0
