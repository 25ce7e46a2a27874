"""Headrace beside TRL on the same work. Run nothing else meanwhile; see docs/benchmarks.md."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

from runs import HERE, read_jsonl, run_headrace, run_trl
from sft import PEER_SETTINGS
from sft import compare as compare_sft
from tables import heading, show

from headrace.llm.data.generated import sums
from headrace.posix import prefer_huge_pages

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def call_models(name, *arguments):
    if name in ("native_speed", "sft_matrix_seconds"):
        prefer_huge_pages()  # as `headrace train` does
    import models

    return getattr(models, name)(*arguments)


def in_new_process(name, *arguments):
    """Call a function of `models.py`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call_models, name, *arguments).result()


def side_by_side(work, options, name, seed, model, reward, *overrides):
    """Run Headrace, and then TRL on the same rows in the same order."""
    out = work / f"headrace-{name}-{seed}"
    ours = run_headrace(out, f"seed={seed}", f"llm.model={model}", *overrides)
    groups = sorted(read_jsonl(out / "groups.jsonl"), key=lambda group: group["step"])
    train = sums("train")
    rows = [train[group["row"]] for group in groups]
    return ours, run_trl(work / f"trl-{name}-{seed}", options.peer, model, rows, reward, seed)


def costs(run):
    return round(run.step_seconds), round(run.total_seconds), run.peak_gb, fmean(run.lengths)


def show_speed_up(pairs):
    def speed_up(field):
        ours, theirs = (
            sum(getattr(run, field) for run in side) for side in zip(*pairs, strict=True)
        )
        return theirs / ours

    steps, total = speed_up("step_seconds"), speed_up("total_seconds")
    print(f"\nHeadrace takes the steps {steps:.1f}x as fast, and the whole command {total:.1f}x.")


COSTS = "steps, s", "command, s", "peak GB", "mean length"


def arithmetic(work, options):
    learning = "reward, last 10 steps", "held-out accuracy"
    heading("20 steps of `arithmetic`", "seed", "trainer", *COSTS, *learning)
    pairs = []
    for seed in options.seeds:
        pairs.append(side_by_side(work, options, "sums", seed, MODEL, "last_number"))
        for name, run in zip(["Headrace", "TRL"], pairs[-1], strict=True):
            accuracy = in_new_process("held_out_accuracy", run.model)
            show(seed, name, *costs(run), fmean(run.rewards[-10:]), accuracy)
    show_speed_up(pairs)


def fixed(work, options):
    heading("10 steps in which every group has a gradient and 32 tokens", "trainer", *COSTS)
    reward = f"llm.reward={HERE}/rewards.py:noise"
    pair = side_by_side(work, options, "fixed", 0, work / "endless", "noise", "steps=10", reward)
    for name, run in zip(["Headrace", "TRL"], pair, strict=True):
        show(name, *costs(run))
    show_speed_up([pair])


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
        show(staleness, *costs(run))
        runs.append(run)
    print(f"\nmax_staleness=4 is {runs[0].step_seconds / runs[1].step_seconds:.1f}x as fast as 0.")


def decode(work, options):
    columns = "native", "native, decode steps alone", "transformers' continuous batching"
    heading("Tokens/s: 50-token prompts, 64 new tokens", "requests", *columns)
    for count in (32, 64):
        speeds = (
            *in_new_process("native_speed", MODEL, count),
            in_new_process("transformers_speed", MODEL, count),
        )
        show(count, *map(round, speeds))


def engines(work, options):
    """Run both engines in the vLLM environment, so that only the engine differs."""
    speeds = "tokens/s while generating", "tokens/s overall"
    heading("8 synchronous steps of 32 completions, 32 tokens each", "engine", *speeds, *COSTS)
    for engine in ("native", "vllm"):
        out, reward = work / f"engine-{engine}", f"llm.reward={HERE}/rewards.py:noise"
        settings = f"llm.model={work / 'endless'}", "steps=8", "rollout.max_staleness=0", reward
        run = run_headrace(out, *settings, f"llm.engine={engine}", python=options.vllm)
        tokens = 32 * sum(run.lengths)
        waited = sum(
            m["timing/wait_for_generation_buffer"] for m in read_jsonl(out / "metrics.jsonl")
        )
        show(engine, round(tokens / waited), round(tokens / run.step_seconds), *costs(run))


def sft(work, options):
    if options.gsm8k:
        compare_sft(work, options, MODEL, in_new_process)
    else:
        print("\nSFT is left out; name a JSONL file of GSM8K's problems with --gsm8k.")


def main():
    cases = {case.__name__: case for case in (arithmetic, fixed, latency, decode, engines, sft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="a Python that has TRL")
    parser.add_argument("--vllm", required=True, help="a Python that has vLLM and Headrace")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training rows, as JSONL")
    parser.add_argument("--sft-steps", type=int, default=6)
    parser.add_argument("--sft-settings", nargs="+", choices=PEER_SETTINGS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as folder:
        in_new_process("save_endless", MODEL, Path(folder, "endless"))  # also downloads the model
        for name in options.cases:
            cases[name](Path(folder), options)


if __name__ == "__main__":
    main()
