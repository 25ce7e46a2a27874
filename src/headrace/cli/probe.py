"""`headrace probe`."""

import json
from typing import Annotated

import typer

from headrace.cli.common import AsJson, Overrides, app, say
from headrace.recipes import recipes


@app.command()
def probe(
    source: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE|FILE.toml",
            help=f"A config file, or a built-in recipe: {', '.join(recipes())}.",
        ),
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a job is worth training, without training it."""
    from headrace.config import Config
    from headrace.probe.job import probe_job

    report = probe_job(Config.load(source, overrides or []))
    say(f"{json.dumps(report.to_json(), indent=2) if as_json else report}\n")
