"""The sources of a mix, which `llm.data` may list."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, Field, InstanceOf, PlainSerializer, ValidationError

from headrace.config.objects import Arguments, Code, Codes
from headrace.config.rows import Rows, as_source, recorded_source, wrapped
from headrace.config.schema import describe
from headrace.config.section import EPISODES, REASONING_GYM, Section, Text
from headrace.errors import abridged

OPENENV = "openenv:"
AGENTS = ("agent", "agent_command")
EPISODE_SETTINGS = (*AGENTS, "env", "tools")
"""The settings that give an episode several turns. A source has at most one of them."""
_MOST_SOURCES = 256
_NAME = re.compile(r"\w[\w-]{0,63}")
_TAKEN_NAMES = ("rewards", "info")  # eval/rewards/... and eval/info/... are other metrics

OneSource = Annotated[
    str | list[str] | InstanceOf[Rows], BeforeValidator(as_source), PlainSerializer(recorded_source)
]


def checked_name(name: Any, what: str = "source") -> str:
    """A source's or a held-out set's name becomes a part of its metrics' names."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        shown = abridged(repr(name))
        raise ValueError(f"{shown} cannot name a {what}; use up to 64 letters, digits, _ and -")
    if name in _TAKEN_NAMES:
        raise ValueError(f"other metrics begin with eval/{name}/; give that {what} another name")
    return name


class SourceConfig(Section):
    """One source of a mix. For each setting that it leaves unset, it takes that of `[llm]`."""

    name: Annotated[str, BeforeValidator(lambda name: checked_name(name))]
    source: OneSource
    weight: float = Field(1, ge=1e-9, le=1e9)
    prompt_key: Text | None = None
    answer_key: Text | None = None
    completion_key: Text | None = None
    system_prompt: Text | None = None
    reward: Codes | None = None
    reward_weights: list[float] | None = None
    env: Code | None = None
    env_config: Arguments | None = None
    tools: Codes | None = None
    agent: Code | None = None
    agent_command: list[Text] | None = None
    max_turns: int | None = Field(None, ge=1)

    @property
    def changes(self) -> dict[str, Any]:
        """The settings of `[llm]` that this source replaces."""
        own = {key: value for key, value in self if value is not None}
        del own["name"], own["weight"]
        changes = {"data": own.pop("source")}
        if "reward" in own:
            changes["reward_weights"] = []
        if any(name in own for name in EPISODE_SETTINGS):
            changes |= {"env": None, "tools": [], "agent": None, "agent_command": []}
            changes["env_config"] = {}
        return changes | own


def is_mix(value: Any, prompt_key: Any = "prompt") -> bool:
    """Tell a list of sources from a list of rows, which may have a field named `source` too."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    if not isinstance(first, Mapping):
        return isinstance(first, SourceConfig)
    if "messages" in first or str(prompt_key) in first:
        return False
    has_rows = "source" in first or str(first.get("env")).startswith(OPENENV)
    has_rows = has_rows or first.keys() >= {"name", "env_config"}
    # A misspelt key must not turn a source into a row.
    return has_rows and 2 * len(first.keys() & SourceConfig.model_fields.keys()) > len(first)


def with_rows_wrapped(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Copy nested settings, with the rows that they hold wrapped in `Rows`."""
    settings = dict(settings)
    if isinstance(llm := settings.get("llm"), dict) and "data" in llm:
        if is_mix(data := llm["data"], llm.get("prompt_key", "prompt")):
            data = [_with_wrapped(entry, "source") for entry in data]
            settings["llm"] = llm | {"data": data}
        else:
            settings["llm"] = _with_wrapped(llm, "data")
    if isinstance(evaluation := settings.get("eval"), dict):
        settings["eval"] = evaluation = _with_wrapped(evaluation, "data")
        if isinstance(sets := evaluation.get("data"), dict):
            evaluation["data"] = {name: wrapped(rows) for name, rows in sets.items()}
    return settings


def _with_wrapped(table: Any, key: str) -> Any:
    return table | {key: wrapped(table[key])} if isinstance(table, dict) and key in table else table


def with_library_defaults(llm: dict[str, Any]) -> dict[str, Any]:
    """OpenEnv needs no rows, and reasoning-gym's bring a reward."""
    if not is_mix(data := llm.get("data")):
        return _with_defaults(llm, "data", llm)

    def completed(source: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in source.items() if value is not None}
        replaced = EPISODE_SETTINGS if own.keys() & EPISODE_SETTINGS else ()
        effective = llm | dict.fromkeys(replaced) | own
        return _with_defaults(own, "source", effective) | own

    entries = cast(Sequence[Any], data)
    return llm | {"data": [completed(one) if isinstance(one, Mapping) else one for one in entries]}


def _with_defaults(table: dict[str, Any], key: str, effective: dict[str, Any]) -> dict[str, Any]:
    """`key` is the rows' setting, and `effective` has what the table inherits too."""
    if str(effective.get("env")).startswith(OPENENV):
        return {key: EPISODES} | table
    has_reward = any(map(effective.get, ("reward", "env", *AGENTS)))
    if isinstance(rows := table.get(key), str) and rows.startswith(REASONING_GYM):
        return table if has_reward else table | {"reward": "reasoning_gym"}
    return table


def _sources(value: Any) -> Any:
    if not is_mix(value):
        if isinstance(value, dict) and isinstance(wrapped(value), dict):
            raise ValueError(
                'list the sources of a mix, as in [{ name = "math", source = "math.jsonl" }]'
            )
        return as_source(value)
    if len(value) > _MOST_SOURCES:
        raise ValueError(f"a mix has at most {_MOST_SOURCES:,} sources (docs/limits.md)")
    sources: dict[str, SourceConfig] = {}
    for number, entry in enumerate(value, 1):
        if not isinstance(entry, Mapping | SourceConfig):
            raise ValueError(f"source {number} should be a table with a name and a source")
        try:
            source = SourceConfig(**dict(entry))
        except ValidationError as error:
            problem = describe(error, SourceConfig).partition(", or pass ")[0]
            raise ValueError(f"in source {number}, {problem}") from None
        if sources.setdefault(source.name, source) is not source:
            raise ValueError(f"two sources are named {source.name}; rename one")
    return list(sources.values())


def _recorded(value: Any) -> Any:
    if is_mix(value):
        return [source.model_dump(exclude_none=True) for source in value]
    return recorded_source(value)


Data = Annotated[
    str | list[str] | InstanceOf[Rows] | list[SourceConfig],
    BeforeValidator(_sources),
    PlainSerializer(_recorded),
]
