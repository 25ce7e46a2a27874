"""`Config`, which holds all the settings of a run, and functions that copy and save it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, PrivateAttr, ValidationError, field_validator, model_validator

from headrace.config.evaluation import EvalConfig
from headrace.config.gym import GymConfig
from headrace.config.learner import LearnerConfig
from headrace.config.limits import exceeded, require_small
from headrace.config.llm import LLMConfig
from headrace.config.objects import listed
from headrace.config.rollout import RolloutConfig
from headrace.config.run import (
    CheckpointConfig,
    ChecksConfig,
    ClusterConfig,
    DeadlinesConfig,
    MetricsConfig,
)
from headrace.config.schema import describe, values_of
from headrace.config.secrets import Keys, Redaction
from headrace.config.section import Section
from headrace.config.sources import CODE, Sources, anchor_path, anchor_paths, merge, nested
from headrace.config.variables import Variables, value_at
from headrace.diagnose.redact import remember
from headrace.errors import InputError

_GYM_LEARNER = {"lr": 3e-4, "max_grad_norm": 0.5}


class Config(Section):
    """All the settings of a run. Exactly one of `llm` and `gym` must be given.

    A wrong setting raises `InputError`. docs/settings.md lists every setting.
    """

    seed: int = Field(0, ge=0)
    """The seed for the order of the rows and for all sampling."""
    steps: int = Field(20, ge=1)
    """The number of training steps."""
    stop_at: dict[str, float] = Field(default_factory=dict)
    """A threshold for each of some metrics, such as `{ "eval/reward_mean" = 475 }`. Once any of
    them is at least its threshold, the run saves and ends.
    """
    max_restarts: int = Field(3, ge=0)
    """How many actor deaths or node losses the run recovers from before it gives up."""
    llm: LLMConfig | None = None
    gym: GymConfig | None = None
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    learner: LearnerConfig = Field(default_factory=LearnerConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    metrics: MetricsConfig = Field(default_factory=MetricsConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    deadlines: DeadlinesConfig = Field(default_factory=DeadlinesConfig)
    checks: ChecksConfig = Field(default_factory=ChecksConfig)

    _variables: dict[Keys, tuple[str, Any]] = PrivateAttr(default_factory=dict)
    """For each setting that was read from the environment, the variable's name and its value."""

    def __init__(self, /, **settings: Any) -> None:
        require_small(settings)
        variables = Variables(settings)
        settings = variables.settings
        for keys in variables.names:
            anchor_path(settings, keys, Path.cwd())
        secrets = variables.secrets | Redaction(_unpacked(settings)).secrets
        remember(secrets)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(describe(error, type(self), sections=settings)) from error
        self._keep({k: (name, value_at(self, k)) for k, name in variables.names.items()}, secrets)

    def _keep(self, variables: dict[Keys, tuple[str, Any]], secrets: Iterable[str]) -> None:
        self._variables = variables | self._variables
        self._secrets = self._secrets.union(secrets)
        for section in filter(None, [self.llm, self.gym]):
            section._secrets = self._secrets

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], overrides: Iterable[str] | Mapping[str, Any] = ()
    ) -> Self:
        """Read a recipe or a TOML file, and then apply overrides.

        The overrides are strings such as `section.key=value`, or a mapping from dotted names to
        Python values.
        """
        sources = Sources(source, cls)
        for override in overrides:
            if isinstance(overrides, Mapping):
                require_small({override: overrides[override]})
                sources.put(override, _unpacked(overrides[override]))
            else:
                sources.override(override)
        try:
            return cls(**sources.settings)
        except InputError as error:
            if not isinstance(problems := error.__cause__, ValidationError):
                raise
            raise InputError(describe(problems, cls, sources.origin, sources.settings)) from None

    @property
    def evaluators(self) -> int:
        """The number of actors that only evaluate."""
        return self.eval.workers if self.eval.every else 0

    @property
    def has_actors(self) -> bool:
        return self.rollout.workers + self.learner.workers + self.evaluators > 0

    @property
    def evaluates_in_parallel(self) -> bool:
        """A run waits for an evaluation that may stop it, so that it ends with those weights."""
        return self.eval.parallel and not any(name.startswith("eval/") for name in self.stop_at)

    @property
    def eval_env_config(self) -> dict[str, Any]:
        """The arguments of the evaluation's environments."""
        workload = self.gym or self.llm
        assert workload is not None
        return _overlaid(workload.env_config, self.eval.env_config)

    @field_validator("stop_at", mode="before")
    @classmethod
    def _thresholds(cls, table: Any) -> Any:
        if not isinstance(table, dict) or any(isinstance(v, bool | dict) for v in table.values()):
            raise ValueError(
                'give each metric a number, as in stop_at = { "eval/reward_mean" = 475 }, or on '
                "the command line stop_at.eval/reward_mean=475"
            )
        # An override may quote its key, as a TOML file has to.
        return {str(name).strip("\"'"): threshold for name, threshold in table.items()}

    @model_validator(mode="before")
    @classmethod
    def _one_workload_and_its_defaults(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        has_gym, has_llm = (settings.get(name) is not None for name in ("gym", "llm"))
        if has_gym and has_llm:
            raise ValueError("a run has either [llm] or [gym], not both")
        if has_gym and isinstance(learner := settings.get("learner", {}), dict):
            return settings | {"learner": _GYM_LEARNER | learner}
        return settings

    @model_validator(mode="after")
    def _sections_fit_the_workload(self) -> Self:
        if not self.llm and not self.gym:
            raise ValueError("an [llm] or a [gym] section is required")
        if problem := next(exceeded(values_of(self)), None):
            raise ValueError(problem)
        if self.llm and self.eval.every and self.eval.data is None:
            raise ValueError("eval.every needs eval.data: training rows are never split off")
        if self.gym and self.eval.data:
            raise ValueError("eval.data is for language models; Gymnasium plays eval.episodes")
        if self.llm and self.eval.env_config and not self.llm.env:
            raise ValueError("eval.env_config has no effect without llm.env")
        gpus = self.rollout.gpus_per_worker
        processes = self.llm.engine_args.processes if self.llm else 1
        if gpus and max(gpus, 1) != processes:
            raise ValueError(
                f"rollout.gpus_per_worker is {gpus:g}, and each worker would use {processes}; it "
                "must be the product of tensor_parallel_size, pipeline_parallel_size and "
                "data_parallel_size in llm.engine_args"
            )
        if self.checkpoint.keep_best and not self.eval.every:
            raise ValueError("checkpoint.keep_best needs eval.every")
        if self.rollout.colocate and self.learner.workers > 1:
            raise ValueError("rollout.colocate is for one GPU, and so for one learner")
        if self.rollout.colocate and bool(gpus) != bool(self.learner.gpus_per_worker):
            raise ValueError("rollout.colocate needs gpus_per_worker = 1 for both roles")
        return self


def resolved(config: Config) -> Config:
    """Return a copy whose paths no longer depend on the working directory."""
    return changed(config, {})


def changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """Return a resolved copy in which these nested or dotted settings are replaced."""
    require_small(dict(config))
    require_small(changes)
    settings = _unpacked(config)
    for name, value in changes.items():
        merge(settings, nested(name, value))
    anchor_paths(settings, Path.cwd())
    copy = Config(**settings)
    # The variables are not read again: a Tune trial may be on a node that lacks them.
    copy._keep(config._variables, config._secrets)
    return copy


def _unpacked(value: Any) -> Any:
    """Convert sections to dicts. Unlike `model_dump`, this leaves the user's objects untouched."""
    if isinstance(value, Section) or type(value) is dict:
        return {key: _unpacked(part) for key, part in dict(value).items()}
    return value


def _overlaid(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """Lay one table over another, at every depth, and change neither."""
    inner = [key for key in top if type(top[key]) is dict and type(base.get(key)) is dict]
    return base | top | {key: _overlaid(base[key], top[key]) for key in inner}


def user_code(config: Config) -> list[Any]:
    """List the values of the settings that may name or hold the user's code."""
    sections = (name.split(".") for name in CODE)
    values = [getattr(getattr(config, section), key, None) for section, key in sections]
    command = config.llm.agent_command if config.llm else []
    scripts = [f"{part}:" for part in command if part.endswith(".py") and Path(part).is_absolute()]
    return [code for value in values for code in listed(value)] + scripts


def redaction(config: Config, mode: str = "python") -> Redaction:
    """Dump the settings as they may be saved or sent: with variables by name, and no secrets."""
    names = {
        k: name for k, (name, read) in config._variables.items() if value_at(config, k) == read
    }
    return Redaction(config.model_dump(mode=mode, exclude_none=True), names)


def to_toml(config: Config) -> str:
    return tomli_w.dumps(redaction(config).settings)
