"""An optional speed-up for GPUs: decode steps replayed as CUDA graphs, several at a time.

A graph has fixed shapes and addresses, so rows and lengths are padded to a few sizes. Each step's
tokens stay on the device for the next, and the host waits only once for a run of steps.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.llm.engines.native.buckets import Bucket
from headrace.llm.engines.native.decoder import BatchedDecoder, probe_row
from headrace.llm.engines.native.paged_attention import ON_A_GPU, padded_slots, visible
from headrace.llm.engines.native.rows import Row
from headrace.llm.engines.native.storage import Storage
from headrace.llm.model.attention import Attention, Options
from headrace.llm.model.capabilities import most_agree, probe_tokens
from headrace.llm.model.delta_net import DeltaNet, Inputs
from headrace.llm.model.logprobs import head
from headrace.log import logger

_STEPS_AT_ONCE = 8
_SHORTEST_TABLE = 256
_PROBE_STEPS = 3  # the first is captured, and the others are replayed

Replay = Callable[[], Tensor]


def capture_if_possible(decoder: BatchedDecoder) -> tuple[BatchedDecoder, list[str]]:
    """On a GPU, return a decoder that uses graphs if it gives the same logits, or else say why."""
    if not _has_graphs(decoder.model.device):
        return decoder, []
    expected, graphed = _probe(decoder), GraphDecoder(decoder)
    if not most_agree(_probe(graphed), expected, decoder.model.dtype):
        graphed.problem = "replaying a step changes its logits"
    if not graphed.problem:
        return graphed, []
    return decoder, [
        f"this model decodes without CUDA graphs, as {graphed.problem}; "
        "llm.engine=vllm is likely to be several times as fast"
    ]


class GraphDecoder(BatchedDecoder):
    """A `BatchedDecoder` that replays its decode steps. A step with a prompt in it runs eagerly."""

    steps_at_once = _STEPS_AT_ONCE

    def __init__(self, eager: BatchedDecoder) -> None:
        super().__init__(eager.model)
        self.body = eager.body
        self.problem: str | None = None
        """Why no more graphs are captured. Their steps then run eagerly, with the same shapes."""
        self._steps: dict[tuple[int, int], _FixedStep] = {}
        self._moves = -1
        self._pool: Any = None

    def reserve(self, slots: int, most_slots: int, most_rows: int) -> None:
        super().reserve(slots, most_slots, most_rows)
        if not slots:
            self._steps.clear()

    def decode(self, rows: Sequence[Row], steps: int, sample: Callable[[Tensor], Tensor]) -> None:
        if self._moves != self.storage.moves:  # the graphs hold the old addresses
            self._steps, self._moves = {}, self.storage.moves
            self._pool = torch.cuda.graph_pool_handle()
        shape = self._padded(len(rows)), _padded_length(max(len(row.slots) for row in rows))
        if shape not in self._steps:
            self._steps[shape] = _FixedStep(self, *shape)
        step = self._steps[shape]
        step.load(rows)
        for _ in range(steps):
            hidden = step.replay() if step.replay else self._first_run(step)
            # The head is outside the graph, or every graph would keep its own logits.
            step.advance(sample(head(self.model, hidden[: len(rows)])))

    def _first_run(self, step: "_FixedStep") -> Tensor:
        """Run the step, which also warms its kernels up, and then capture it for the next time."""
        hidden = step.run()
        if not self.problem:
            try:
                step.replay = _capture(step.run, self._pool)
            except RuntimeError as error:
                logger.info("no more CUDA graphs are captured: %s", error)
                self.problem = f"capturing a step failed ({str(error).splitlines()[0]})"
        return hidden


@torch.inference_mode()
def _probe(decoder: BatchedDecoder) -> Tensor:
    """Return the logits of a few decode steps, and leave the decoder empty."""
    rows, slots = [], 1
    for tokens in probe_tokens(decoder.model, [[3, 4, 5, 6, 7, 8], [9, 8, 7, 6, 5]]):
        rows.append(probe_row(tokens, slots))
        slots += len(tokens)
    decoder.reserve(slots, slots, len(rows))
    decoder.forward([], [(row, len(row.tokens) - _PROBE_STEPS) for row in rows])
    logits: list[Tensor] = []

    def keep(step: Tensor) -> Tensor:
        logits.append(step.clone())
        return step.argmax(-1)

    for left in range(_PROBE_STEPS, 0, -1):
        for row in rows:
            row.computed = len(row.slots) - left
            row.tokens = row.request.prompt[: row.computed + 1]
        decoder.decode(decoder.arranged(rows), 1, keep)
    decoder.reserve(0, 0, 0)
    return torch.stack(logits, 1)


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _capture(run: Callable[[], Tensor], pool: Any) -> Replay:
    """Record `run` without executing it. The result reruns it, on whatever its tensors hold."""
    graph = torch.cuda.CUDAGraph()
    # A learner in this process may use the GPU from another thread meanwhile.
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"), _refusing_to_wait():
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Have torch raise before it reads a value back, which would spoil the capture's stream."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _padded_length(length: int) -> int:
    """Round up to 2 or 3 times a power of two, which pads by at most half."""
    unit = max(1 << max(length.bit_length() - 2, 0), _SHORTEST_TABLE)
    return length + -length % unit


class _FixedStep:
    """A decode step of one shape, whose inputs stay at the same addresses."""

    def __init__(self, decoder: BatchedDecoder, rows: int, length: int) -> None:
        self._body, self._storage, device = decoder.body, decoder.storage, decoder.model.device
        self._inputs = torch.zeros(2, rows, dtype=torch.int64, device=device)
        self._slots = torch.zeros(rows, length, dtype=torch.int64, device=device)
        self.replay: Replay | None = None

    def load(self, rows: Sequence[Row]) -> None:
        """The rows that pad the batch stay at position 0, and use only the padding slot."""
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[:, : len(rows)] = np.array([(row.tokens[-1], row.computed) for row in rows]).T
        slots = padded_slots([row.slots for row in rows], *self._slots.shape)
        self._inputs.copy_(torch.from_numpy(inputs))
        self._slots.copy_(torch.from_numpy(slots))

    def run(self) -> Tensor:
        tokens, positions = self._inputs
        return self._body(tokens, positions, _FixedAttention(self._storage, self._slots, positions))

    def advance(self, tokens: Tensor) -> None:
        self._inputs[0, : len(tokens)] = tokens
        self._inputs[1, : len(tokens)] += 1


class _FixedAttention(Attention):
    """Attention for one token in each row, planned on the device from the rows' positions."""

    def __init__(self, storage: Storage, slots: Tensor, positions: Tensor) -> None:
        super().__init__()
        self._storage, self._slots, self._positions = storage, slots, positions[:, None]
        self._written = slots.gather(1, self._positions)[:, 0]
        self._buckets: dict[tuple[int | None, int], list[Bucket]] = {}

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        stored = self._storage.write(layer, self._written, k, v)
        if (kind := (options.window, stored.slot_size)) not in self._buckets:
            self._buckets[kind] = self._plan(*kind)
        buckets = self._buckets[kind]
        each = zip(buckets, q[0].transpose(0, 1).split(len(buckets[0].slots)), strict=True)
        return torch.cat([bucket.attend(own, stored, options) for bucket, own in each])[None]

    def recur(self, layer: DeltaNet, inputs: Inputs) -> Tensor:
        return layer.step(inputs, self._storage.batch(layer, inputs.mixed, len(self._slots)))

    def _plan(self, window: int | None, elements: int) -> list[Bucket]:
        slots, positions = self._slots, self._positions
        if window and window < slots.shape[1]:
            oldest = (positions + 1 - window).clamp(min=0)
            slots = slots.gather(1, oldest + torch.arange(window, device=slots.device))
            positions = positions - oldest
        allowed = visible(positions, slots.shape[1], None)
        # A later step's slot has not been written yet, and may hold a NaN.
        slots = slots * allowed[:, 0]
        rows = max(ON_A_GPU.gathered // elements // slots.shape[1], 1)
        return list(map(Bucket, slots.split(rows), allowed.split(rows)))
