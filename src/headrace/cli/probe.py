"""`headrace probe`."""

import ctypes
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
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

    config = Config.load(source, overrides or [])
    with _stdout_to_stderr():
        report = probe_job(config)
    say(f"{json.dumps(report.to_json(), indent=2) if as_json else report}\n")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code and the engine print out of the result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if sys.platform != "win32":  # a simulator written in C may have left text in its buffer
            ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)
