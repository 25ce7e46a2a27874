"""Headrace beside TRL on the same work. Run nothing else meanwhile; see docs/benchmarks.md."""

import argparse
import importlib
import json
import multiprocessing
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median

import long_jobs
from runs import (
    COSTS,
    HERE,
    NOISE,
    first_token_seconds,
    matrix_seconds,
    read_jsonl,
    run_headrace,
    run_trl,
    show_pair,
)
from sft import PEER_SETTINGS
from sft import compare as compare_sft
from tables import heading, show

from headrace.llm.data.generated import sums
from headrace.posix import prefer_huge_pages

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _call(name, *arguments):
    prefer_huge_pages()  # as `headrace train` does
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(module or "models"), function)(*arguments)


def in_new_process(name, *arguments):
    """Call `module.function`, or a function of `models.py`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_call, name, *arguments).result()


def side_by_side(work, options, name, seed, model, reward, *overrides):
    """Run Headrace, and then TRL on the same rows in the same order, in the same precision."""
    out = work / f"headrace-{name}-{seed}"
    ours = run_headrace(out, f"seed={seed}", f"llm.model={model}", *overrides, dtype=options.dtype)
    groups = sorted(read_jsonl(out / "groups.jsonl"), key=lambda group: group["step"])
    train = sums("train")
    rows = [train[group["row"]] for group in groups]
    out, same = work / f"trl-{name}-{seed}", {"seed": seed, "dtype": ours.dtype}
    return ours, run_trl(out, options.peer, model, rows, reward, **same)


def arithmetic(work, options):
    learning = "reward, last 10 steps", "held-out accuracy"
    heading("20 steps of `arithmetic`", "seed", "trainer", *COSTS, *learning, "products alone, s")
    ratios = []
    for seed in options.seeds:
        ours, theirs = side_by_side(work, options, "sums", seed, MODEL, "last_number")
        limit = round(matrix_seconds(ours, in_new_process, MODEL))
        for name, run, least in [("Headrace", ours, limit), ("TRL", theirs, "")]:
            accuracy = in_new_process("held_out_accuracy", run.model)
            show(seed, name, *run.costs, fmean(run.rewards[-10:]), accuracy, least)
        ratios.append(theirs.step_seconds / ours.step_seconds)
    print(f"\nIn {ours.dtype}, the steps are {median(ratios):.1f}x as fast, as the seeds' median.")


def fixed(work, options):
    title, model = "10 steps in which every group has a gradient and 32 tokens", work / "endless"
    pair = side_by_side(work, options, "fixed", 0, model, "noise", "steps=10", NOISE)
    show_pair(title, *pair, in_new_process, model)


def gsm8k(work, options):
    long_jobs.gsm8k(work, options, in_new_process)


def tools(work, options):
    long_jobs.tools(work, options, in_new_process)


def turns(work, options):
    long_jobs.turns(work, options, in_new_process)


def hybrid(work, options):
    columns = "model", "parameters, M", "generation, s", "training, s", "logprob gap"
    heading("Random models: 4 groups of 8, with 50 + 64 tokens", *columns)
    for family in ("qwen3", "qwen3_5"):
        folder = in_new_process("save_random", family, work / "original", work / family)
        size, *seconds, gap = in_new_process("engines.generation_and_training_seconds", folder)
        show(family, size / 1e6, *seconds, f"{gap:.0e}")


def capacity(work, options):
    columns = "lengths", "at once", "if each reserved its longest", "tokens computed again"
    heading("Completions of 50 to 4,000 tokens in a cache of 64,000", *columns)
    for spread in ("uniform", "log-uniform"):
        running, repeated = in_new_process("engines.requests_at_once", spread)
        show(spread, running, 64_000 // 4002, f"{repeated:.0%}")


def start(work, options):
    heading("From the command to the first token of `arithmetic`", "source", "median of 5, s")
    sources = {"this": None} | ({str(options.before): options.before} if options.before else {})
    times = {name: [] for name in sources}
    for number in range(5):
        for at, (name, source) in enumerate(sources.items()):
            times[name].append(first_token_seconds(work / f"start-{at}-{number}", source))
    for name, seconds in times.items():
        show(name, median(seconds))


def latency(work, options):
    heading("20 steps with long-tailed reward latency", "max_staleness", *COSTS)
    runs = []
    for staleness in (0, 4):
        run = run_headrace(
            work / f"latency-{staleness}",
            f"llm.model={work / 'endless'}",
            "llm.max_new_tokens=12",
            f"llm.reward={HERE}/rewards.py:long_tailed",
            "rollout.reward_processes=32",
            f"rollout.max_staleness={staleness}",
        )
        show(staleness, *run.costs)
        runs.append(run)
    print(f"\nmax_staleness=4 is {runs[0].step_seconds / runs[1].step_seconds:.1f}x as fast as 0.")


def decode(work, options):
    """Run both engines in the vLLM environment, so that only the engine differs."""
    model, counts, dtype = work / "endless", (32, 64), options.dtype
    heading(
        f"Tokens/s in {dtype}: 50-token prompts, 64 new tokens",
        "engine",
        "requests",
        "all",
        "decoding",
    )
    for engine in ("native", "vllm"):
        out = work / f"decode-{engine}.json"
        command = [options.vllm, HERE / "engines.py", out, engine, model, dtype, *map(str, counts)]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        for count, speeds in zip(counts, json.loads(out.read_text()), strict=True):
            show(engine, count, *map(round, speeds))
    for count in counts:
        speed = in_new_process("engines.transformers_speed", model, dtype, count)
        show("transformers' continuous batching", count, round(speed), "")
        limit = 1 / in_new_process("matrix_seconds", model, dtype, 0, 1, count)
        show("matrix products alone", count, "", round(limit))


def engines(work, options):
    """Run both engines in the vLLM environment, so that only the engine differs."""
    speeds = "tokens/s while generating", "tokens/s overall"
    heading("8 synchronous steps of 32 completions, 32 tokens each", "engine", *speeds, *COSTS)
    for engine in ("native", "vllm"):
        out = work / f"engine-{engine}"
        settings = f"llm.model={work / 'endless'}", "steps=8", "rollout.max_staleness=0", NOISE
        settings = *settings, f"llm.engine={engine}"
        run = run_headrace(out, *settings, dtype=options.dtype, python=options.vllm)
        tokens = 32 * sum(run.lengths)
        waited = sum(
            m["timing/wait_for_generation_buffer"] for m in read_jsonl(out / "metrics.jsonl")
        )
        show(engine, round(tokens / waited), round(tokens / run.step_seconds), *run.costs)


def sft(work, options):
    if options.gsm8k:
        compare_sft(work, options, MODEL, in_new_process)
    else:
        print("\nSFT is left out; name a JSONL file of GSM8K's problems with --gsm8k.")


def main():
    beside_a_peer = arithmetic, fixed, gsm8k, tools, decode, engines, sft
    cases = {x.__name__: x for x in (*beside_a_peer, turns, hybrid, capacity, latency, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="a Python that has TRL")
    parser.add_argument("--vllm", required=True, help="a Python that has vLLM and Headrace")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default, the faster")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training rows, as JSONL")
    parser.add_argument("--long-steps", type=int, default=2, help="for gsm8k and tools")
    parser.add_argument("--long-groups", type=int, default=2, help="in each of those steps")
    parser.add_argument("--before", type=Path, help="for start: the src of another checkout")
    parser.add_argument("--sft-steps", type=int, default=6)
    parser.add_argument("--sft-settings", nargs="+", choices=PEER_SETTINGS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as folder:
        in_new_process("save_endless", MODEL, Path(folder, "endless"))  # also downloads the model
        in_new_process("save_original", MODEL, Path(folder, "original"))
        options.dtype = options.dtype or in_new_process("fastest_dtype", Path(folder, "original"))
        for name in options.cases:
            cases[name](Path(folder), options)


if __name__ == "__main__":
    main()
