"""The entry point of the `headrace` command, which handles signals and sets the exit status."""

import signal
import sys

from headrace.cli import commands, evaluate, probe, replay, report, serve
from headrace.cli.common import app
from headrace.core.signals import exiting_on, repeat_a_lost_interrupt
from headrace.diagnose.failure import RunError
from headrace.diagnose.redact import redact
from headrace.errors import InputError

# Importing a module adds its subcommands to `app`.
__all__ = ["app", "commands", "evaluate", "main", "probe", "replay", "report", "serve"]


def main() -> None:
    """Run the command. It exits with 2 for bad input, and with 1 for a run that failed."""
    sys.unraisablehook = repeat_a_lost_interrupt
    try:
        with exiting_on([signal.SIGTERM]):
            app(prog_name="headrace")
    except InputError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        print(error, file=sys.stderr)
        sys.exit(1)
