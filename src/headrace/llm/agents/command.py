"""Running `llm.agent_command`, from one child process that starts each episode's program."""

import json
import os
import shutil
import sys
from collections.abc import Sequence

from headrace.diagnose.failure import Cause
from headrace.diagnose.signals import signal_name
from headrace.errors import InputError
from headrace.llm import limits
from headrace.llm.agents.function import agent_variables
from headrace.llm.agents.results import as_agent_result, too_long
from headrace.llm.agents.types import AgentResult, Endpoint
from headrace.llm.types import Row
from headrace.log import ignoring
from headrace.sandbox.dispatcher import describe_with
from headrace.sandbox.program import ProgramOutput, Programs
from headrace.sandbox.stderr import quoted, with_stderr
from headrace.sandbox.user_code import frozen_script

PYTHONS = ("python", "python3")
_OVERRIDING = ("OPENAI_API_BASE", "ANTHROPIC_API_URL", "ANTHROPIC_AUTH_TOKEN")
"""Some clients prefer these to the variables that we set, and would call another server."""
_BYTES_PER_CHARACTER = 12  # JSON writes an emoji as two escapes


class CommandAgent:
    """Runs episodes of `llm.agent_command`. Raises `InputError` if the program is not there."""

    def __init__(self, command: Sequence[str], longest_answer: int) -> None:
        self._command, self._longest_answer = list(command), longest_answer
        program = frozen_script(command[0])
        if not shutil.which(program):
            if program not in PYTHONS:
                raise InputError(f"llm.agent_command: {_why_not_runnable(program)}")
            self._command[0] = sys.executable
        for part in command[1:]:
            is_script = os.path.isabs(part) and part.endswith(".py")  # noqa: PTH117
            if is_script and not os.path.exists(frozen_script(part)):  # noqa: PTH110
                raise InputError(f"llm.agent_command: there is no file {part}; correct the path")
        self._programs = Programs()

    async def answer(self, request: tuple[Row, Endpoint]) -> AgentResult:
        row, endpoint = request
        variables = {name: value for name, value in os.environ.items() if name not in _OVERRIDING}
        variables |= agent_variables(os.environ) | {
            "OPENAI_BASE_URL": endpoint.base_url,
            "OPENAI_API_KEY": endpoint.api_key,
            "ANTHROPIC_BASE_URL": endpoint.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": endpoint.api_key,
        }
        output = ProgramOutput(self._longest_answer * _BYTES_PER_CHARACTER)
        describe_with(lambda: quoted(output.stderr))
        command = [frozen_script(part) for part in self._command]
        stdin = json.dumps(row, default=str).encode() + b"\n"
        try:
            status = await self._programs.run(command, stdin, variables, output)
        except OSError as error:
            return Cause(type(error).__name__, f"the agent's program did not start: {error}")
        if not status:
            return self._result(output)
        return with_stderr(_failure(status), output.stderr)

    def _result(self, output: ProgramOutput) -> AgentResult:
        if len(output.last_line) > output.longest_line:
            return too_long(self._longest_answer)
        line = output.last_line.decode("utf-8-sig", errors="replace").strip()
        value: object = line or None
        with ignoring(ValueError, because="the line is text"):
            parsed = limits.parse_json(line)
            if not isinstance(parsed, list | dict) or (
                isinstance(parsed, dict) and "score" in parsed
            ):
                value = parsed
        return as_agent_result(value, self._longest_answer)


def _failure(status: int) -> Cause:
    if status < 0:
        return Cause(signal_name(-status), "the agent's program was killed")
    return Cause("SystemExit", f"the agent's program exited with status {status}")


def _why_not_runnable(program: str) -> str:
    if os.path.isfile(program):  # noqa: PTH113
        fix = f'put its interpreter first, as in ["python", "{os.path.basename(program)}"]'  # noqa: PTH119
        return f"{program} is not executable; run chmod +x on it, or {fix}"
    if " " in program.strip():
        return f"there is no program {program!r}; give each argument as an item of the list"
    return f"there is no program {program!r}; install it, or give its full path"
