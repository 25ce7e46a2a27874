"""Settings that name an environment variable, and secrets that must be given again."""

import ast
import itertools
import operator
import os
import re
from typing import Any

from pydantic import BaseModel

from headrace.config.objects import LITERAL, UNREADABLE
from headrace.config.secrets import (
    PLACEHOLDER,
    VARIABLE,
    Keys,
    Redaction,
    as_setting,
    names_a_set,
    parts_of,
    setting_at,
)
from headrace.diagnose.redact import remember
from headrace.errors import InputError, abridged
from headrace.log import ignoring

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")


class Variables:
    """A copy of some settings in which each `env-var:NAME` is replaced by the variable's value.

    Raises `InputError` for every variable that is not set, and every secret that was redacted.
    """

    def __init__(self, settings: Any, keys: Keys = ()) -> None:
        self.names: dict[Keys, str] = {}
        self.secrets: set[str] = set()
        self._problems: dict[str, None] = {}
        self.settings = self._copy(settings, keys)
        if self._problems:
            raise InputError("\n".join(self._problems))

    def _copy(self, value: Any, keys: Keys) -> Any:
        """Return `value` itself if nothing in it changes, since its owner may still be using it."""
        if isinstance(value, str):
            return self._text(value, keys)
        if isinstance(value, dict | BaseModel):
            table = dict(value)
            if any(isinstance(key, str) and PLACEHOLDER in key for key in table):
                self._ask_again(keys)
            parts = [self._copy(part, (*keys, key)) for key, part in table.items()]
            is_same = all(map(operator.is_, parts, table.values()))
            return value if is_same else dict(zip(table, parts, strict=True))
        if type(value) in (list, tuple):
            parts = [self._copy(part, (*keys, index)) for index, part in enumerate(value)]
            return value if all(map(operator.is_, parts, value)) else type(value)(parts)
        return value

    def _text(self, text: str, keys: Keys) -> Any:
        if PLACEHOLDER in text:
            self._ask_again(keys)
        elif text.startswith(VARIABLE):
            return self._read(text.removeprefix(VARIABLE), keys)
        elif text.startswith(LITERAL) and VARIABLE in text:
            with ignoring(*UNREADABLE, because="validation reports what is no literal"):
                return self._copy(ast.literal_eval(text.removeprefix(LITERAL)), keys)
        return text

    def _read(self, name: str, keys: Keys) -> str:
        setting = setting_at(keys)
        if not _NAME.fullmatch(name):
            self._refuse(f"{setting}: write a variable's name, without $, as in {VARIABLE}API_KEY")
            return ""
        if not (value := os.environ.get(name, "")):
            state = "empty" if name in os.environ else "not set"
            self._refuse(
                f"{setting} needs the environment variable {abridged(name)}, which is {state}; "
                "set it where you start Headrace"
            )
        self.names[keys] = name
        # What a user's table takes from a variable is likely to be secret, whatever it is called.
        depth = len(list(itertools.takewhile(lambda key: isinstance(key, str), as_setting(keys))))
        if depth > 2 and not names_a_set(keys):
            self.secrets.update(parts_of(value))
        return value

    def _ask_again(self, keys: Keys) -> None:
        setting = setting_at(keys)
        self._refuse(
            f"{setting} held a secret, which was not saved; give it again with {setting}=..., or "
            f"write {VARIABLE}NAME in its place to read it from an environment variable"
        )

    def _refuse(self, problem: str) -> None:
        self._problems[problem] = None


def stored_checkpoint_dir(text: str) -> str:
    """Return the folder that a stored `checkpoint.dir` means, for a command given only the run.

    Raises `InputError` if that needs a variable that is not set, or a secret that was redacted.
    """
    if PLACEHOLDER in text:
        raise InputError(
            f"this run's checkpoint.dir is {text}, whose secret was not saved; "
            "give the whole URL in place of the run directory"
        )
    folder: str = Variables(text, ("checkpoint", "dir")).settings
    remember(Redaction(folder).secrets)
    return folder


def value_at(settings: Any, keys: Keys) -> Any:
    """Return the value that these keys lead to, or None if there is none."""
    with ignoring(LookupError, TypeError, because="the setting has since been replaced"):
        for key in keys:
            settings = (dict(settings) if isinstance(settings, BaseModel) else settings)[key]
        return settings
    return None
