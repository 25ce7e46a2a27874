"""Reads raw settings from a file and from overrides, and remembers where each came from."""

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from headrace.config.limits import (
    DEEPEST,
    LARGEST_BYTES,
    LARGEST_NUMBER,
    past_limit,
    require_small,
    too_deep,
    too_large,
)
from headrace.config.mix import is_mix
from headrace.config.objects import OBJECT
from headrace.config.schema import settings_of
from headrace.config.secrets import PLACEHOLDER, SETS, VARIABLE, Keys, Redaction, redacted_line
from headrace.config.section import BUILT_IN_OPPONENTS, BUILTIN, HUB, REASONING_GYM
from headrace.config.variables import value_at
from headrace.errors import InputError, abridged, suggest
from headrace.recipes import recipes
from headrace.text import folded, read_text

_HEADER = re.compile(r"\s*\[\[?\s*([\w.-]+)\s*\]")
_ASSIGNMENT = re.compile(r"\s*([\w.-]+)\s*=")
_SETTING_OR_TABLE = re.compile(r"\s*(?:\[[\w. ]*$|[\w.-]+: )")
_LONE_BACKSLASH = re.compile(r'\s*"(?:[^"\\]|\\\\)*\\[^\\"]')
# tomllib takes quadratic time and memory over the parts of a dotted key.
_ENDLESS_KEY = re.compile(r"""(?<![\w"'. -]) *+(?:[\w"'-]++ *+\. *+){500,}+[\w"'-]++ *+[=\]]""")
CODE = (
    "llm.reward",
    "llm.env",
    "llm.tools",
    "llm.agent",
    "llm.advantage",
    "llm.loss",
    "gym.env",
    "gym.wrappers",
    "gym.model",
)
"""The settings that may name the user's code."""
_COMMAND, _OPPONENT = "llm.agent_command", "eval.opponent"
_MODELS = ("llm.model", "llm.teacher")
_PATHS = (
    *_MODELS,
    "llm.data",
    "eval.data",
    "checkpoint.dir",
    "checkpoint.init_from",
    _COMMAND,
    _OPPONENT,
)


class Sources:
    """The unvalidated settings of a recipe or a TOML file, to which overrides can be applied."""

    def __init__(self, source: str | os.PathLike[str], model: type[BaseModel]) -> None:
        path = _find(os.fspath(source))
        if path.is_file() and path.stat().st_size > LARGEST_BYTES:
            raise too_large(str(path))
        text = read_text(path, "config", lambda file: file.read())
        self._known = settings_of(model)
        self._origins: dict[str, str] = {}
        section = ""
        for number, line in enumerate(text.split("\n"), 1):
            if header := _HEADER.match(line):
                section = folded(header[1]) + "."
                self._origins.setdefault(folded(header[1]), f"{path}, line {number}")
            elif assignment := _ASSIGNMENT.match(line):
                name = section + folded(assignment[1])
                self._origins[name] = f"{path}, line {number}"
                is_path = name in (*_PATHS, *CODE) or name.startswith((f"{SETS}.", "llm.data."))
                if is_path and _LONE_BACKSLASH.match(line, assignment.end()):
                    raise InputError(
                        f"{path}, line {number}: between double quotes, a backslash begins an "
                        "escape; write the path with / or between single quotes"
                    )
        try:
            settings = _loads(text, str(path))
        except tomllib.TOMLDecodeError as error:
            problem = f"{abridged(str(error), 200)}{_describe_bad_line(text, error)}"
            raise InputError(f"{path}: not valid TOML: {problem}") from None
        require_small(settings)
        self.settings = self._normalize_keys(settings)
        self._require_sources(self.value("llm.data"))
        anchor_paths(self.settings, path.parent)

    def override(self, text: str) -> None:
        """Apply an override of the form `section.key=value`."""
        name, equals, raw = (part.strip() for part in text.partition("="))
        if not equals or not all(name.split(".")):
            shown = abridged(redacted_line(text))
            raise InputError(f"cannot read the override {shown!r}; write it as section.key=value")
        value, name = _parse(name, raw), folded(name) if folded(name) in self._known else name
        if (field := self._known.get(name)) and not isinstance(value, str):
            takes_list = list in map(get_origin, [field.annotation, *get_args(field.annotation)])
            is_several = (takes_list and isinstance(value, list)) or (
                name in (SETS, "llm.data") and isinstance(value, dict | list)
            )
            if _takes_text(field.annotation) and not is_several:
                value = raw  # `llm.revision=1234` means the text "1234".
        if name == "llm.data":
            self._require_sources(value)
        self.put(name, value)
        has_secret = Redaction(nested(name, value)).secrets
        self._origins[name] = abridged(f"{name}=[redacted]" if has_secret else redacted_line(text))

    def put(self, name: str, value: Any) -> None:
        """Set the dotted setting `name` to a Python value."""
        change = nested(name, value)
        require_small(change)
        anchor_paths(change, Path.cwd())
        merge(self.settings, change)
        self._origins[name] = "the overrides"

    def value(self, name: str) -> Any:
        """Return the unvalidated value of the dotted setting `name`, or None if it is not set."""
        return value_at(self.settings, tuple(name.split(".")))

    def origin(self, name: str) -> str | None:
        """Name the line or the override that set `name`, or else the table that holds it."""
        while name and name not in self._origins:
            name = name.rpartition(".")[0]
        return self._origins.get(name)

    def _require_sources(self, data: Any) -> None:
        """Only Python gives rows, so in TOML a list of tables is meant as a mix."""
        if isinstance(data, list) and data and isinstance(data[0], dict) and not is_mix(data):
            raise InputError(
                f"{self.origin('llm.data') or 'llm.data'}: each source of a mix needs a name and a "
                'source, as in { name = "math", source = "math.jsonl", weight = 3 }'
            )

    def _normalize_keys(self, table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """Accept Headrace's own keys in any letter case. Keys in the user's tables are kept."""
        normalized: dict[str, Any] = {}
        for key, value in table.items():
            name = prefix + folded(key)
            is_section = any(known.startswith(f"{name}.") for known in self._known)
            spelling = folded(key) if is_section or name in self._known else key
            if spelling in normalized:
                raise InputError(f"{self.origin(name)}: {name} is set twice, in two spellings")
            is_table = is_section and isinstance(value, dict)
            if name == "llm.data" and isinstance(value, list):
                value = [self._normalize_source(entry) for entry in value]
            normalized[spelling] = self._normalize_keys(value, f"{name}.") if is_table else value
        return normalized

    def _normalize_source(self, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        if len(normalized := {folded(key): value for key, value in entry.items()}) < len(entry):
            raise InputError(f"{self.origin('llm.data')}: a key is set twice, in two spellings")
        return normalized


def _describe_bad_line(text: str, error: Exception) -> str:
    """Quote the line that failed, or name the odd character that a word processor put in it."""
    number = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if odd := re.search("[\u00a0\u200b\ufeff\u2013\u2018\u2019\u201c\u201d\u2212]", line):
        return f"; that line has a {unicodedata.name(odd[0]).lower()}: type it again in plain text"
    # A line with no key may be an item of a list of secrets.
    is_safe = _ASSIGNMENT.match(line) or _SETTING_OR_TABLE.match(line)
    return f"; that line is {abridged(redacted_line(line.strip()))!r}" if is_safe else ""


def _find(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file() or path.suffix or path.name != source:
        return path
    if source not in recipes():
        shown = abridged(redacted_line(source))
        raise InputError(f"no recipe or file named {shown!r}; {suggest(source, recipes())}")
    return recipes()[source]


def _loads(text: str, what: str) -> dict[str, Any]:
    if _ENDLESS_KEY.search(text):
        raise too_deep(what)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep(what) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python refuses to read an integer of thousands of digits
        raise InputError(
            past_limit(f"{what} has a huge number", LARGEST_NUMBER, "lower it")
        ) from None


def _parse(name: str, raw: str) -> Any:
    try:
        return _loads(f"value = {raw}", abridged(name))["value"]
    except tomllib.TOMLDecodeError:
        return raw


def _takes_text(annotation: Any) -> bool:
    parts = () if get_origin(annotation) is dict else get_args(annotation)
    return annotation is str or any(map(_takes_text, parts))


def nested(name: str, value: Any) -> dict[str, Any]:
    if name.count(".") > DEEPEST:
        raise too_deep(abridged(name))
    first, dot, rest = name.partition(".")
    return {first: nested(rest, value) if dot else value}


def merge(into: dict[str, Any], new: dict[str, Any]) -> None:
    """Merge tables recursively. An empty table in `new` clears the one that it replaces."""
    for key in [key for key in into if isinstance(key, str) and PLACEHOLDER in key]:
        del into[key]  # The key was itself a secret, and is being given again.
    for key, value in new.items():
        if value and isinstance(value, dict) and isinstance(into.get(key), dict):
            merge(into[key], value)
        else:
            into[key] = value


def anchor_path(settings: dict[str, Any], keys: Keys, base: Path) -> None:
    """Make the setting at these keys absolute, if it is a path."""
    name = ".".join(map(str, keys[:2]))
    if name in (*_PATHS, *CODE):
        section, key = keys[:2]
        if isinstance(table := settings.get(section), dict) and key in table:
            table[key] = _anchored(name, table[key], base)


def anchor_paths(settings: dict[str, Any], base: Path) -> None:
    """Make every path in the settings absolute, taking relative ones from `base`."""
    for name in (*_PATHS, *CODE):
        anchor_path(settings, tuple(name.split(".")), base)


def _anchored(name: str, value: Any, base: Path) -> Any:
    """Make a setting's path absolute. Hub names, modules and built-ins stay as they are."""

    def absolute(path: str) -> str:
        return os.path.abspath(base / os.path.expanduser(path))  # noqa: PTH100, PTH111

    if isinstance(value, list):
        return [_anchored(name, item, base) for item in value]
    if name == SETS and isinstance(value, dict):
        return {key: _anchored(name, source, base) for key, source in value.items()}
    if name == "llm.data" and isinstance(value, dict):  # one source of a mix
        names = {key: "llm.data" if key == "source" else f"llm.{key}" for key in value}
        paths = [key for key in value if names[key] in (*_PATHS, *CODE)]
        return value | {key: _anchored(names[key], value[key], base) for key in paths}
    if not (value and isinstance(value, str)) or value.startswith((VARIABLE, OBJECT)):
        return value
    if name in CODE:
        file, colon, function = value.rpartition(":")
        return absolute(file) + colon + function if file.endswith(".py") else value
    if name == _COMMAND:
        # A bare word, as in `uv run`, may be a folder's name too.
        is_path = re.search(r"[./\\]", value) and os.path.exists(absolute(value))  # noqa: PTH110
        return absolute(value) if is_path else value
    if name in _MODELS:
        # Unlike pathlib, os.path does not raise for a name that is too long.
        is_path = value.startswith((".", "~")) or os.path.exists(absolute(value))  # noqa: PTH110
        return absolute(value) if is_path else value
    is_named = value.startswith((BUILTIN, HUB, REASONING_GYM)) or "://" in value
    is_named |= name == _OPPONENT and value in BUILT_IN_OPPONENTS
    return value if is_named else absolute(value)
