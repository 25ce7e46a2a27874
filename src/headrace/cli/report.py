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
    """Say whether a run is learning and what limits its speed. Also writes report.html."""
    from headrace.analysis.report.page import write_page
    from headrace.analysis.report.reading import read_run
    from headrace.analysis.report.trace import write_trace

    run = read_run(folder.expanduser().resolve())
    if as_json:
        warnings = [f"{found.summary}; {found.fix}" for found in run.learning.findings]
        verdicts = asdict(run.verdict) | {"warnings": warnings} | run.learning.to_json()
        print(json.dumps(verdicts, indent=2))
    else:
        parts = (run.failure, run.learning, run.verdict)
        say("".join(f"{part}\n\n" for part in parts if part))
    try:
        page, trace = write_page(run), write_trace(run.folder)
    except OSError as error:
        problem = f"cannot write the report in {run.folder}: {error}"
        if not as_json:
            raise InputError(problem) from None
        print(f"note: {problem}", file=sys.stderr)
    if not as_json:
        say(f"report  {page}\ntrace   {trace}\n")
