"""Finds the secrets in settings, by their keys and their shapes, and replaces them."""

import ast
import itertools
import re
import tomllib
from collections.abc import Mapping
from typing import Any

import tomli_w

from headrace.config.objects import LITERAL, OBJECT, PATH, UNREADABLE
from headrace.diagnose.redact import redact, secret_spans
from headrace.errors import abridged
from headrace.log import ignoring

PLACEHOLDER = "[redacted by headrace]"  # A prompt may well contain a plain "[redacted]".
VARIABLE = "env-var:"
SETS = "eval.data"  # The one setting whose table holds paths, and not the user's own values.
Keys = tuple[Any, ...]
"""The keys and list indices that lead to a value."""

# These match a key in snake case.
_SECRET_KEY = re.compile(
    r"(?:password|passwd|passphrase|apikey|secretkey|accesskey)s?(?:_|$)"
    r"|(?:^|_)(?:api|access|secret|private|auth|bearer|refresh|hf)_?(?:key|token)s?(?:_|$)"
    r"|(?:^|_)(?:pwd|pw|secrets?|credentials?|creds|o?auth|authori[sz]ation|bearer|cookies?)$"
    r"|(?:^|_)(?:account|app|client|encryption|licen[cs]e|master|signing|subscription)_key$"
    r"|(?:^|_)(?:db|database|proxy|smtp|user|admin)_pass$|^pass$"
)
_ABOUT_A_SECRET = re.compile(
    r"_(?:file|path|dir|env|var|name|header|field|url|type|length|chars|prompt|hint|format)s?$"
)
_VOCABULARY = re.compile(
    r"(?:^|_)(?:[bes]o[st]|pad|unk|sep|cls|mask|stop|start|begin|end|special|image)_token$"
)
_WORDS = re.compile(r"(?:(?:[A-Za-z][a-z]{0,15}\d{0,2}|\d{1,2})(?:[_./ ]|$))+")
_MARKUP = re.compile(r"\s*[<\[].*[>\]]\s*")
_NO_VALUE = {"", "none", "null", "empty", "true", "false", "basic", "bearer"}
_FILE = re.compile(r"(?:[/~]|\.\.?/|[A-Za-z]:[\\/])[^\s=]*")
_LABEL = re.compile(r"""([A-Za-z][\w-]{0,60})["']?\s{0,9}[=:]\s*""")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token) +(\S+)")
# Without a URL, these hold paths and public names, which can look like keys: org/sk-small-instruct.
_FIELD_NAMES = [("llm", "prompt_key"), ("llm", "answer_key"), ("llm", "completion_key")]
_NAMES = {
    "model",
    "teacher",
    "data",
    "source",
    "name",
    "dir",
    "init_from",
    "revision",
    "reward",
    "env",
    "tools",
}


def is_secret(key: object, value: str) -> bool:
    """Whether text is a secret, judging by the key that it is stored under."""
    if value.strip().lower() in _NO_VALUE:
        return False
    name = _snake_case(key)
    if _names_a_secret(name):
        return True
    # Most tokens and keys in RL belong to a vocabulary or a dict, so the value decides.
    if name.endswith("token") and not _VOCABULARY.search(name):
        return len(value) >= 6 and not _MARKUP.fullmatch(value)
    is_key = re.search(r"(?:^|_)(?:keys?|signature|pat)$", name)
    return bool(is_key and len(value) >= 12 and not _WORDS.fullmatch(value[:200]))


def _snake_case(key: object) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key[:200] if isinstance(key, str) else "")
    return "_".join(words).lower()


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_KEY.search(name)) and not _ABOUT_A_SECRET.search(name)


class Redaction:
    """A copy of some settings in which the secrets are replaced, and the secrets themselves.

    The value at each of `variables`' keys is replaced by the name of that environment variable.
    """

    def __init__(self, settings: Any, variables: Mapping[Keys, str] | None = None) -> None:
        self._variables = variables or {}
        self.secrets: set[str] = set()
        self.keys: list[Keys] = []
        """Where the secrets were."""
        self.settings = self._copy(settings, (), None, within_secret=False)

    def _copy(self, value: Any, keys: Keys, label: object, within_secret: bool) -> Any:
        if keys in self._variables:
            return VARIABLE + self._variables[keys]
        if isinstance(value, str):
            text = self._text(value, keys, label, within_secret)
            if text != value and PLACEHOLDER in text:
                self.keys.append(keys)
            return text
        if isinstance(value, int | float):
            return value
        if isinstance(value, bytes):
            text = value.decode("latin-1")
            return self._copy(text, keys, label, within_secret).encode("latin-1")
        within_secret = within_secret or _names_a_secret(_snake_case(label))
        if isinstance(value, dict):
            header = value.get("name", value.get("key"))  # as in {name = "Cookie", value = "..."}
            if any(isinstance(key, str) and secret_spans(key) for key in value):
                self.keys.append(keys)
            return {
                self._hide(key) if isinstance(key, str) else key: self._copy(
                    part, (*keys, key), header if key == "value" and header else key, within_secret
                )
                for key, part in value.items()
            }
        if type(value) in (list, tuple, set):
            parts = list(value)
            return type(value)(
                self._copy(part, (*keys, index), _label_of(parts, index) or label, within_secret)
                for index, part in enumerate(parts)
            )
        return value

    def _text(self, text: str, keys: Keys, label: object, within_secret: bool) -> str:
        if text.startswith((OBJECT, PATH, VARIABLE)):
            return text
        if text.startswith(LITERAL):
            with ignoring(*UNREADABLE, because="validation reports what is no literal"):
                value = ast.literal_eval(text.removeprefix(LITERAL))
                copy = self._copy(value, keys, label, within_secret)
                return text if copy == value else f"{LITERAL}{copy!r}"
        keys = as_setting(keys)
        is_own = len([key for key in keys if isinstance(key, str)]) == 2 and label in _NAMES
        if (is_own or names_a_set(keys)) and "://" not in text:
            return text
        is_name = keys in _FIELD_NAMES or names_a_set(keys)
        if is_secret("secret" if within_secret else label, text) and not is_name:
            self.secrets.update(parts_of(text))
            return PLACEHOLDER
        if _FILE.fullmatch(text):
            return text
        header = _LABEL.match(text)  # as in "X-Api-Key: ..." or "DB_PASSWORD=..."
        if header and len(text.split()) <= 3 and is_secret(header[1], rest := text[header.end() :]):
            self.secrets.update(parts_of(rest))
            return header[0] + PLACEHOLDER
        return self._hide(text)

    def _hide(self, text: str) -> str:
        parts, done = [], 0
        for start, end in sorted(secret_spans(text)):
            self.secrets.add(text[start:end])
            if start >= done:
                parts += [text[done:start], PLACEHOLDER]
            done = max(done, end)
        return "".join([*parts, text[done:]])


def _label_of(parts: list[Any], index: int) -> str | None:
    """Return the item that names this one, as in ["--api-key", "..."] or ("Cookie", "...")."""
    before = parts[index - 1] if index else None
    if isinstance(before, str) and (before.startswith("--") or len(parts) == 2):
        return before if is_secret(before, str(parts[index])[:200]) else None
    return None


def parts_of(secret: str) -> list[str]:
    """List a secret, and the parts of it that a program may print alone."""
    inside = [secret[start:end] for start, end in secret_spans(secret)]
    scheme = _SCHEME.fullmatch(secret)
    return [secret, *inside, *([scheme[1]] if scheme else [])]


def names_a_set(keys: Keys) -> bool:
    """Whether these keys lead to the source of a named held-out set."""
    names = [key for key in keys if isinstance(key, str)]
    return names[:-1] == SETS.split(".")


def as_setting(keys: Keys) -> Keys:
    """Give a setting of one source of a mix the keys that it has in `[llm]`."""
    return ("llm", *keys[3:]) if keys[:2] == ("llm", "data") and keys[3:] else keys


def setting_at(keys: Keys) -> str:
    """Return the dotted name of the innermost setting or table that an override can replace."""
    names = itertools.takewhile(lambda key: isinstance(key, str) and "." not in key, keys)
    return abridged(".".join(names))


def redacted_line(line: str) -> str:
    """Hide the secrets in a line that cannot be parsed, from the first secret key to its end."""
    for label in _LABEL.finditer(line):
        rest = line[label.end() : label.end() + 200]
        if is_secret(label[1], rest.strip("\"' ")) and VARIABLE not in rest:
            return redact(line[: label.end()]) + "[redacted]"
    return redact(line)


def redacted_toml(text: str) -> str:
    """Hide the secrets in a stored `config.toml`. A file that has none is returned unchanged."""
    try:
        settings = tomllib.loads(text.removeprefix("\ufeff"))
        redaction = Redaction(settings)
    except (ValueError, RecursionError):
        return "\n".join(map(redacted_line, text.split("\n")))
    if redaction.settings != settings:
        return tomli_w.dumps(redaction.settings)
    # A comment may hold a setting that was switched off.
    lines = text.split("\n")
    return "\n".join(redacted_line(x) if x.lstrip().startswith("#") else x for x in lines)
