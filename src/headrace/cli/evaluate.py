"""`headrace eval`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.common import AsJson, Overrides, app, say


@app.command("eval")
def evaluate(
    source: Annotated[
        str,
        typer.Argument(
            metavar="RUN_DIR|CHECKPOINT|RECIPE|FILE.toml",
            help="A checkpoint, a run for its newest checkpoint, or a config for its base model.",
        ),
    ],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the answers and the metrics here.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a checkpoint, or the model that a config starts from.

    Overrides, such as eval.episodes=100, change the evaluation's settings.
    """
    from headrace.analysis.answers import answers_file
    from headrace.analysis.videos import video_file
    from headrace.checkpoint.rundir import local_path
    from headrace.evaluate import metrics_file, score
    from headrace.telemetry.jsonl import finite
    from headrace.telemetry.progress import estimate

    out = out and local_path(out, "--out", "save to a folder, and then upload that")
    checkpoint, metrics = score(source, overrides or [], out)
    step, has_answers = int(metrics["eval/version"]), "eval/accuracy" in metrics
    files = {"answers": str(answers_file(out, step))} if out and has_answers else {}
    if out and video_file(out, step).exists():
        files["video"] = str(video_file(out, step))
    files |= {"metrics": str(metrics_file(out, step))} if out else {}
    if as_json:
        print(
            json.dumps({"checkpoint": checkpoint and str(checkpoint), **finite(metrics), **files})
        )
        return
    rows = [("checkpoint", str(checkpoint or "none: the weights before training"))]
    for name, value in metrics.items():
        label = name.removeprefix("eval/")
        label = label if label.startswith("info/") else label.replace("_", " ")
        if name.startswith("eval/reward_mean"):  # scripts read this line as a bare number
            rows.append((label, f"{value:g}"))
        elif f"{name}_low" in metrics:
            rows.append((label, estimate(metrics, name)))
        elif not name.endswith(("_low", "_high")) or name.rpartition("_")[0] not in metrics:
            rows.append((label, f"{value:g}"))
    width = max(16, *(len(label) for label, _ in rows))
    say("".join(f"{label:<{width}} {text}\n" for label, text in [*rows, *files.items()]))
    if has_answers and not out:
        print("note: to save each row's answers, add --out DIR", file=sys.stderr)
