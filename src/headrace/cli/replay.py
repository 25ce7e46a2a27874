"""`headrace replay`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.common import AsJson, app, say


@app.command()
def replay(
    folder: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run, live or ended.")],
    step: Annotated[int, typer.Argument(metavar="STEP", help="A step that the run has kept.")],
    as_json: AsJson = False,
) -> None:
    """Run one step's update again, and show which groups and tokens carry its gradient.

    A run keeps the steps whose gradient is a spike or is not finite, and those in
    learner.replay_steps.
    """
    from headrace.checkpoint.kept_steps import without_nan
    from headrace.replay.step import replay_step
    from headrace.replay.text import describe

    result = replay_step(folder.expanduser().resolve(), step)
    say(f"{json.dumps(without_nan(asdict(result)), indent=2) if as_json else describe(result)}\n")
