"""`Config`, which holds all the settings of a run, and functions that copy and save it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, PrivateAttr, ValidationError, field_validator, model_validator

from headrace.config.evaluation import UNNAMED_SET, EvalConfig
from headrace.config.gym import GymConfig
from headrace.config.learner import LearnerConfig
from headrace.config.limits import exceeded, require_small
from headrace.config.llm import GPU_MICRO_BATCH_TOKENS, LLMConfig
from headrace.config.mix import is_mix, with_rows_wrapped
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
from headrace.config.teacher import TeacherConfig
from headrace.config.variables import Variables, value_at
from headrace.diagnose.redact import remember
from headrace.errors import InputError

_GYM_DEFAULTS: dict[str, Any] = {"learner": {"lr": 3e-4, "max_grad_norm": 0.5}}
_SFT_DEFAULTS: dict[str, Any] = {
    "learner": {"lr": 2e-5},
    "rollout": {"workers": 0, "max_staleness": 0},
}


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
    them is at least its threshold, or a held-out loss is at most its own, the run saves and ends.
    """
    max_restarts: int = Field(3, ge=0)
    """How many actor deaths or node losses the run recovers from before it gives up."""
    llm: LLMConfig | None = None
    gym: GymConfig | None = None
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    learner: LearnerConfig = Field(default_factory=LearnerConfig)
    teacher: TeacherConfig = Field(default_factory=TeacherConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    metrics: MetricsConfig = Field(default_factory=MetricsConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    deadlines: DeadlinesConfig = Field(default_factory=DeadlinesConfig)
    checks: ChecksConfig = Field(default_factory=ChecksConfig)

    _variables: dict[Keys, tuple[str, Any]] = PrivateAttr(default_factory=dict)
    """For each setting that was read from the environment, the variable's name and its value."""

    def __init__(self, /, **settings: Any) -> None:
        require_small(settings := with_rows_wrapped(settings))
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

    @model_validator(mode="after")
    def _with_gpu_defaults(self) -> Self:
        """A GPU spends a small micro-batch's time on launching kernels."""
        llm = self.llm
        if (
            llm
            and self.learner.gpus_per_worker
            and "micro_batch_tokens" not in llm.model_fields_set
        ):
            vars(self)["llm"] = llm.model_copy(
                update={"micro_batch_tokens": GPU_MICRO_BATCH_TOKENS}
            )
        return self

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
                change = _unpacked(_checked(override, overrides[override]))
                sources.put(override, value_at(change, tuple(override.split("."))))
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
        counts = self.rollout.workers, self.learner.workers, self.teacher.workers, self.evaluators
        return any(counts)

    @property
    def held_out_sources(self) -> dict[str, str]:
        """For each held-out set, the source whose settings it has, or "" for those of `[llm]`."""
        if not self.llm:
            return {}
        sources = self.llm.sources
        if self.eval.holdout:
            return {name or UNNAMED_SET: name for name in sources}
        other = next(iter(sources)) if len(sources) == 1 else ""
        return {name: name if name in sources else other for name in self.eval.sources}

    @property
    def set_names(self) -> list[str]:
        """The names that the user gave to held-out sets, which have metrics of their own."""
        is_named = isinstance(self.eval.data, dict) or (self.eval.holdout and self._is_mix)
        return list(self.held_out_sources) if is_named else []

    @property
    def llm_sources(self) -> dict[str, LLMConfig]:
        """The settings of each source of training rows, and any others that a held-out set has."""
        if not self.llm:
            return {}
        is_own_used = "" in self.held_out_sources.values()
        return self.llm.sources | ({"": self.llm} if is_own_used else {})

    @property
    def generates(self) -> bool:
        """False for SFT, unless a reward is to score completions of held-out prompts."""
        if not (self.llm and self.llm.algorithm == "sft"):
            return True
        sources = self.llm_sources
        return any(sources[name].is_scored for name in self.held_out_sources.values())

    @property
    def _is_mix(self) -> bool:
        return bool(self.llm and self.llm.mix)

    @property
    def evaluates_in_parallel(self) -> bool:
        """A run waits for an evaluation that may stop it, so that it ends with those weights."""
        return self.eval.parallel and not any(name.startswith("eval/") for name in self.stop_at)

    @property
    def eval_env_config(self) -> dict[str, Any]:
        """The arguments of the evaluation's environments."""
        workload = self.gym or self.llm
        assert workload is not None
        return overlaid(workload.env_config, self.eval.env_config)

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
        is_sft = value_at(settings, ("llm", "algorithm")) == "sft"
        for name, defaults in (
            _GYM_DEFAULTS if has_gym else _SFT_DEFAULTS if is_sft else {}
        ).items():
            if isinstance(given := settings.get(name, {}), dict):
                settings = settings | {name: defaults | given}
        return settings

    @model_validator(mode="after")
    def _sections_fit_the_workload(self) -> Self:
        if not self.llm and not self.gym:
            raise ValueError("an [llm] or a [gym] section is required")
        if problem := next(exceeded(values_of(self)), None):
            raise ValueError(problem)
        if self.gym and (self.eval.data or self.eval.holdout):
            setting = "eval.data" if self.eval.data else "eval.holdout"
            raise ValueError(f"{setting} is for language models; Gymnasium plays eval.episodes")
        if self.teacher.workers and not (self.llm and self.llm.teacher):
            raise ValueError("teacher.workers has no effect without llm.teacher")
        if self.teacher.gpus_per_worker and not self.teacher.workers:
            raise ValueError("teacher.gpus_per_worker needs teacher.workers = 1 or more")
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

    @model_validator(mode="after")
    def _held_out_sets_can_be_scored(self) -> Self:
        if not self.llm:
            return self
        sources, held_out = self.llm_sources, self.held_out_sources
        if self.eval.every and not held_out:
            raise ValueError(
                "eval.every needs eval.data, or eval.holdout to split off a share of the rows"
            )
        if self.eval.env_config and not any(source.env for source in sources.values()):
            raise ValueError("eval.env_config has no effect without llm.env")
        if "" in sources and not self.llm.is_scored and any(s.is_scored for s in sources.values()):
            raise ValueError(
                "a set of eval.data has no reward; name it after the source whose reward it takes, "
                f'as in eval.data = {{ {next(iter(sources))} = "dev.jsonl" }}, or set llm.reward'
            )
        return self


def resolved(config: Config) -> Config:
    """Return a copy whose paths no longer depend on the working directory."""
    return changed(config, {})


def changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """Return a resolved copy in which these nested or dotted settings are replaced."""
    require_small(dict(config))
    settings = _unpacked(config)
    for name, value in changes.items():
        merge(settings, _checked(name, value))
    anchor_paths(settings, Path.cwd())
    copy = Config(**settings)
    # The variables are not read again: a Tune trial may be on a node that lacks them.
    copy._keep(config._variables, config._secrets)
    return copy


def _checked(name: str, value: Any) -> dict[str, Any]:
    """Return the nested settings for one dotted name, once they are known to be small."""
    require_small(change := with_rows_wrapped(nested(name, value)))
    return change


def _unpacked(value: Any) -> Any:
    """Convert sections to dicts. Unlike `model_dump`, this leaves the user's objects untouched."""
    if isinstance(value, Section) or type(value) is dict:
        return {key: _unpacked(part) for key, part in dict(value).items()}
    is_validated_mix = is_mix(value) and isinstance(value[0], Section)
    return list(map(_unpacked, value)) if is_validated_mix else value


def overlaid(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """Lay one table over another, at every depth, and change neither."""
    inner = [key for key in top if type(top[key]) is dict and type(base.get(key)) is dict]
    return base | top | {key: overlaid(base[key], top[key]) for key in inner}


def user_code(config: Config) -> list[Any]:
    """List the values of the settings that may name or hold the user's code."""
    sources = list(config.llm_sources.values())
    sections: dict[str, list[Any]] = {"llm": sources, "gym": [config.gym]}
    names = (name.split(".") for name in CODE)
    values = [getattr(one, key, None) for section, key in names for one in sections[section]]
    command = [part for source in sources for part in source.agent_command]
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
