"""The settings for evaluation."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from headrace.config.objects import Arguments
from headrace.config.section import Section
from headrace.errors import abridged

_SET_NAME = re.compile(r"\w[\w-]{0,63}")
_TAKEN_NAMES = ("rewards", "info")  # eval/rewards/... and eval/info/... are other metrics


def _source(value: Any, what: str) -> str:
    source = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (source and isinstance(source, str)):
        raise ValueError(f'{what} should name a file or a data set, such as "dev.jsonl"')
    return source


def _sources(value: Any) -> Any:
    example = '{ dev = "dev.jsonl", hard = "hard.jsonl" }'
    if isinstance(value, list | tuple) or value == {}:
        raise ValueError(f"give one source, or name each of several, as in {example}")
    if not isinstance(value, dict):
        return _source(value, "it")
    for name in value:
        if not (isinstance(name, str) and _SET_NAME.fullmatch(name)):
            shown = abridged(repr(name))
            raise ValueError(f"{shown} cannot name a set; use up to 64 letters, digits, _ and -")
        if name in _TAKEN_NAMES:
            raise ValueError(f"other metrics begin with eval/{name}/; give that set another name")
    return {name: _source(source, name) for name, source in value.items()}


class EvalConfig(Section):
    """`[eval]`: when and how the policy is evaluated."""

    every: int = Field(0, ge=0)
    """The number of steps between evaluations. One also runs before the first step and after the
    last. With 0, there is no evaluation.
    """
    workers: int = Field(0, ge=0)
    """The number of actors that only evaluate. Each has the resources of a rollout worker. With 0,
    the rollout workers evaluate.
    """
    parallel: bool = False
    """If true, training continues during an evaluation. `workers` then defaults to 1."""
    data: Annotated[str | dict[str, str], BeforeValidator(_sources)] | None = None
    """For language models: the held-out rows, in any form that `llm.data` accepts, or a table of
    named sets, such as `{ dev = "dev.jsonl", hard = "hard.jsonl" }`. Headrace never splits them off
    the training rows.
    """
    env_config: Arguments = Field(default_factory=dict)
    """Arguments for the evaluation's environments, which are laid over `gym.env_config` or
    `llm.env_config`.
    """
    samples: int = Field(1, ge=1)
    """For language models: the number of completions of each held-out prompt."""
    temperature: float | None = Field(None, ge=0)
    """For language models: the sampling temperature, where 0 is greedy. If unset, it is 0 for one
    sample and `llm.temperature` for several.
    """
    pass_reward: float = 1.0
    """For language models: a completion counts as correct if the first reward function, or the
    environment, gives it at least this much. A reward's own `correct` takes precedence.
    """
    episodes: int = Field(10, ge=1)
    """For Gymnasium: the number of episodes in an evaluation."""
    deterministic: bool = True
    """For Gymnasium: if true, the policy takes its most likely action instead of sampling one."""
    max_episode_steps: int = Field(100_000, ge=1)
    """For Gymnasium: an episode is cut off after this many steps, in case the environment has no
    time limit of its own.
    """

    @property
    def sources(self) -> dict[str, str]:
        """The held-out sets by name. A single source is named `eval`."""
        return {"eval": self.data} if isinstance(self.data, str) else self.data or {}

    @property
    def set_names(self) -> list[str]:
        """The names that the user gave to the held-out sets, which have metrics of their own."""
        return list(self.data) if isinstance(self.data, dict) else []

    @model_validator(mode="before")
    @classmethod
    def _parallel_implies_a_worker(cls, settings: Any) -> Any:
        is_parallel = isinstance(settings, dict) and settings.get("parallel") is True
        return {"workers": 1} | settings if is_parallel else settings

    @model_validator(mode="after")
    def _parallel_needs_workers(self) -> Self:
        if self.parallel and not self.workers:
            raise ValueError("parallel = true needs workers = 1 or more")
        return self
