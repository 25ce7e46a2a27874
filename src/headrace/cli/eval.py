import json
from pathlib import Path
from typing import Annotated

import typer


def evaluate(
    path: Annotated[
        Path, typer.Argument(metavar="RUN_DIR|CHECKPOINT", help="For a run, its newest checkpoint.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[section.key=value ...]", help="Such as eval.episodes=100."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Evaluate a checkpoint."""
    from headrace.scoring import score

    checkpoint, metrics = score(path, overrides or [])
    if as_json:
        print(json.dumps({"checkpoint": str(checkpoint), **metrics}))
        return
    print(f"{'checkpoint':<16} {checkpoint}")
    for name, value in metrics.items():
        print(f"{name.removeprefix('eval/').replace('_', ' '):<16} {value:g}")
