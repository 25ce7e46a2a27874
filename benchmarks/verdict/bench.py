"""Plants each bottleneck in a real run, then reruns it with the top advice."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import heading, show

import tiny

PLANTED = Path(__file__).with_name("planted.py")
HEADRACE = Path(sys.executable).with_name("headrace")
GYM = "cartpole eval.every=0 checkpoint.every=0"
LLM = "arithmetic llm.model={model} llm.data={data} eval.every=0 checkpoint.every=0"
CASES = {
    "environment": f"{GYM} steps=50 gym.env={PLANTED}:waiting_env gym.batch_size=512 "
    "rollout.workers=1",
    "generation": f"{GYM} steps=45 gym.model={PLANTED}:SlowToAct rollout.workers=1",
    "training": f"{GYM} steps=30 gym.epochs=40 rollout.workers=1 rollout.max_staleness=1",
    "evaluation": f"{GYM} steps=80 eval.every=1 eval.episodes=32 gym.env=Pendulum-v1",
    "checkpoint": f"{GYM} steps=80 checkpoint.every=1 gym.model={PLANTED}:Laden",
    "weight_sync": f"{GYM} steps=200 gym.model={PLANTED}:Laden gym.batch_size=512 "
    "rollout.workers=1",
    "reward": f"{LLM} steps=30 llm.reward={PLANTED}:waiting_reward rollout.reward_processes=1",
    "filtering": f"{LLM} steps=40 llm.reward={PLANTED}:mostly_flat_reward "
    "llm.sample_full_batch=true llm.no_gradient_steps=0 rollout.max_staleness=0",
}


def train(arguments):
    """The seconds from the first step's start to the last one's end, and the verdict."""
    with tempfile.TemporaryDirectory() as out:
        done = subprocess.run([HEADRACE, "train", *arguments, "--out", out], capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        report = subprocess.check_output([HEADRACE, "report", out, "--json"])
        metrics = tiny.read_rows(Path(out, "metrics.jsonl"))
    return sum(m.get("timing/step") or m["timing/eval"] for m in metrics), json.loads(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    heading("Planted", "Planted", "Named", "Top advice", "Predicted", "Measured", "Off by")
    misses = 0
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"prompt": f"{n}+{n}=?", "n": n} for n in range(500)]
        made = {
            "model": tiny.save_model("wide-llama", Path(folder, "model")),
            "data": tiny.write_rows(Path(folder, "rows.jsonl"), rows),
        }
        for planted in options.cases:
            arguments = CASES[planted].format(**made).split()
            before, verdict = train(arguments)
            misses += verdict["bottleneck"] != planted
            if not verdict["advice"]:
                show(planted, verdict["bottleneck"], "none", "", "", "")
                continue
            top = verdict["advice"][0]
            change = [f"{name}={json.dumps(value)}" for name, value in top["set"].items()]
            gains = [before / train(arguments + change)[0]]
            for _ in range(options.repeats - 1):
                gains.append(train(arguments)[0] / train(arguments + change)[0])
            predicted, measured = top["predicted_speedup"], statistics.median(gains)
            misses += abs(off := measured / predicted - 1) > 0.2
            advice = f"`{' '.join(change)}`"
            show(planted, verdict["bottleneck"], advice, predicted, measured, f"{off:+.0%}")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
