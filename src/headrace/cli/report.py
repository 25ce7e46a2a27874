"""`headrace report`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.common import AsJson, app, say
from headrace.errors import InputError

_FOLDERS_HELP = "A run, live or ended. Several runs are compared."
_OUT_HELP = (
    "Write the page to this file, and nothing else. By default, it is report.html in the run "
    "directory, or comparison.html in the first of several."
)


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help=_FOLDERS_HELP)],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help=_OUT_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a run is learning and what limits its speed, and write a page of its curves."""
    from headrace.analysis.report.comparison import Comparison
    from headrace.analysis.report.page import write_comparison, write_page
    from headrace.analysis.report.reading import read_run
    from headrace.analysis.report.trace import write_trace

    distinct = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    if out:
        out = out.expanduser().resolve()
        _require_replaceable(out, distinct)
    run, *others = map(read_run, distinct)
    comparison = Comparison([run, *others]) if len(folders) > 1 else None
    if as_json:
        print(json.dumps((comparison or run).to_json(), indent=2))
    else:
        parts = [comparison] if comparison else [run.failure, run.learning, run.verdict]
        say("".join(f"{part}\n\n" for part in parts if part))
    try:
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
        page = write_comparison(comparison, out) if comparison else write_page(run, out)
        trace = None if out or comparison else write_trace(run.folder)
    except OSError as error:
        where = f"to {out}" if out else f"in {run.folder}"
        problem = f"cannot write the report {where}: {error.strerror}; choose a file with --out"
        if out or not as_json:
            raise InputError(problem) from None
        print(f"note: {problem}", file=sys.stderr)
    if not as_json:
        say(f"report  {page}\n" + (f"trace   {trace}\n" if trace else ""))


def _require_replaceable(out: Path, runs: list[Path]) -> None:
    """Refuse an `--out` whose replacement by the page would lose something."""
    # Unlike pathlib, os.path does not raise for a name that is too long.
    if os.path.exists(out) and not out.is_file():  # noqa: PTH110
        raise InputError(f"--out: {out} is not a file; give a name such as report.html")
    is_in_a_run = any(out.is_relative_to(run) for run in runs)
    if is_in_a_run and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out: {out} is in a run directory, so its name must end in .html")
