"""Run directories whose completions are drawn from a function of the step, with no model."""

import json
import random
from statistics import fmean, pstdev

import tomli_w

from headrace.analysis.learning.history import History
from headrace.analysis.learning.verdict import learning_verdict

GROUPS, SIZE = 4, 8


def ramp(step, start, end, since=0, over=20):
    return start + (end - start) * min(max((step - since) / over, 0), 1)


def write_run(folder, draw, steps=60, *, seed=0, metrics=lambda step: {}, **settings):
    """`draw(step, rng)` gives a dict of `reward` and any `text`, `correct`, `parts`, `cut`."""
    rng, lines, records = random.Random(seed), [], []
    if "eval/reward_mean" in (first := metrics(0)):
        lines.append({"step": 0} | first)
    for step in range(1, steps + 1):
        groups = [[draw(step, rng) for _ in range(SIZE)] for _ in range(GROUPS)]
        records += [_record(step, GROUPS * step + at, group) for at, group in enumerate(groups)]
        lines.append(_line(step, groups, rng) | metrics(step))
    folder.mkdir(exist_ok=True)
    (folder / "config.toml").write_text(tomli_w.dumps({"steps": steps} | settings))
    for name, rows in (("metrics", lines), ("groups", records)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def judge(folder):
    history = History()
    for line in (folder / "metrics.jsonl").read_text().splitlines():
        history.add(json.loads(line))
    return learning_verdict(history, folder)


def _record(step, row, group):
    record = {
        "step": step,
        "ending": "trained",
        "row": row,
        "prompt": f"question {row}",
        "rewards": [c["reward"] for c in group],
        "completions": [c.get("text", "an answer") for c in group],
        "finish_reasons": ["length" if c.get("cut") else "stop" for c in group],
    }
    if "correct" in group[0]:
        record["correct"] = [c["correct"] for c in group]
    if parts := group[0].get("parts"):
        record["reward_parts"] = {name: [c["parts"][name] for c in group] for name in parts}
    return record


def _line(step, groups, rng):
    every = [completion for group in groups for completion in group]
    trained = sum(len({c["reward"] for c in group}) > 1 for group in groups)
    line = {
        "step": step,
        "reward/mean": fmean(c["reward"] for c in every),
        "reward/std": pstdev(float(c["reward"]) for c in every),
        "groups/trained": trained,
        "groups/zero_variance": GROUPS - trained,
        "completion/truncation_rate": fmean(c.get("cut", False) for c in every),
        "policy/entropy": rng.uniform(0.9, 1.1),
        "policy/grad_norm": rng.uniform(0.5, 1.5),
        "policy/logprob_gap": 1e-6,
    }
    if "correct" in every[0]:
        line["reward/correct"] = fmean(c["correct"] for c in every)
    parts = every[0].get("parts", {})
    return line | {f"rewards/{name}": fmean(c["parts"][name] for c in every) for name in parts}
