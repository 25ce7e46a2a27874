"""The application, and what its subcommands share.

A subcommand only parses its arguments, calls the library and prints. It imports the library inside
its function, so that `--help` and `why` start at once.
"""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[section.key=value ...]", help="Settings to change, such as seed=1."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_CHECKPOINT_HELP = "A checkpoint, or a run directory to use its newest checkpoint."
Checkpoint = Annotated[str, typer.Argument(metavar="RUN_DIR|CHECKPOINT", help=_CHECKPOINT_HELP)]
MovedBase = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="Where the run's llm.model is, if it has moved."),
]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def headrace(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Reinforcement learning on Ray."""


def say(text: str) -> None:
    """Write to stdout, replacing any character that its encoding lacks."""
    encoding = sys.stdout.encoding
    sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
