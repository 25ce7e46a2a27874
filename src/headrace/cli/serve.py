"""`headrace serve` and `headrace chat`."""

import io
import json
import os
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli.common import Checkpoint, MovedBase, app, say
from headrace.log import ignoring

if TYPE_CHECKING:
    from headrace.checkpoint import manifest

_KEY_VARIABLE = "HEADRACE_API_KEY"


@app.command()
def serve(
    path: Checkpoint,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port. 0 takes a free one.")
    ] = 8000,
    base: MovedBase = None,
) -> None:
    """Serve a language model on this machine, through OpenAI's and Anthropic's APIs.

    Any API key is accepted, unless HEADRACE_API_KEY sets one.
    """
    saved, key = _find(path, "serve"), os.environ.get(_KEY_VARIABLE, "").strip()
    from headrace.serve.server import serving

    with (
        serving(saved, base, port, key) as served,
        ignoring(KeyboardInterrupt, SystemExit, because="a signal is how a server is ended"),
    ):
        body = {"model": served.name, "messages": [{"role": "user", "content": "Hello"}]}
        authorization = f'-H "Authorization: Bearer ${_KEY_VARIABLE}" ' if key else ""
        say(
            f"checkpoint  {saved.folder}\n"
            f"base URL    {served.base_url}\n"
            f"model       {served.name}\n"
            f"context     {served.model.context:,} tokens\n"
            f"API key     {f'the value of {_KEY_VARIABLE}' if key else 'any'}\n\n"
            f"curl {served.base_url}/chat/completions -H 'Content-Type: application/json' \\\n"
            f"  {authorization}-d '{json.dumps(body)}'\n"
        )
        sys.stdout.flush()
        while True:
            served.model.advance()


@app.command()
def chat(path: Checkpoint, base: MovedBase = None) -> None:
    """Talk to a language model in the terminal. Each line of the input is one message."""
    saved = _find(path, "chat")
    from headrace.llm.rollout.event_loop import SteppedLoop
    from headrace.serve.chat import TerminalChat
    from headrace.serve.model import loaded

    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with closing(SteppedLoop()) as loop, loaded(saved, base, loop, needs_template=False) as model:
        if sys.stdin.isatty():
            print(f"{saved.folder}: Ctrl-C stops a reply, and Ctrl-D ends", file=sys.stderr)
        with ignoring(BrokenPipeError, because="nobody reads the replies any longer"):
            TerminalChat(model).run()


def _find(path: str, command: str) -> "manifest.Checkpoint":
    """Find a language model's checkpoint, before the slow imports that loading it needs."""
    from headrace.checkpoint.manifest import find_checkpoint
    from headrace.llm.export import require_language_model
    from headrace.workloads import require_versions

    require_language_model(saved := find_checkpoint(path))
    require_versions(["torch", "transformers", "huggingface-hub", "peft"], by=command)
    return saved
