"""TRL's GRPOTrainer on the rows of a JSONL file, in their order. Runs in the peer's environment."""

import json
import re
import sys
import time
import zlib
from pathlib import Path
from statistics import fmean

import shop
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def last_number(completions, answer, **_):
    numbers = [re.findall(r"\d+(?:\.\d+)?", reply[0]["content"])[-1:] for reply in completions]
    return [
        float(bool(n) and float(n[0]) == float(a)) for n, a in zip(numbers, answer, strict=True)
    ]


def noise(completion_ids, **_):
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


class Stopwatch(TrainerCallback):
    """Times the training steps, without loading the model or saving the final checkpoint."""

    def on_train_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):  # called before the step's checkpoint is saved
        self.seconds = time.perf_counter() - self.began


def main(
    model,
    data,
    reward,
    out,
    *,
    steps,
    groups,
    dtype,
    seed=0,
    tokens=32,
    turns=1,
    rows_at_once=32,
    lr=2e-5,
):
    """With several `turns`, the model has the tools of `shop.py`, and `tokens` covers them all."""
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    for row in rows:
        if isinstance(row["prompt"], str):
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]
    settings = GRPOConfig(
        output_dir=out,
        seed=seed,
        use_cpu=True,
        bf16=dtype == "bfloat16",
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        shuffle_dataset=False,
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=8 * groups // rows_at_once,
        num_generations=8,
        max_completion_length=tokens,
        max_tool_calling_iterations=turns - 1,
        # As in Headrace, one turn that rambles on must not hold up the whole batch for long.
        generation_kwargs={"max_new_tokens": 32} if turns > 1 else None,
        learning_rate=lr,
        lr_scheduler_type="constant",
        max_steps=steps,
        save_steps=steps,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
    )
    stopwatch = Stopwatch()
    trainer = GRPOTrainer(
        model,
        {"last_number": last_number, "noise": noise}[reward],
        settings,
        train_dataset=Dataset.from_list(rows),
        callbacks=[stopwatch],
        tools=shop.TOOLS if turns > 1 else None,
    )
    trainer.train()
    logs = [line for line in trainer.state.log_history if "reward" in line]
    result = {
        "step_seconds": stopwatch.seconds,
        "rewards": [line["reward"] for line in logs],
        "lengths": [line["completions/mean_length"] for line in logs],
        "turns": 1 + fmean(line.get("tools/call_frequency", 0) for line in logs),
    }
    Path(out, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:-1], **json.loads(sys.argv[-1]))
