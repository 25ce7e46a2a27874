"""Measures how long the report of a long run takes to write and to draw, and its memory."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright
from tables import heading, show

from headrace.telemetry.jsonl import read_jsonl

HEADRACE = Path(sys.executable).with_name("headrace")
SHORT_RUN = ["cartpole", "steps=100", "rollout.workers=0"]


def lengthen(run, long, steps):
    """Make a long run by repeating a short one. Each role's totals continue from the last lap."""
    long.mkdir()
    shutil.copy(run / "config.toml", long)
    ends = {e["role"]: e for e in read_jsonl(run / "events.jsonl") if e["type"] == "account"}
    seconds = sum(ends["learner"]["states"].values())
    length = max(metrics["step"] for metrics in read_jsonl(run / "metrics.jsonl"))
    laps = -(-steps // length)
    for name in ("metrics.jsonl", "events.jsonl", "groups.jsonl"):
        records = list(read_jsonl(run / name))
        with (long / name).open("w") as file:
            for lap in range(laps):
                shift = dict.fromkeys(["step", "eval/version"], length * lap)
                shift |= dict.fromkeys(["time", "start"], seconds * lap)
                for record in records:
                    if lap and record.get("step") == 0:
                        continue
                    moved = {key: record[key] + by for key, by in shift.items() if key in record}
                    if "states" in record:
                        moved["states"] = {
                            state: record["states"].get(state, 0) + total * lap
                            for state, total in ends[record["role"]]["states"].items()
                        }
                    file.write(json.dumps(record | moved) + "\n")
    if (run / "evals").is_dir():
        shutil.copytree(run / "evals", long / "evals")
    return laps * length


def writing(run):
    """Return the seconds and the peak megabytes of `headrace report`."""
    began = time.perf_counter()
    process = subprocess.Popen([HEADRACE, "report", run], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, "headrace report failed"
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def drawing(path):
    """Return the seconds until a page is drawn and painted, in a browser that has just started."""
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, chromium_sandbox=os.getuid() != 0
        ).new_page(offline=True, viewport={"width": 1400, "height": 900})
        began = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="the run to repeat; by default, one of CartPole")
    parser.add_argument("--steps", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not (run := arguments.run):
            run = folder / "short"
            command = [HEADRACE, "train", *SHORT_RUN, "--out", run]
            subprocess.run(command, check=True, capture_output=True)
        heading("The report", "Steps", "Written in, s", "Peak MB", "Page's MB", "Drawn in, s")
        for steps in arguments.steps:
            long = folder / str(steps)
            made, page = lengthen(run, long, steps), long / "report.html"
            costs = writing(long)
            drawn = median(drawing(page) for _ in range(3))
            show(f"{made:,}", *costs, page.stat().st_size / 1e6, drawn)


if __name__ == "__main__":
    main()
