"""The whole of a run's settings."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, cast

import tomli_w
from pydantic import Field, ValidationError, model_validator

from headrace.config.checkpoint import CheckpointConfig
from headrace.config.cluster import ClusterConfig
from headrace.config.deadlines import DeadlinesConfig
from headrace.config.evaluation import EvalConfig
from headrace.config.learner import LearnerConfig
from headrace.config.llm import LLMConfig
from headrace.config.problems import describe
from headrace.config.rollout import RolloutConfig
from headrace.config.section import Section
from headrace.config.sources import Sources, anchor_paths
from headrace.errors import InputError


class Config(Section):
    seed: int = Field(0, ge=0)
    """Seeds the order of rows and all sampling."""
    steps: int = Field(20, ge=1)
    """Training steps."""
    llm: LLMConfig
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    learner: LearnerConfig = Field(default_factory=LearnerConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    deadlines: DeadlinesConfig = Field(default_factory=DeadlinesConfig)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(describe(error, type(self))) from error

    @classmethod
    def load(cls, source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Self:
        """Read a recipe or a TOML file, then apply `section.key=value` overrides."""
        sources = Sources(source)
        for override in overrides:
            sources.override(override, cls)
        try:
            return cls(**sources.settings)
        except InputError as error:
            problems = cast(ValidationError, error.__cause__)
            raise InputError(describe(problems, cls, sources.origin)) from None

    @model_validator(mode="after")
    def _evaluation_needs_data(self) -> Self:
        if self.eval.every and self.eval.data is None:
            raise ValueError("eval.every needs eval.data: training rows are never split off")
        return self


def resolved(config: Config) -> Config:
    """A copy whose paths no longer depend on the working directory."""
    settings = config.model_dump()
    settings["llm"]["reward"] = config.llm.reward
    anchor_paths(settings, Path.cwd())
    return Config(**settings)


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True))
