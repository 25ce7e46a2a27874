"""The built-in engine: continuous batching and sampling, over any transformers causal model.

Completions that are identical so far share a row. A request therefore starts as one row, whose
prompt is computed once, and the row forks where its completions first differ.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from headrace.config.llm import NATIVE_MAX_NUM_SEQS, EngineArgs
from headrace.errors import InputError
from headrace.llm.engines.native import fused_llama, graphs, onednn
from headrace.llm.engines.native.decoder import BatchedDecoder
from headrace.llm.engines.native.rows import Decoder, OpenSample, Row
from headrace.llm.engines.native.sampling import TokenSampler, require_finite
from headrace.llm.engines.native.scheduler import Scheduler
from headrace.llm.engines.native.unbatched import UnbatchedDecoder
from headrace.llm.engines.native.weights import EngineWeights
from headrace.llm.engines.protocol import Finished, StopConditions
from headrace.llm.model.capabilities import enable_fast_paths
from headrace.llm.model.parts import Model
from headrace.llm.types import Completion, Request, Sampling
from headrace.log import ignoring
from headrace.posix import keep_freed_memory
from headrace.runtime.devices import free_memory
from headrace.runtime.weights import Weights
from headrace.watchdog import heartbeat

CACHE_SHARE_OF_FREE_MEMORY = 0.25
# Prompt tokens in one step. Running requests and new weights wait for that long.
_CPU_CHUNK, _GPU_CHUNK = 512, 8192


class NativeEngine:
    """An `Engine` that runs the model in the caller's thread.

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
        self.dtype, device = self._weights.dtype, self._weights.device
        self._stopping, self._shares_device = stopping, shares_device
        budget = args.kv_cache_memory_bytes or int(free_memory(device) * CACHE_SHARE_OF_FREE_MEMORY)
        chunk = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
        most = args.max_num_seqs or NATIVE_MAX_NUM_SEQS
        self._scheduler = Scheduler(self.decoder, budget, most, chunk)
        self.max_sequences = self._scheduler.max_sequences
        slots = self._scheduler.cache.capacity
        self.max_cached_tokens = slots and slots + 1  # a completion's last token needs no slot
        self._version = 0
        if device.type == "cpu":
            keep_freed_memory(True)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def running(self) -> list[tuple[Request, list[int]]]:
        """The request of each row that is being decoded, and the tokens that it has so far."""
        rows = self._scheduler.running
        return [(row.request, row.samples[0].completion.tokens) for row in rows if row.generated]

    def submit(self, request_id: int, request: Request) -> None:
        """A request with more samples than can run at once is queued in parts."""
        length, decoder = len(request.prompt) + request.max_new_tokens, self.decoder
        if length > (capacity := self.max_cached_tokens):
            row = length * decoder.bytes_per_token
            enough = request.samples * (2 * row if decoder.bytes_per_state else row)
            raise InputError(
                f"the engine's cache holds {capacity} tokens, and one prompt with its completion "
                f"needs {length}; set llm.engine_args.kv_cache_memory_bytes={enough} or more, "
                "or lower llm.max_new_tokens"
            )
        samples = [
            OpenSample(index, np.random.default_rng([*request.seed, index]))
            for index in range(request.samples)
        ]
        for start in range(0, len(samples), self.max_sequences):
            part = samples[start : start + self.max_sequences]
            self._scheduler.submit(Row(request_id, request, part, list(request.prompt)))

    def cancel(self, request_id: int) -> None:
        self._scheduler.cancel(request_id)

    def load_weights(self, weights: Weights) -> None:
        """Running requests continue from the keys and values that earlier versions computed.

        No other request ever reads those.
        """
        self._scheduler.forget()
        self._weights.load(weights)
        self._version = weights.version

    def clear_cache(self) -> None:
        self._scheduler.forget()

    def sleep(self) -> None:
        """Free the KV cache. The weights stay on the device, since they are the smaller part."""
        self._free_cache()
        torch.cuda.empty_cache()

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def close(self) -> None:
        self._scheduler.waiting.clear()
        if self._weights.device.type == "cpu":
            keep_freed_memory(False)

    @torch.inference_mode()
    def step(self) -> list[Finished]:
        """Compute a chunk of the new prompts, and sample for every row that has its prompt."""
        if not self.busy:
            return []
        decoding, chunks, steps = self._scheduler.plan()
        rows = decoding + [row for row, n in chunks if row.computed + n == len(row.tokens)]
        sampler = self._sampler(rows, steps) if rows else None
        if sampler and not chunks:
            self.decoder.decode(rows, steps, sampler)
        else:
            logits = self.decoder.forward(decoding, chunks)
            if sampler:
                sampler(logits)
        for row in decoding:
            row.computed += steps
        for row, count in chunks:
            self._scheduler.prefilled(row, count)
        finished = self._record(rows, sampler) if sampler else []
        if self._shares_device and not self.busy:
            self._free_cache()
        heartbeat.beat()
        return finished

    def _sampler(self, rows: list[Row], steps: int) -> TokenSampler:
        draws = np.zeros((steps, len(rows), max(len(row.samples) for row in rows)))
        for at, row in enumerate(rows):
            for number, sample in enumerate(row.samples):
                draws[:, at, number] = sample.rng.random(steps)
        requests = (row.request for row in rows)
        samplings = [Sampling(r.temperature, r.top_p, r.top_k) for r in requests]
        return TokenSampler(samplings, draws, self._weights.device)

    def _record(self, rows: list[Row], sampler: TokenSampler) -> list[Finished]:
        """Add the sampled tokens to their completions. Any that follow an end are dropped."""
        finished, outcomes = [], {}
        # A row that might fork could not be decoded several tokens at a time.
        shares_rows = self.decoder.steps_at_once == 1
        for row, *drawn in zip(rows, *sampler.drawn(), strict=True):
            forks, stopping = defaultdict(list), self._stopping.of(row.request)
            for number, sample in enumerate(row.samples):
                completion = sample.completion
                for tokens, logprobs, entropy in zip(*drawn, strict=True):
                    self._append(completion, tokens[number], logprobs[number], entropy)
                    if stopping.has_stopped(completion.tokens):
                        completion.finish_reason = "stop"
                        break
                    if len(completion.tokens) == row.request.max_new_tokens:
                        completion.finish_reason = "length"
                if completion.finish_reason:
                    finished.append((row.request_id, sample.index, completion))
                else:
                    forks[completion.tokens[-1] if shares_rows else number].append(sample)
            outcomes[row] = list(forks.values())
        self._scheduler.sampled(outcomes)
        return finished

    def _append(self, completion: Completion, token: int, logprob: float, entropy: float) -> None:
        require_finite(logprob)
        completion.tokens.append(token)
        completion.logprobs.append(logprob)
        completion.versions.append(self._version)
        completion.entropy = (completion.entropy or 0.0) + entropy

    @torch.inference_mode()
    def _free_cache(self) -> None:
        self._scheduler.forget()
        self.decoder.reserve(0, 0, 0)


def _load(
    load_model: Callable[[], Model], *, try_onednn: bool = True
) -> tuple[Decoder, EngineWeights, list[str]]:
    """Load the model, and return its fastest decoder, its weights, and notes for the user."""
    model = load_model().requires_grad_(False)
    weights = EngineWeights(model)
    if reason := enable_fast_paths(model).no_packing:
        note = f"this model generates a sequence at a time, as {reason}"
        return UnbatchedDecoder(model), weights, [note]
    # The optional speed-ups (`onednn`, `fused_llama`, `graphs`) are applied here and nowhere else.
    if not (try_onednn and onednn.supports(model)):
        decoder, notes = graphs.capture_if_possible(_batched(model))
        return decoder, weights, notes
    with ignoring(AttributeError, RuntimeError, because="the model can run without oneDNN"):
        onednn.convert(model, weights.destinations)
        return _batched(model), weights, []
    # The model reads a layer's weight directly, or this torch cannot reorder one.
    del model, weights
    return _load(load_model, try_onednn=False)


def _batched(model: Model) -> BatchedDecoder:
    fused_llama.fuse_if_possible(decoder := BatchedDecoder(model))
    return decoder
