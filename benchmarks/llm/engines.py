"""The benchmark steps that drive an engine or a learner directly.

As a script, it writes one engine's decoding speed, so that it can run in vLLM's environment.
"""

import json
import math
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
import transformers

import tiny
from headrace import Config
from headrace.config.llm import EngineArgs
from headrace.llm.engines.native.engine import NativeEngine
from headrace.llm.engines.protocol import StopConditions
from headrace.llm.types import Request
from headrace.posix import prefer_huge_pages
from headrace.workloads import workload_of

PROMPT_TOKENS, NEW_TOKENS = 50, 64
SHORTEST, LONGEST, CACHED_TOKENS = 50, 4000, 64_000


def prompts(count, seed=0):
    """Return random prompts, which share no prefix."""
    rng = random.Random(f"{count} {seed}")
    return [[rng.randrange(100, 40_000) for _ in range(PROMPT_TOKENS)] for _ in range(count)]


def timed(work, *arguments):
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


def decoding_speeds(kind, model, dtype, counts):
    """Return tokens per second for each count, with prefill and without, after a warm-up."""
    settings = {"llm.model": model, "llm.engine": kind, "llm.max_new_tokens": 128}
    settings |= {"llm.dtype": dtype, "llm.engine_args.kv_cache_memory_bytes": 2 << 30}
    worker = workload_of(Config.load("arithmetic", settings)).rollout_factory()()

    def run(count, tokens, seed):
        asked = [Request(ids, 1, tokens, 1.0, (n,)) for n, ids in enumerate(prompts(count, seed))]
        groups, seconds = timed(tiny.generate, worker.engine, asked)
        return sum(len(completion.tokens) for (completion,) in groups), seconds

    run(counts[0], 4, 0)
    speeds = []
    for count in counts:
        (first, prefill), (tokens, seconds) = run(count, 1, 1), run(count, NEW_TOKENS, 2)
        speeds.append((tokens / seconds, (tokens - first) / (seconds - prefill)))
    worker.close()
    return speeds


def transformers_speed(name, dtype, count):
    sampling = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0, eos_token_id=-1
    )
    batching = transformers.ContinuousBatchingConfig(
        max_memory_percent=0.1, max_batch_tokens=512, return_logprobs=True
    )
    model = tiny.load_model(name).to(getattr(torch, dtype))
    results, seconds = timed(
        lambda: model.generate_batch(prompts(count), sampling, batching, warmup=False)
    )
    return sum(len(result.generated_tokens) for result in results.values()) / seconds


def generation_and_training_seconds(folder):
    """Return the model's size, and the times for 4 groups of 8 with 50 + 64 tokens."""
    engine, times = tiny.make_engine(folder, stop=()), []
    learner = tiny.make_learner(folder, "builtin:sums-train", dtype="float32")
    for seed in range(3):  # the first makes the optimizer's state
        asked = [Request(ids, 8, NEW_TOKENS, 1.0, (n,)) for n, ids in enumerate(prompts(4, seed))]
        groups, generation = timed(tiny.generate, engine, asked)
        pairs = zip(asked, groups, strict=True)
        learner.prepare([tiny.as_group(one.prompt, group, [1.0, -1.0] * 4) for one, group in pairs])
        update, training = timed(learner.train, 0)
        times.append((generation, training))
    gap = update.metrics["policy/logprob_gap"]
    return learner.model.num_parameters(), *map(fmean, zip(*times[1:], strict=True)), gap


class EndsAt(StopConditions):
    """Ends a completion at the length in its request's seed, which the engine cannot foresee."""

    def __init__(self, length=None):
        self.length = length

    def of(self, request):
        return EndsAt(request.seed[1])

    def has_stopped(self, tokens):
        return len(tokens) == self.length


def requests_at_once(spread):
    """Return the mean number that run while others wait, and the share of work that is repeated."""
    rng = random.Random(0)
    draw = {
        "uniform": lambda: rng.randint(SHORTEST, LONGEST),
        "log-uniform": lambda: round(math.exp(rng.uniform(*map(math.log, (SHORTEST, LONGEST))))),
    }[spread]
    with tempfile.TemporaryDirectory() as folder:
        size = tiny.make_engine(tiny.save_model("least-llama", folder)).decoder.bytes_per_token
        model, computed = tiny.load_model(folder), []
    args = EngineArgs(kv_cache_memory_bytes=CACHED_TOKENS * size)
    engine = NativeEngine(lambda: model, EndsAt(), args)
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    lengths = [draw() for _ in range(300)]
    for number, length in enumerate(lengths):
        engine.submit(number, Request([1, 3], 1, LONGEST, 1.0, (number, length)))
    running, left = [], len(lengths)
    while engine.busy:
        left -= len(engine.step())
        running += [now] if (now := len(engine.running())) < left else []
    return fmean(running), sum(computed) / (sum(lengths) + len(lengths)) - 1


if __name__ == "__main__":
    prefer_huge_pages()
    out, kind, model, dtype, *counts = sys.argv[1:]  # a file, since vLLM logs to stdout
    Path(out).write_text(json.dumps(decoding_speeds(kind, model, dtype, list(map(int, counts)))))
