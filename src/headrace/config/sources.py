"""Gathering raw settings from a file and overrides, remembering where each came from."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from headrace.config.schema import settings_of
from headrace.config.section import BUILTIN
from headrace.errors import InputError, suggest
from headrace.recipes import recipes
from headrace.text import read_lines

_HEADER = re.compile(r"\s*\[\s*([\w.-]+)\s*\]")
_ASSIGNMENT = re.compile(r"\s*([\w.-]+)\s*=")
_CODE = ("llm.reward", "gym.env", "gym.model")


class Sources:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = _find(os.fspath(source))
        lines = list(read_lines(path, "config"))
        try:
            self.settings = tomllib.loads("".join(line for _, line in lines))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path}: not valid TOML: {error}") from None
        self._origins: dict[str, str] = {}
        section = ""
        for number, line in lines:
            if header := _HEADER.match(line):
                section = header[1] + "."
                self._origins[header[1]] = f"{path}, line {number}"
            elif assignment := _ASSIGNMENT.match(line):
                self._origins[section + assignment[1]] = f"{path}, line {number}"
        anchor_paths(self.settings, path.parent)

    def override(self, text: str, model: type[BaseModel]) -> None:
        name, equals, raw = (part.strip() for part in text.partition("="))
        if not equals or not all(name.split(".")):
            raise InputError(f"cannot read the override {text!r}; write it as section.key=value")
        value = _parse(raw)
        if (field := settings_of(model).get(name)) and not isinstance(value, str):
            takes_list = get_origin(field.annotation) is list
            if _takes_text(field.annotation) and not (takes_list and isinstance(value, list)):
                value = raw  # `revision=1234` is text
        value = nested(name, value)
        anchor_paths(value, Path.cwd())
        merge(self.settings, value)
        self._origins[name] = text

    def origin(self, name: str) -> str | None:
        """The line or override that set `name`, or else the table that holds it."""
        while name and name not in self._origins:
            name = name.rpartition(".")[0]
        return self._origins.get(name)


def _find(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file() or path.suffix or path.name != source:
        return path
    if source not in recipes():
        raise InputError(f"no recipe or file named {source!r}; {suggest(source, recipes())}")
    return recipes()[source]


def _parse(raw: str) -> Any:
    try:
        return tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        return raw


def _takes_text(annotation: Any) -> bool:
    parts = () if get_origin(annotation) is dict else get_args(annotation)
    return annotation is str or any(map(_takes_text, parts))


def nested(name: str, value: Any) -> dict[str, Any]:
    first, dot, rest = name.partition(".")
    return {first: nested(rest, value) if dot else value}


def merge(into: dict[str, Any], new: dict[str, Any]) -> None:
    """Tables are merged, except that an empty one clears what was there."""
    for key, value in new.items():
        if value and isinstance(value, dict) and isinstance(into.get(key), dict):
            merge(into[key], value)
        else:
            into[key] = value


def anchor_paths(settings: dict[str, Any], base: Path) -> None:
    for name in ("llm.model", "llm.data", "eval.data", *_CODE):
        section, key = name.split(".")
        table = settings.get(section)
        if isinstance(table, dict) and isinstance(table.get(key), str) and table[key]:
            table[key] = _anchored(name, table[key], base)


def _anchored(name: str, value: str, base: Path) -> str:
    """Make a setting's path absolute. Hub names, modules and built-ins stay as they are."""

    def absolute(path: str) -> str:
        return os.path.abspath(base / os.path.expanduser(path))  # noqa: PTH100, PTH111

    if name in _CODE:
        file, colon, function = value.rpartition(":")
        return absolute(file) + colon + function if file.endswith(".py") else value
    if name == "llm.model":
        is_path = value.startswith((".", "~")) or Path(absolute(value)).exists()
        return absolute(value) if is_path else value
    return value if value.startswith(BUILTIN) else absolute(value)
