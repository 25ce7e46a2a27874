"""256 episodes at once on one worker: the same task through the endpoint and as an `llm.env`."""

import argparse
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

from runs import HERE, measure, read_jsonl
from tables import heading, show

from scripted_model import save_model

WAYS = {
    "llm.env": f"llm.env={HERE / 'slow_tools.py'}:Env",
    "llm.agent": f"llm.agent={HERE / 'slow_tools.py'}:agent",
}
SETTINGS = """
[llm]
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
data = "builtin:sums-train"
groups_per_step = 32
max_new_tokens = 4
loss_average = "sequence"

[rollout]
max_staleness = 0
"""


def most_at_once(groups):
    changes = []
    for group in groups:
        for key, times in group["reward_numbers"].items():
            changes += [(time, 1 if key.endswith("began") else -1) for time in times]
    return max(itertools.accumulate(change for _, change in sorted(changes)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tiny", action="store_true", help="use a model that costs almost nothing")
    options = parser.parse_args()
    heading("Agents", "Through", "Episodes at once", "Generation, s", "Step, s", "Peak GB")
    for way, setting in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            config, out = Path(folder, "run.toml"), Path(folder, "run")
            config.write_text(f"steps = {options.steps}\n{SETTINGS}")
            command = [Path(sys.executable).with_name("headrace"), "train", config, setting]
            if options.tiny:
                command.append(f"llm.model={save_model(Path(folder, 'model'))}")
            _, peak = measure([*command, "--out", out], Path(folder, "log"))
            lines, groups = read_jsonl(out / "metrics.jsonl"), read_jsonl(out / "groups.jsonl")
        waits = [line["timing/wait_for_generation_buffer"] for line in lines]
        saves = [line["timing/save_checkpoints"] + line["timing/save_hf_model"] for line in lines]
        steps = [line["timing/step"] - saved for line, saved in zip(lines, saves, strict=True)]
        show(way, most_at_once(groups), statistics.mean(waits), statistics.mean(steps), peak)


if __name__ == "__main__":
    main()
