"""The result of one preflight check, and the list of them that `headrace doctor` prints."""

import re
import textwrap
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from headrace.diagnose.redact import redact
from headrace.errors import InputError

Status = Literal["ok", "warn", "fail"]
Name = Literal[
    "gpus", "visible_devices", "driver", "torch", "placement", "cpus", "host_memory", "gpu_memory",
    "shared_memory", "disk", "temp_folder", "limits", "compiler", "versions",
    "settings", "model", "data", "reward", "env", "agent",
]  # fmt: skip

_INDENT = " " * 22
_ENDS_IN_A_FIX = re.compile(r"(?s)(.+)(?:; |\n)(.+)")


@dataclass(frozen=True)
class Check:
    """The result of one check: what it found and, if that is a problem, how to fix it."""

    name: Name
    status: Status
    found: str
    fix: str | None = None

    def on(self, node: str) -> "Check":
        return replace(self, found=f"on {node}: {self.found}")

    def __str__(self) -> str:
        body = self.found + (f"\nfix: {self.fix}" if self.fix else "")
        return f"{self.status:<5} {self.name:<16}{textwrap.indent(body, _INDENT).lstrip()}"


class Checklist:
    """The results of a run's checks, redacted, without those that `checks.skip` names."""

    def __init__(self, skip: Collection[Name] = ()) -> None:
        self.checks: list[Check] = []
        self.skip = skip
        self._errors: list[InputError] = []
        self._subject: str | None = None

    def add(self, checks: Iterable[Check]) -> None:
        for check in checks:
            if check.name not in self.skip:
                self._keep(check)

    @contextmanager
    def about(self, subject: str | None) -> Iterator[None]:
        """Open what each check in the block finds with these words, such as a source's name."""
        self._subject = subject
        try:
            yield
        finally:
            self._subject = None

    @contextmanager
    def attempt(self, name: Name) -> Iterator[None]:
        """Record an `InputError` in the block as a failed check that cannot be skipped.

        Use it for work that a run cannot do without, such as reading the data.
        """
        try:
            yield
        except InputError as error:
            self._errors.append(InputError(f"{self._subject}, {error}") if self._subject else error)
            parts = _ENDS_IN_A_FIX.fullmatch(str(error))
            found, fix = parts.groups() if parts else (str(error), "correct the setting or file")
            self._keep(Check(name, "fail", found, fix))

    def having(self, status: Status) -> list[Check]:
        return [check for check in self.checks if check.status == status]

    def require(self) -> None:
        """Raise an `InputError` that lists every failed check, if there is any."""
        failures = self.having("fail")
        if len(failures) == len(self._errors) == 1:
            raise self._errors[0]
        if failures:
            raise refusal(failures)

    def _keep(self, check: Check) -> None:
        found, fix = redact(check.found), check.fix and redact(check.fix)
        found = f"{self._subject}, {found}" if self._subject else found
        self.checks.append(replace(check, found=found, fix=fix))


def refusal(failures: list[Check]) -> InputError:
    """Build the error that stops a run because of these failed checks."""
    return InputError("\n".join(["this run cannot start", *map(str, failures)]))


def plural(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"
