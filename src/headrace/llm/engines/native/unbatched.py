"""Running any causal model, one row at a time."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.llm.engines.native.rows import Chunk, Row
from headrace.llm.model.capabilities import most_agree, probe_tokens
from headrace.llm.model.parts import Model
from headrace.log import ignoring

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_PROBE = [3, 4, 5, 6, 7]


class UnbatchedDecoder:
    """A `Decoder` with a forward pass for each row. A row's `state` is the model's own cache."""

    reuses_prefixes = False
    steps_at_once = 1
    bytes_per_state = 0

    def __init__(self, model: Model) -> None:
        self._model = model
        accepted = inspect.signature(model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache_name = next((name for name in _CACHE_NAMES if name in accepted), None)
        if not self._cache_works():
            self._cache_name = None
        # An upper bound: the model's cache is opaque, and may share heads or hold only a state.
        config = model.config.get_text_config()
        width = model.get_input_embeddings().weight.shape[1]
        layers = getattr(config, "num_hidden_layers", None) or 1
        self.bytes_per_token = 2 * layers * width * model.dtype.itemsize

    def reserve(self, slots: int, most_slots: int, most_rows: int) -> None:
        """Do nothing, since each row's cache grows as it needs to."""

    def arranged(self, rows: list[Row]) -> list[Row]:
        return rows

    def forward(self, decoding: Sequence[Row], chunks: Sequence[Chunk]) -> Tensor:
        logits = []
        for row in [*decoding, *(row for row, _ in chunks)]:
            own, row.state = self._forward(row.tokens, row.state)
            logits.append(own)
        return torch.stack(logits)

    def decode(self, rows: Sequence[Row], steps: int, sample: Callable[[Tensor], Tensor]) -> None:
        sample(self.forward(rows, []))

    def saved_state(self, row: Row) -> Any:
        return None

    def forked_state(self, row: Row) -> Any:
        return copy.deepcopy(row.state)

    def _forward(self, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        """Return the next logits and the new cache. A `cache` holds all but the last token."""
        name, cached = self._cache_name, cache is not None
        output = self._model(
            input_ids=torch.tensor([tokens[-1:] if cached else tokens], device=self._model.device),
            use_cache=name is not None,
            **self._last_only,
            **({name: cache} if name and cached else {}),
        )
        return output.logits[0, -1].float().clone(), getattr(output, name) if name else None

    @torch.inference_mode()
    def _cache_works(self) -> bool:
        """Try the model's cache. Without one, each step slowly recomputes the whole sequence."""
        with ignoring(Exception, because="the model can generate without its cache"):
            probes = probe_tokens(self._model, [_PROBE])
            expected = torch.stack([self._forward(tokens, None)[0] for tokens in probes])
            actual = torch.stack([self._after_a_fork(tokens) for tokens in probes])
            return most_agree(actual, expected, self._model.dtype)
        return False

    def _after_a_fork(self, tokens: list[int]) -> Tensor:
        """Return the next logits from a copy of a cache whose original has gone another way."""
        cache = self._forward(tokens[:-2], None)[1]
        copied = copy.deepcopy(cache)
        self._forward([*tokens[:-2], tokens[0]], cache)
        return self._forward(tokens, self._forward(tokens[:-1], copied)[1])[0]
