"""Plants failures of learning in real runs, and scores the verdict on them and on healthy runs."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import toy_task
from cases import HEALTHY, PLANTED
from tables import heading, show

import headrace
import tiny
from headrace.log import ignoring

HEADRACE = Path(sys.executable).with_name("headrace")
SCORED_SEEDS = [101, 102, 103]  # the thresholds were chosen on seeds below 100


def judged(name, case, seed, folder):
    """Train, unless the run is there. Return its report, and the kinds that it warned of."""
    out = folder / f"{re.sub(r'[^a-zA-Z0-9]+', '-', name)}-{seed}"
    if not out.exists():
        source, *overrides = case.arguments.format(task=folder).split()
        config = headrace.Config.load(source, [*overrides, f"seed={seed}"])
        with (
            out.with_suffix(".txt").open("w") as output,
            redirect_stderr(output),
            case.fault(),
            ignoring(headrace.RunError, because="a run with no gradient stops, and is judged too"),
            headrace.Trainer(config, out) as trainer,
        ):
            trainer.fit()
        for weights in out.glob("checkpoints/*/**/*.safetensors"):
            weights.unlink()
    report = json.loads(subprocess.check_output([HEADRACE, "report", out, "--json"]))
    names = (event["name"] for event in tiny.read_rows(out / "events.jsonl"))
    return report, [name.removeprefix("learning_") for name in names if "learning_" in name]


def is_named(case, report):
    first = next(iter(report.get("findings", [])), None)
    return bool(first and first["kind"] in case.kinds and case.says in str(first))


def score(cases, seeds, folder):
    named, quiet = [], []
    heading("Planted", "Planted", "Named first", "Warned while running", "Findings")
    for name in filter(PLANTED.get, cases):
        runs = [judged(name, PLANTED[name], seed, folder) for seed in seeds]
        hits = [is_named(PLANTED[name], report) for report, _ in runs]
        warned = sum(bool(set(kinds) & set(PLANTED[name].kinds)) for _, kinds in runs)
        kinds = sorted({f["kind"] for report, _ in runs for f in report.get("findings", [])})
        show(name, f"{sum(hits)} of {len(seeds)}", f"{warned} of {len(seeds)}", ", ".join(kinds))
        named += hits
    heading("Healthy", "Run", "Alarms", "Called learning")
    for name in filter(HEALTHY.get, cases):
        runs = [judged(name, HEALTHY[name], seed, folder) for seed in seeds]
        calm = [not (report.get("findings") or kinds) for report, kinds in runs]
        learning = sum(report.get("learning", {}).get("state") == "learning" for report, _ in runs)
        show(name, calm.count(False), f"{learning} of {len(seeds)}")
        quiet += calm
    print(f"\nNamed {sum(named)} of {len(named)} planted failures.")
    print(f"Raised an alarm on {quiet.count(False)} of {len(quiet)} healthy runs.")
    return sum(named) >= 0.9 * len(named) and all(quiet)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--seeds", nargs="+", type=int, default=SCORED_SEEDS)
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are then reused")
    options = parser.parse_args()
    cases = [name for name in PLANTED | HEALTHY if re.search(options.only, name)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        toy_task.prepare(folder)
        sys.exit(not score(cases, options.seeds, folder))


if __name__ == "__main__":
    main()
