"""SFT on GSM8K's solutions, beside TRL's SFTTrainer in each of its settings that may be fastest."""

import json
import sys
from pathlib import Path

import tomli_w
from runs import HERE, measure, read_jsonl
from tables import heading, show

ROWS_A_STEP = 8
ALONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS_A_STEP}
TOGETHER = {"per_device_train_batch_size": ROWS_A_STEP}
PURE_BFLOAT16 = {"bf16": False, "weights": "bfloat16"}
PADDING_FREE = TOGETHER | {"padding_free": True, "max_length": None}
FLOAT32_SETTINGS = {
    "float32": ALONE | {"bf16": False},
    "float32-padded": TOGETHER | {"bf16": False},
    "float32-padding-free": PADDING_FREE | {"bf16": False},
}
PEER_SETTINGS = FLOAT32_SETTINGS | {
    "mixed": ALONE | {"bf16": True},
    "mixed-padded": TOGETHER | {"bf16": True},
    "pure": ALONE | PURE_BFLOAT16,
    "pure-padding-free": PADDING_FREE | PURE_BFLOAT16,
}


def settings_for_this_cpu():
    """Without instructions for bfloat16, its matrix products are 7 to 50 times as slow."""
    return PEER_SETTINGS if "bf16" in Path("/proc/cpuinfo").read_text() else FLOAT32_SETTINGS


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_conversation(problem):
    turns = ("user", problem["question"]), ("assistant", problem["answer"])
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def run_peer(out, python, model, data, settings):
    command = [python, HERE / "trl_sft_peer.py", model, data, json.dumps(settings), out]
    total, peak = measure(command, out.with_suffix(".log"))
    return json.loads((out / "result.json").read_text()), total, peak


def compare(work, options, model, in_new_process):
    rows = [as_conversation(problem) for problem in read_jsonl(options.gsm8k)]
    data = write_jsonl(work / "gsm8k.jsonl", rows)
    llm = {"model": model, "algorithm": "sft", "data": str(data), "groups_per_step": ROWS_A_STEP}
    (config := work / "sft.toml").write_text(
        tomli_w.dumps({"steps": options.sft_steps, "llm": llm})
    )
    columns = "steps, s", "matrix products, s", "command, s", "peak GB", "last loss"
    heading(f"{options.sft_steps} steps of SFT on {ROWS_A_STEP} solutions", "trainer", *columns)
    ours, theirs = {}, {}
    names = options.sft_settings or settings_for_this_cpu()
    for dtype in ["float32"] + ["bfloat16"] * any(name not in FLOAT32_SETTINGS for name in names):
        out, setting = work / f"sft-{dtype}", f"llm.dtype={dtype}"
        command = [Path(sys.executable).with_name("headrace"), "train", config, setting]
        total, peak = measure(
            [*command, "checkpoint.every=0", "--out", out], out.with_suffix(".log")
        )
        metrics = read_jsonl(out / "metrics.jsonl")
        saving = sum(m["timing/save_checkpoints"] + m["timing/save_hf_model"] for m in metrics)
        ours[dtype] = sum(line["timing/step"] for line in metrics) - saving
        products = in_new_process("sft_matrix_seconds", config, setting)
        loss = metrics[-1]["policy/loss"]
        show(f"Headrace, {dtype}", round(ours[dtype]), round(products), round(total), peak, loss)
    order = [rows[group["row"]] for group in read_jsonl(out / "groups.jsonl")]
    data = write_jsonl(work / "in-order.jsonl", order)
    for name in names:
        settings = PEER_SETTINGS[name]
        result, total, peak = run_peer(work / f"trl-{name}", options.peer, model, data, settings)
        theirs[name] = result["step_seconds"]
        show(f"TRL, {name}", round(theirs[name]), "", round(total), peak, result["losses"][-1])
    for dtype, seconds in ours.items():
        print(f"\nIn {dtype}, Headrace is {min(theirs.values()) / seconds:.2f}x TRL's fastest.")

    first = write_jsonl(work / "first.jsonl", order[:ROWS_A_STEP])
    exact = ALONE | {"bf16": False, "max_grad_norm": 0, "gradient": True}
    result, *_ = run_peer(work / "trl-gradient", options.peer, model, first, exact)
    saved = work / "trl-gradient/gradient.safetensors"
    loss, distance = in_new_process("sft_gradient_distance", config, saved)
    print(
        f"\nIn float32, the first loss is {loss:.6f}, and TRL's {result['losses'][0]:.6f}. "
        f"The gradients differ by {distance:.1e} of their norm."
    )
