"""The engine that wraps vLLM's `AsyncLLM`, whose core generates in a process of its own.

Each `VllmEngine` owns a thread named "vllm", which runs the event loop for all of `AsyncLLM`'s
coroutines. Finished completions and errors come back to the caller's thread through a queue.
"""

import asyncio
import itertools
import queue
import shutil
import tempfile
import threading
from collections.abc import Coroutine
from concurrent import futures
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors.torch import save_file

from headrace.config.llm import LLMConfig
from headrace.diagnose.probes import SHARED_MEMORY
from headrace.llm.engines.protocol import Finished, StopConditions
from headrace.llm.engines.vllm.adapter import AdapterFiles, merged
from headrace.llm.engines.vllm.start import start
from headrace.llm.engines.vllm.verify import WeightVerifier
from headrace.llm.model.loading import file_buckets
from headrace.llm.types import Completion, Request
from headrace.runtime.weights import NamedTensors, Weights
from headrace.watchdog import heartbeat

T = TypeVar("T")

_STEP_S = 0.01  # short, because calls from the driver wait for a step to return
_POLL_S = 0.2
_FILE_BYTES = 256 << 20
_TOKENS_PER_MESSAGE = 8


class VllmEngine:
    """An `Engine` that passes each completion to vLLM as a request of its own."""

    def __init__(
        self, llm: LLMConfig, arguments: dict[str, Any], gpus: float, stopping: StopConditions
    ) -> None:
        self.notes: list[str] = []
        self._llm, self._stopping = llm, stopping
        self._version = 0
        self._on_cpu = not gpus
        self._can_sleep = arguments.get("enable_sleep_mode", True)
        self._asleep = self._updating = False
        self._finished: queue.SimpleQueue[tuple[int, Finished] | Exception] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._running: dict[int, tuple[int, futures.Future[None]]] = {}
        """Each completion's request id and task, by a serial number, as ids may be used again."""
        with ExitStack() as stack:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self.async_llm = start(arguments, gpus, stack)
            self.dtype: torch.dtype = self.async_llm.model_config.dtype
            self.max_sequences: int = self.async_llm.vllm_config.scheduler_config.max_num_seqs
            self.wait(self.async_llm.update_weight_version("0"))
            self._adapter = self._adapter_files(stack) if llm.lora_rank else None
            self._verifier = WeightVerifier(
                self._call_workers("headrace_fingerprints"),
                lambda names: self._call_workers("headrace_names", names)[0],
            )
            self._stack = stack.pop_all()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def submit(self, request_id: int, request: Request) -> None:
        for index in range(request.samples):
            number = next(self._numbers)
            work = self._generate(number, request_id, index, request)
            self._running[number] = request_id, asyncio.run_coroutine_threadsafe(work, self._loop)

    def cancel(self, request_id: int) -> None:
        for number in [n for n, (owner, _) in self._running.items() if owner == request_id]:
            self._running.pop(number)[1].cancel()

    def step(self) -> list[Finished]:
        if self._updating:  # paused for the learner's transfer, which has its own deadline
            heartbeat.beat()
        finished: list[Finished] = []
        try:
            item = self._finished.get(timeout=_STEP_S)
            while not isinstance(item, Exception):
                if self._running.pop(item[0], None):  # unless it was cancelled
                    finished.append(item[1])
                item = self._finished.get_nowait()
        except queue.Empty:
            return finished
        raise item

    def load_weights(self, weights: Weights) -> None:
        """`weights` has no tensors if none has changed, or if the learner sent them directly."""
        if not self._llm.lora_rank:
            self._load_model(weights)
        elif weights.tensors is not None:
            self._load_adapter(weights)
        if self._asleep:
            self.begin_update()
        self._version = weights.version
        self.wait(self.async_llm.update_weight_version(str(weights.version)))
        if self._asleep:
            self.wait(self.async_llm.wake_up(["kv_cache"]))
        if self._updating:
            self.wait(self.async_llm.resume_generation())
        self._asleep = self._updating = False

    def begin_update(self) -> None:
        """Pause for new weights. Requests lose their KV cache unless `llm.keep_kv_cache` is set."""
        if self._updating:
            return
        self._updating = True
        if self._asleep:  # the KV cache is restored last, which leaves room for the transfer
            self.wait(self.async_llm.wake_up(["weights"]))
        else:
            clear = not self._llm.keep_kv_cache
            self.wait(self.async_llm.pause_generation(mode="keep", clear_cache=clear))

    def clear_cache(self) -> None:
        """Do nothing, since vLLM's cache has a fixed size."""

    def sleep(self) -> None:
        if self._can_sleep and not self._asleep:
            # Level 1 keeps the weights on the host, in case the next step does not change them.
            self.wait(self.async_llm.sleep(level=1, mode="keep"))
            self._asleep = True

    def set_threads(self, count: int) -> None:
        if self._on_cpu:
            self._call_workers("headrace_set_threads", count)

    def close(self) -> None:
        for _, task in self._running.values():
            task.cancel()
        self._running.clear()
        self._stack.close()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, from any thread, and return its result.

        It polls, because vLLM never answers once its core, or the task that reads it, has died.
        """
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        while not futures.wait([future], _POLL_S).done:
            self._require_alive()
        heartbeat.beat()
        return future.result()

    def _require_alive(self) -> None:
        if self.async_llm.errored:
            raise self.async_llm.dead_error
        core = self.async_llm.engine_core
        if (reader := core.resources.output_queue_task) and reader.done():
            # The task left its exception in a queue, which vLLM reads only once there is a request.
            output = asyncio.run_coroutine_threadsafe(core.get_output_async(), self._loop)
            cause = output.exception() if futures.wait([output], _POLL_S).done else None
            output.cancel()
            raise RuntimeError("vLLM has stopped reading its engine core's replies") from cause

    def _adapter_files(self, stack: ExitStack) -> AdapterFiles | None:
        if not self.async_llm.vllm_config.lora_config:
            self.notes.append(
                "vLLM has no LoRA for this model, rank and device, so the adapter is merged into "
                "the weights, where bfloat16 rounds a small change away; llm.engine=native does not"
            )
            return None
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-adapter-"))
        return AdapterFiles(self._llm, Path(folder), self.async_llm.model_config.hf_text_config)

    def _load_adapter(self, weights: Weights) -> None:
        if adapter := self._adapter:
            adapter.write(weights)
            self.begin_update()
            self.wait(self.async_llm.add_lora(adapter.request(reload=True)))
            adapter.verify(weights, self._call_workers("headrace_adapter_fingerprints"))
        else:
            self._load_model(merged(weights, self._llm))

    def _load_model(self, weights: Weights) -> None:
        with ExitStack() as stack:
            # The files are written first, so that generation pauses only while they load.
            files = _write_files(weights.tensors, stack) if weights.tensors is not None else []
            if files or self._asleep:
                self.begin_update()
            if files:
                self._call_workers("headrace_load", files)
        self._verifier.verify(weights, self._call_workers("headrace_fingerprints"))

    def _call_workers(self, method: str, *arguments: Any) -> Any:
        return self.wait(self.async_llm.collective_rpc(method, args=arguments))

    async def _generate(self, number: int, request_id: int, index: int, request: Request) -> None:
        completion = Completion()
        try:
            prompt: dict[str, Any] = {"prompt_token_ids": request.prompt}
            if self._llm.keep_kv_cache:  # or the prefix cache could serve an older version
                prompt["cache_salt"] = f"version-{self._version}"
            sampling, adapter = self._sampling(request, index), self._adapter
            outputs = self.async_llm.generate(
                prompt, sampling, str(number), lora_request=adapter and adapter.request()
            )
            async for output in outputs:
                (part,) = output.outputs
                completion.tokens += part.token_ids
                completion.cached_tokens = output.num_cached_tokens or 0
                chosen = zip(part.token_ids, part.logprobs or [], strict=True)
                completion.logprobs += [ranked[token].logprob for token, ranked in chosen]
                heartbeat.beat()
            if part.finish_reason not in ("stop", "length"):
                raise RuntimeError(f"vLLM ended a request with {part.finish_reason!r}")
            for span in part.weight_versions:
                completion.versions += [int(span.version)] * (span.end - span.start)
            del completion.versions[len(completion.tokens) :]
            stopped = self._stopping.of(request).has_stopped(completion.tokens)
            completion.finish_reason = "stop" if stopped else part.finish_reason
            self._finished.put((number, (request_id, index, completion)))
        except Exception as error:
            self._finished.put(error)

    def _sampling(self, request: Request, index: int) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        strings = list(self._stopping.of(request).strings)
        return SamplingParams(
            max_tokens=request.max_new_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            seed=int(np.random.default_rng([*request.seed, index]).integers(1 << 62)),
            logprobs=0,
            ignore_eos=True,  # `stop_token_ids` has every end token
            stop_token_ids=sorted(self._stopping.tokens),
            stop=strings,
            detokenize=bool(strings),
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            output_kind=RequestOutputKind.DELTA,  # so that long completions show progress
            stream_interval=_TOKENS_PER_MESSAGE,
        )


def _write_files(tensors: NamedTensors, stack: ExitStack) -> list[str]:
    """Write files for vLLM's workers to map: in shared memory while it has room, then on disk."""
    folders: dict[Path | None, str] = {}
    files: list[str] = []
    for bucket in file_buckets(tensors, _FILE_BYTES):
        size = sum(tensor.nbytes for tensor in bucket.values())
        has_room = SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > 4 * size
        if (parent := SHARED_MEMORY if has_room else None) not in folders:
            folder = tempfile.TemporaryDirectory(prefix="headrace-weights-", dir=parent)
            folders[parent] = stack.enter_context(folder)
        files.append(f"{folders[parent]}/{len(files)}.safetensors")
        save_file(bucket, files[-1])
        heartbeat.beat()
    return files
