"""`headrace report`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.common import AsJson, app, say
from headrace.errors import InputError


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run, live or ended.")],
    as_json: AsJson = False,
) -> None:
    """Say what limits a run's speed and what to change. Also writes report.html and trace.json."""
    from headrace.analysis.report.page import write_page
    from headrace.analysis.report.reading import read_run
    from headrace.analysis.report.trace import write_trace

    run = read_run(folder.expanduser().resolve())
    if as_json:
        print(json.dumps(asdict(run.verdict), indent=2))
    else:
        say("".join(f"{part}\n\n" for part in (run.failure, run.verdict) if part))
    try:
        page, trace = write_page(run), write_trace(run.folder)
    except OSError as error:
        problem = f"cannot write the report in {run.folder}: {error}"
        if not as_json:
            raise InputError(problem) from None
        print(f"note: {problem}", file=sys.stderr)
    if not as_json:
        say(f"report  {page}\ntrace   {trace}\n")
