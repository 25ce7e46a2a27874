"""The tensors of the built-in engine's cache: keys and values, and recurrent states."""

from typing import NamedTuple

from torch import Tensor

from headrace.llm.engines.native.cache import PADDING_SLOT
from headrace.llm.engines.native.rows import Row
from headrace.llm.model.delta_net import DeltaNet, State

SavedState = dict[DeltaNet, State]
"""One sequence's state in every recurrent layer. It is never changed."""


class LayerCache(NamedTuple):
    """An attention layer's cache. With heads first, a head's consecutive slots lie together."""

    keys: Tensor
    values: Tensor
    """Like `keys`, of shape (heads, slots, width)."""

    @property
    def slot_size(self) -> int:
        """The number of elements in one slot."""
        return len(self.keys) * (self.keys.shape[2] + self.values.shape[2])


class Storage:
    """Tensors that grow by doubling. Each layer gets its own when it first runs.

    Their shapes come from what reaches the layer, which is more reliable than the model's config.
    The states of decoding rows are the first rows of a batch, where they are updated in place. Such
    a row's `state` is its index there, and any other row's is a `SavedState` or None.
    """

    def __init__(self) -> None:
        self.layers: list[LayerCache] = []
        self.states: dict[DeltaNet, State] = {}
        self.slots = self.rows = 0
        self.moves = 0
        """How often the tensors have been replaced."""

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for layer in (*self.layers, *self.states.values()) for x in layer)

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> LayerCache:
        """Store keys and values of shape (1, heads, tokens, width)."""
        if layer == len(self.layers):
            empty = (x.new_zeros(x.shape[1], self.slots, x.shape[3]) for x in (k, v))
            self.layers.append(LayerCache(*empty))
        for stored, new in zip(self.layers[layer], (k, v), strict=True):
            stored[:, slots] = new[0]
        return self.layers[layer]

    def batch(self, layer: DeltaNet, like: Tensor, rows: int) -> State:
        """Return the states of the first rows."""
        if layer not in self.states:
            empty = layer.empty_state(like)
            self.states[layer] = State(*(x.new_zeros(self.rows, *x.shape) for x in empty))
        return State(*(tensor[:rows] for tensor in self.states[layer]))

    def resize(self, slots: int, rows: int) -> None:
        """One layer at a time, so that the old and new tensors are never both there in full."""
        if slots != self.slots:
            for index, layer in enumerate(self.layers):
                self.layers[index] = LayerCache(*(_with_slots(x, slots) for x in layer))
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


def _with_slots(old: Tensor, slots: int) -> Tensor:
    # On a CPU, the part that is never written takes no memory.
    new = old.new_empty(len(old), slots, old.shape[2])
    new[:, : old.shape[1]] = old[:, :slots]
    # A NaN would reach the attention's output even at a masked position.
    new[:, PADDING_SLOT : PADDING_SLOT + 1] = 0
    return new
