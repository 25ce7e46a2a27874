"""Estimating a language-model job's memory and disk, and finding settings under which it fits."""

import itertools
import json
import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from headrace.checks.host import Footprint
from headrace.config import Config
from headrace.config.llm import (
    GPU_MICRO_BATCH_TOKENS,
    MICRO_BATCH_TOKENS,
    NATIVE_MAX_NUM_SEQS,
    LLMConfig,
)
from headrace.core.types import PROCESS_BYTES, ResourceEstimate, Shortfall
from headrace.diagnose.probes import available_memory
from headrace.llm.engines.native.engine import CACHE_SHARE_OF_FREE_MEMORY
from headrace.llm.engines.vllm.arguments import gpu_fraction, share_the_drivers_gpu
from headrace.llm.model.learner_memory import ModelShapes, learner_bytes
from headrace.llm.model.logprobs import rows_at_once

_CONTEXT_BYTES = 600 << 20  # for each process that uses CUDA
_FRAGMENTATION = 1.05
_VLLM_BYTES = 2 << 30  # on the host: its two processes, before any model
_VLLM_WORKING_BYTES = 3 << 29  # on a GPU: activations, logits and CUDA graphs
_VLLM_BLOCK = 128  # tokens, on a CPU
_IPC_BUFFER_BYTES = 1 << 30
_SMALLEST_SUGGESTION = 256
_SUGGESTED_RANK = 16
_SUGGESTIONS = 3

Changes = dict[str, Any]
"""New values of settings, by their dotted names."""


@dataclass(frozen=True)
class JobShape:
    """The settings, model shapes and prompt length that a run's memory depends on."""

    config: Config
    llm: LLMConfig
    model: ModelShapes
    prompt: int
    """The number of tokens in the longest prompt."""
    teacher: ModelShapes | None = None

    def changed(self, changes: Changes) -> "JobShape":
        def section(prefix: str) -> Changes:
            split = {name: name.rpartition(".") for name in changes}
            return {key: changes[name] for name, (path, _, key) in split.items() if path == prefix}

        engine = self.llm.engine_args.model_copy(update=section("llm.engine_args"))
        llm = self.llm.model_copy(update=section("llm") | {"engine_args": engine})
        learner = self.config.learner.model_copy(update=section("learner"))
        return replace(self, llm=llm, config=self.config.model_copy(update={"learner": learner}))


def fit(job: JobShape, shortfall: Shortfall) -> tuple[JobShape, ResourceEstimate]:
    """Turn on the unset memory savers that the job needs, and return it with its estimate.

    If it still does not fit, the estimate suggests settings under which it would.
    """

    def missing_bytes(job: JobShape) -> int:
        return shortfall(estimate(job))

    def best(job: JobShape) -> Changes:
        choices = [{}, *_turning_on(job, currently=None)]
        if (
            job.config.learner.gpus_per_worker
            and job.llm.micro_batch_tokens == GPU_MICRO_BATCH_TOKENS
        ):
            sizes = [size for size in _halves(GPU_MICRO_BATCH_TOKENS) if size >= MICRO_BATCH_TOKENS]
            smaller = [{}, *({"llm.micro_batch_tokens": size} for size in sizes)]
            choices = [savers | size for savers in choices for size in smaller]
        return min(choices, key=lambda changes: missing_bytes(job.changed(changes)))

    def fits(changes: Changes) -> bool:
        other = job.changed(changes)
        return not missing_bytes(other.changed(best(other)))

    chosen = job.changed(changes := best(job))
    sizes = estimate(chosen)
    if changes:
        sizes = replace(sizes, note=_why_changed(changes))
    if missing_bytes(chosen):
        # A single learner finds a budget that fits by itself, at the cost of some repeated steps.
        least = min(job.llm.micro_batch_tokens, _SMALLEST_SUGGESTION)
        recovers = job.config.learner.workers < 2 and fits({"llm.micro_batch_tokens": least})
        fix = _what_would_fit(job, fits)
        rollout, learner = (
            replace(role, fix=fix, must_fit=not recovers) for role in (sizes.rollout, sizes.learner)
        )
        sizes = replace(sizes, rollout=rollout, learner=learner)
    return chosen, sizes


def estimate(job: JobShape) -> ResourceEstimate:
    """Estimate the memory of each role, and the disk space of a checkpoint."""
    config, llm, model = job.config, job.llm, job.model
    gpus, ranks = config.learner.gpus_per_worker, max(config.learner.workers, 1)
    held = learner_bytes(model, llm, job.prompt, _itemsize(llm, gpus), ranks, on_cpu=not gpus)
    sent = held.trained * _itemsize(llm, config.rollout.gpus_per_worker)
    host = PROCESS_BYTES + (sent // ranks if config.has_actors else 0)  # in Ray's object store
    loading = 4 * model.parameters // ranks  # each rank maps the files, and copies its own shard
    if model.has_experts and ranks > 1:  # stacking the experts copies them all
        loading += 2 * model.parameters
    teacher = None
    if job.teacher and config.teacher.workers:
        teacher = _teacher_footprint(job.teacher, job)
    elif job.teacher:  # its forward pass needs less than the student's backward pass
        shared = job.teacher.parameters * _itemsize(llm, gpus) // ranks
        held = replace(held, resting=held.resting + shared, peak=held.peak + shared)
    if gpus:
        sending = _IPC_BUFFER_BYTES if llm.engine == "vllm" else 0
        idle = _CONTEXT_BYTES + held.resting + sending if _share_gpu_in_turns(config) else None
        peak = _CONTEXT_BYTES + int(_FRAGMENTATION * held.peak)
        learner = Footprint(host + max(loading, held.on_host), gpu=peak, gpu_idle=idle)
    else:
        learner = Footprint(host + max(loading, held.peak))
    rollout = _engine_footprint(job) if config.generates else Footprint(0)
    weights = 0 if llm.lora_rank else 4 * model.parameters
    return ResourceEstimate(
        rollout, learner, weights, checkpoint=12 * held.trained, teacher=teacher
    )


def _teacher_footprint(teacher: ModelShapes, job: JobShape) -> Footprint:
    """Return its weights, and one chunk of logits with their logprobs and probabilities."""
    gpus = job.config.teacher.gpus_per_worker
    weights = teacher.parameters * _itemsize(job.llm, gpus)
    rows = rows_at_once(teacher.vocabulary, job.llm.micro_batch_tokens, on_cpu=not gpus)
    peak = weights + 12 * min(rows, job.llm.micro_batch_tokens) * teacher.vocabulary
    fix = "use a smaller llm.teacher, or give it a device of its own with teacher.gpus_per_worker=1"
    if gpus:
        return Footprint(PROCESS_BYTES + weights, gpu=_CONTEXT_BYTES + peak, fix=fix)
    return Footprint(PROCESS_BYTES + peak, fix=fix)


def cache_bytes(job: JobShape) -> int:
    """Return the size of the KV cache for all the sequences that one engine runs at once."""
    config, llm = job.config, job.llm
    if given := llm.engine_args.kv_cache_memory_bytes:
        return given
    groups = llm.groups_per_step * (config.rollout.max_staleness + 1)
    rows = math.ceil(groups / max(config.rollout.workers, 1)) * llm.group_size
    rows = min(rows, llm.engine_args.max_num_seqs or NATIVE_MAX_NUM_SEQS)
    rows += 1 if llm.engine == "vllm" else 0  # vLLM reserves one block
    row = _row_bytes(job)
    if config.rollout.gpus_per_worker:
        return rows * row
    return min(rows * row, max(int(available_memory() * CACHE_SHARE_OF_FREE_MEMORY), 2 * row))


def _engine_footprint(job: JobShape) -> Footprint:
    config, llm = job.config, job.llm
    gpus, processes = config.rollout.gpus_per_worker, llm.engine_args.processes
    given = llm.engine_args.kv_cache_memory_bytes
    weights = job.model.parameters * _itemsize(llm, gpus)
    host = PROCESS_BYTES + weights + (_VLLM_BYTES * processes if llm.engine == "vllm" else 0)
    if not gpus:
        return Footprint(host + cache_bytes(job))
    if llm.engine == "vllm":
        shards = processes // (llm.engine_args.data_parallel_size or 1)
        least = weights // shards + (given or _row_bytes(job) // shards) + _VLLM_WORKING_BYTES
        sleeps = config.rollout.colocate and llm.engine_args.enable_sleep_mode is not False
        return Footprint(
            host,
            gpu=_CONTEXT_BYTES + least,
            gpu_fraction=gpu_fraction(config, llm),
            # Asleep, it still has its context and its CUDA graphs.
            gpu_idle=2 * _CONTEXT_BYTES if sleeps else None,
            fraction_must_be_free=bool(given),
        )
    resting = weights + (0 if share_the_drivers_gpu(config) else _CONTEXT_BYTES)
    return Footprint(
        host,
        gpu=resting + (given or _row_bytes(job)),
        gpu_idle=resting if _share_gpu_in_turns(config) else None,
        cache=None if given else (cache_bytes(job), CACHE_SHARE_OF_FREE_MEMORY),
    )


def _row_bytes(job: JobShape) -> int:
    """Return the size of the cache of one sequence of the greatest length."""
    length = job.prompt + job.llm.max_new_tokens
    if job.llm.engine == "vllm":
        length += -length % _VLLM_BLOCK
    itemsize = _itemsize(job.llm, job.config.rollout.gpus_per_worker)
    # The built-in engine keeps a recurrent state for the sequence, and one for its next turn.
    states = 2 * job.model.state_bytes if job.llm.engine == "native" else 0
    return length * job.model.kv_per_token * itemsize + states


def _share_gpu_in_turns(config: Config) -> bool:
    in_turn = share_the_drivers_gpu(config) and not config.rollout.max_staleness
    return config.rollout.colocate or in_turn


def _itemsize(llm: LLMConfig, gpus: float) -> int:
    return 2 if llm.dtype == "bfloat16" or (llm.dtype == "auto" and gpus) else 4


def _turning_on(job: JobShape, *, currently: bool | None) -> list[Changes]:
    """Return each way to turn on the memory savers that have this value, the fastest first."""
    savers = {"llm.gradient_checkpointing": job.llm.gradient_checkpointing}
    if job.config.learner.gpus_per_worker:
        savers["llm.offload_optimizer"] = job.llm.offload_optimizer
    names = [name for name, value in savers.items() if value is currently]
    return [dict.fromkeys(some, True) for n in (1, 2) for some in itertools.combinations(names, n)]


def _why_changed(changes: Changes) -> str:
    costs = {
        "llm.gradient_checkpointing": "which computes each layer twice",
        "llm.offload_optimizer": "which moves AdamW's moments to the host and back at each update",
    }
    explained = ", and ".join(
        f"{name} is on, {costs[name]}" if name in costs else f"{name} is {value}"
        for name, value in changes.items()
    )
    override = "; an explicit setting would override this" if costs.keys() & changes.keys() else ""
    return f"to fit in memory, {explained}{override}"


def _what_would_fit(job: JobShape, fits: Callable[[Changes], bool]) -> str:
    """Suggest each kind's mildest sufficient change. Failing that, combine two kinds, or all."""
    kinds = [remedies for remedies in _remedies(job) if remedies]
    for count in (1, 2, len(kinds)):
        working: list[Changes] = []
        for together in itertools.combinations(kinds, count):
            if count > 2:  # there are too many combinations, so try only each kind's strongest
                together = tuple(remedies[-1:] for remedies in together)
            tried = (dict(ChainMap(*reversed(parts))) for parts in itertools.product(*together))
            working += itertools.islice(filter(fits, tried), 1)
        if working:
            return "it would fit with " + ", or with ".join(
                map(as_overrides, working[:_SUGGESTIONS])
            )
    return "no setting would make it fit: use a smaller model, shorter prompts or more memory"


def _remedies(job: JobShape) -> Iterator[list[Changes]]:
    """Yield each kind of change, mildest first. Kinds that do not alter the training come first."""
    config, llm = job.config, job.llm
    yield _turning_on(job, currently=False)
    yield [{"llm.micro_batch_tokens": tokens} for tokens in _halves(llm.micro_batch_tokens)]
    if cache := llm.engine_args.kv_cache_memory_bytes:
        sizes = [size for size in _halves(cache) if size >= _row_bytes(job)]
        yield [{"llm.engine_args.kv_cache_memory_bytes": size} for size in sizes]
    if llm.engine == "vllm" and config.rollout.gpus_per_worker:
        now = gpu_fraction(config, llm)
        fractions = sorted((tenths / 10 for tenths in range(1, 10)), key=lambda x: abs(x - now))
        yield [{"llm.engine_args.gpu_memory_utilization": fraction} for fraction in fractions]
    if config.learner.gpus_per_worker == 1 and not config.rollout.colocate:
        yield [{"learner.workers": n} for n in (2, 4, 8) if n > config.learner.workers]
    if not llm.lora_rank:
        yield [{"llm.lora_rank": _SUGGESTED_RANK}]
    if llm.algorithm != "sft":
        yield [{"llm.max_new_tokens": tokens} for tokens in _halves(llm.max_new_tokens)]


def _halves(value: int) -> list[int]:
    return [value >> n for n in range(1, 7) if value >> n >= _SMALLEST_SUGGESTION]


def as_overrides(changes: Changes) -> str:
    """Format changes as command-line overrides."""
    return " ".join(f"{name}={json.dumps(value)}" for name, value in changes.items())
