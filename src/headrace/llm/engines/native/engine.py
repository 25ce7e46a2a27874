"""The built-in engine: continuous batching and sampling, over any transformers causal model.

Completions that are identical so far share a row of the decoder. A request therefore starts as one
row, whose prompt is computed once, and the row forks where its completions first differ.
`NativeEngine._rows[i]` always describes the decoder's row `i`.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.config.llm import NATIVE_MAX_NUM_SEQS, EngineArgs
from headrace.diagnose.failure import Failure, RunError
from headrace.errors import InputError
from headrace.llm.engines.native import fused_llama, onednn
from headrace.llm.engines.native.decoder import BatchedDecoder, Decoder, UnbatchedDecoder
from headrace.llm.engines.protocol import Finished, StopConditions
from headrace.llm.model.capabilities import enable_fast_paths
from headrace.llm.model.logprobs import log_distribution
from headrace.llm.model.lora import is_adapter
from headrace.llm.model.parts import Model, text_parameters
from headrace.llm.types import Completion, Request, Sampling
from headrace.log import ignoring
from headrace.runtime.devices import free_memory
from headrace.runtime.weights import Weights, fingerprints, not_taken
from headrace.watchdog import heartbeat

CACHE_SHARE_OF_FREE_MEMORY = 0.25
_PREFILL_TOKENS_PER_STEP = 4096  # limited, so that running requests are not held up for long


@dataclass
class _Sample:
    """One of a request's completions, with its own source of random numbers."""

    index: int
    rng: np.random.Generator
    completion: Completion = field(default_factory=Completion)


@dataclass
class _Row:
    """Those samples of one request whose tokens are identical so far."""

    request_id: int
    request: Request
    samples: list[_Sample]

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.request.max_new_tokens


class EngineWeights:
    """The parameters of the engine's model that the learner updates: all of them, or an adapter."""

    def __init__(self, model: Model) -> None:
        self.dtype: torch.dtype = model.dtype
        self.device: torch.device = model.device
        self.destinations: dict[str, Any] = {}
        """By name, each parameter, or a stand-in for it that has `copy_` and `first_column`."""
        self._aliases: dict[str, list[str]] = {}
        """Every name of each tensor. The learner sends a tied tensor under its first name only."""
        first_names: dict[int, str] = {}
        has_adapter = any(is_adapter(name) for name, _ in model.named_parameters())
        for name, parameter in text_parameters(model, tied_twice=True):
            if is_adapter(name) or not has_adapter:
                self.destinations[name] = parameter
                first_name = first_names.setdefault(id(parameter), name)
                self._aliases.setdefault(first_name, []).append(name)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Copy the tensors in, and raise unless every parameter then matches the learner's."""
        if weights.tensors is not None:
            missing = set(self._aliases)
            for name, tensor in weights.tensors:
                if name not in missing:
                    raise not_taken(weights, f"the engine has no place for {name}")
                missing.remove(name)
                for alias in self._aliases[name]:
                    self.destinations[alias].copy_(tensor)
            if missing:
                raise not_taken(weights, f"{min(missing)} was not sent")
        loaded = (
            (name, stored if isinstance(stored, Tensor) else stored.first_column())
            for name, stored in self.destinations.items()
        )
        for name, value in fingerprints(loaded, weights.dtype).items():
            if value != weights.fingerprint.get(name):
                raise not_taken(weights, f"the engine's {name} differs from the learner's")


class NativeEngine:
    """An `Engine` that runs the model in the caller's thread, one token per row at each `step`.

    With `shares_device`, it frees its KV cache for the learner whenever it becomes idle.
    """

    def __init__(
        self,
        load_model: Callable[[], Model],
        stopping: StopConditions,
        args: EngineArgs,
        *,
        shares_device: bool = False,
    ) -> None:
        self.decoder, self._weights, self.notes = _load(load_model)
        self.dtype = self._weights.dtype
        self.max_sequences = args.max_num_seqs or NATIVE_MAX_NUM_SEQS
        self._stopping, self._shares_device = stopping, shares_device
        device = self._weights.device
        budget = args.kv_cache_memory_bytes or int(free_memory(device) * CACHE_SHARE_OF_FREE_MEMORY)
        self.max_cached_tokens = budget // self.decoder.bytes_per_token
        self._cache_shape = (0, 0)
        self._version = 0
        self._waiting: deque[_Row] = deque()
        self._rows: list[_Row] = []

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._waiting)

    def running(self) -> list[tuple[Request, list[int]]]:
        """The request of each row that is being decoded, and the tokens that it has so far."""
        return [(row.request, row.samples[0].completion.tokens) for row in self._rows]

    def submit(self, request_id: int, request: Request) -> None:
        """A request with more samples than can run at once is queued in parts."""
        length = len(request.prompt) + request.max_new_tokens
        at_once = min(self.max_cached_tokens // length, self.max_sequences)
        if not at_once:
            raise InputError(
                f"the engine's cache holds {self.max_cached_tokens} tokens, and one prompt with "
                f"its completion needs {length}; set llm.engine_args.kv_cache_memory_bytes="
                f"{length * request.samples * self.decoder.bytes_per_token} or more, "
                "or lower llm.max_new_tokens"
            )
        samples = [
            _Sample(index, np.random.default_rng([*request.seed, index]))
            for index in range(request.samples)
        ]
        for start in range(0, len(samples), at_once):
            self._waiting.append(_Row(request_id, request, samples[start : start + at_once]))

    @torch.inference_mode()
    def cancel(self, request_id: int) -> None:
        self._waiting = deque(row for row in self._waiting if row.request_id != request_id)
        self._keep([(i, row) for i, row in enumerate(self._rows) if row.request_id != request_id])

    def load_weights(self, weights: Weights) -> None:
        """Running requests continue from the keys and values that earlier versions computed."""
        self._weights.load(weights)
        self._version = weights.version

    @torch.inference_mode()
    def sleep(self) -> None:
        """Free the KV cache. The weights stay on the device, since they are the smaller part."""
        self._resize_cache(0, 0)
        torch.cuda.empty_cache()

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def close(self) -> None:
        self._waiting.clear()

    @torch.inference_mode()
    def step(self) -> list[Finished]:
        """Admit waiting requests, and sample one token for every running completion."""
        admitted = self._admit()
        logits = []
        if self._rows:
            last_tokens = [row.samples[0].completion.tokens[-1] for row in self._rows]
            logits.append(self.decoder.extend(last_tokens))
        if admitted:
            logits.append(self.decoder.add([row.request.prompt for row in admitted]))
        rows = self._rows + admitted
        choices, entropies = sample_tokens(
            torch.cat(logits) if len(logits) > 1 else logits[0],
            [Sampling(r.temperature, r.top_p, r.top_k) for r in (row.request for row in rows)],
            [[sample.rng.random() for sample in row.samples] for row in rows],
        )
        finished, children = [], []
        for parent, (row, chosen) in enumerate(zip(rows, choices, strict=True)):
            forks = defaultdict(list)
            for sample, (token, logprob) in zip(row.samples, chosen, strict=True):
                sample.completion.entropy = (sample.completion.entropy or 0.0) + entropies[parent]
                if self._append(sample.completion, token, logprob, row.request):
                    finished.append((row.request_id, sample.index, sample.completion))
                else:
                    forks[token].append(sample)
            children += [(parent, _Row(row.request_id, row.request, f)) for f in forks.values()]
        self._keep(children)
        if self._shares_device and not self.busy:
            self._resize_cache(0, 0)
        heartbeat.beat()
        return finished

    def _resize_cache(self, rows: int, length: int) -> None:
        self._cache_shape = rows, length
        self.decoder.reserve(rows, length)

    def _append(self, completion: Completion, token: int, logprob: float, request: Request) -> bool:
        """Add a token to a completion, and return whether that finishes it."""
        completion.tokens.append(token)
        completion.logprobs.append(logprob)
        completion.versions.append(self._version)
        if self._stopping.of(request).has_stopped(completion.tokens):
            completion.finish_reason = "stop"
        elif len(completion.tokens) == request.max_new_tokens:
            completion.finish_reason = "length"
        return completion.finish_reason is not None

    def _admit(self) -> list[_Row]:
        """Take waiting rows in order, while the cache could hold every sample at its longest."""
        admitted: list[_Row] = []
        rows = sum(len(row.samples) for row in self._rows)
        length = max((row.max_length for row in self._rows), default=0)
        prefill = 0
        while self._waiting and prefill < _PREFILL_TOKENS_PER_STEP:
            row = self._waiting[0]
            new_rows, new_length = rows + len(row.samples), max(length, row.max_length)
            if new_rows > self.max_sequences or new_rows * new_length > self.max_cached_tokens:
                break
            rows, length = new_rows, new_length
            prefill += len(row.request.prompt)
            admitted.append(self._waiting.popleft())
        grown = max(rows, self._cache_shape[0]), max(length, self._cache_shape[1])
        if grown != self._cache_shape:
            fits = grown[0] * grown[1] <= self.max_cached_tokens
            self._resize_cache(*(grown if fits else (rows, length)))
        return admitted

    def _keep(self, children: list[tuple[int, _Row]]) -> None:
        """Continue with these (parent index, row) pairs, moving as few cache rows as possible."""
        staying: dict[int, tuple[int, _Row]] = {}
        moving = []
        for parent, row in children:
            if parent < len(children) and parent not in staying:
                staying[parent] = parent, row
            else:
                moving.append((parent, row))
        placed = [staying.get(index) or moving.pop() for index in range(len(children))]
        self.decoder.select([parent for parent, _ in placed])
        self._rows = [row for _, row in placed]


def _load(
    load_model: Callable[[], Model], *, try_onednn: bool = True
) -> tuple[Decoder, EngineWeights, list[str]]:
    """Load the model, and return its fastest decoder, its weights, and notes for the user."""
    model = load_model().requires_grad_(False)
    weights = EngineWeights(model)
    if reason := enable_fast_paths(model).no_packing:
        note = f"this model generates a sequence at a time, as {reason}"
        return UnbatchedDecoder(model), weights, [note]
    # The optional speed-ups, `onednn` and `fused_llama`, are applied here and nowhere else.
    if not (try_onednn and onednn.supports(model)):
        return fused_llama.fuse_if_possible(model, BatchedDecoder(model)), weights, []
    with ignoring(AttributeError, RuntimeError, because="the model can run without oneDNN"):
        onednn.convert(model, weights.destinations)
        return fused_llama.fuse_if_possible(model, BatchedDecoder(model)), weights, []
    # The model reads a layer's weight directly, or this torch cannot reorder one.
    del model, weights
    return _load(load_model, try_onednn=False)


def sample_tokens(
    logits: Tensor, samplings: list[Sampling], draws: list[list[float]]
) -> tuple[list[list[tuple[int, float]]], list[float]]:
    """Return each row's (token, logprob) for each of its uniform `draws`, and each row's entropy.

    Every completion supplies its own random numbers, so its tokens do not depend on what else is
    in the batch. The model's own generation defaults are never used.
    """
    choices: list[list[tuple[int, float]]] = [[] for _ in draws]
    entropies = [0.0] * len(draws)
    for sampling in set(samplings):
        rows = [row for row, wanted in enumerate(samplings) if wanted == sampling]
        row_logits = logits if len(rows) == len(logits) else logits[rows]
        is_greedy = not sampling.temperature
        log_p, dropped = log_distribution(row_logits, Sampling(1) if is_greedy else sampling)
        if dropped is not None:
            log_p.masked_fill_(dropped, -torch.inf)
        widest = max(len(draws[row]) for row in rows)
        if is_greedy:
            tokens = row_logits.argmax(-1, keepdim=True).expand(-1, widest)
            entropy = log_p.new_zeros(len(rows))
        else:
            padded = [draws[row] + [0.0] * (widest - len(draws[row])) for row in rows]
            p = log_p.exp()
            entropy = -(p * log_p).nansum(-1)
            cumulative = p.cumsum_(-1)
            # Targets lie in (0, total], so a token with no probability is never reached.
            shares = 1 - torch.tensor(padded, dtype=torch.float64)
            targets = shares.float().to(logits.device) * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, targets).clamp_(max=logits.shape[1] - 1)
        tokens, logprobs = _with_logprobs(tokens, log_p)
        drawn = zip(rows, tokens.tolist(), logprobs.tolist(), entropy.tolist(), strict=True)
        for row, ids, values, nats in drawn:
            entropies[row] = nats
            choices[row] = list(zip(ids, values, strict=True))[: len(draws[row])]
    return choices, entropies


def _with_logprobs(tokens: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens and their logprobs, with the likeliest token for any impossible one.

    On CUDA, a cumulative sum can rise by a rounding error at a token that has no probability.
    """
    if (logprobs := log_p.gather(1, tokens)).isfinite().all():
        return tokens, logprobs
    tokens = tokens.where(logprobs.isfinite(), log_p.argmax(-1, keepdim=True))
    if (logprobs := log_p.gather(1, tokens)).isfinite().all():
        return tokens, logprobs
    summary = "the model's logits are not finite, so nothing can be sampled"
    fix = "lower learner.lr if training has diverged; else check the model's weights"
    raise RunError(Failure("nonfinite", summary, fix=fix))
