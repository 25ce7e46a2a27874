"""The settings for evaluation."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, InstanceOf, PlainSerializer, model_validator

from headrace.config.llm import LLMConfig
from headrace.config.mix import checked_name, is_mix
from headrace.config.objects import Arguments
from headrace.config.rows import Rows, RowSource, as_source, recorded_source
from headrace.config.section import Location, Section

UNNAMED_SET = "eval"
_Source = str | list[str] | InstanceOf[Rows]


def _sources(value: Any) -> Any:
    example = '{ dev = "dev.jsonl", hard = "hard.jsonl" }'
    if is_mix(value) or (isinstance(value, dict | list | tuple) and not value):
        raise ValueError(f"give one source, or name each of several, as in {example}")
    if not isinstance(value, dict):
        return as_source(value)
    return {checked_name(name, "set"): as_source(source, name) for name, source in value.items()}


def _recorded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: recorded_source(source) for name, source in value.items()}
    return recorded_source(value)


_Sets = Annotated[
    _Source | dict[str, _Source], BeforeValidator(_sources), PlainSerializer(_recorded)
]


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
    data: _Sets | None = None
    """For language models: the held-out rows, as any one source that `llm.data` accepts, or a table
    of named sets, such as `{ dev = "dev.jsonl", hard = "hard.jsonl" }`. A set that is named after a
    source of a mix has that source's keys and rewards.
    """
    holdout: float = Field(0.0, ge=0, lt=1)
    """For language models: the share of each source's rows to hold out, in place of `eval.data`.
    No prompt is on both sides.
    """
    holdout_seed: int = Field(0, ge=0)
    """Chooses the rows of `eval.holdout`. It is apart from `seed`, so that runs with other seeds
    are not evaluated on rows that their warm-up trained on.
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
    video: bool = False
    """For Gymnasium: if true, each evaluation also records one episode, in `videos/step-N.webp`."""
    opponent: Location = "random"
    """For a PettingZoo game: who plays the other agents. It is `random`, `self`, or a checkpoint or
    a run.
    """

    @property
    def sources(self) -> dict[str, RowSource]:
        """The sets of `data` by name. A single source is named `eval`."""
        if isinstance(self.data, dict):
            return self.data
        return {UNNAMED_SET: self.data} if self.data else {}

    @model_validator(mode="before")
    @classmethod
    def _parallel_implies_a_worker(cls, settings: Any) -> Any:
        is_parallel = isinstance(settings, dict) and settings.get("parallel") is True
        return {"workers": 1} | settings if is_parallel else settings

    @model_validator(mode="after")
    def _parallel_needs_workers(self) -> Self:
        if self.parallel and not self.workers:
            raise ValueError("parallel = true needs workers = 1 or more")
        if self.holdout and self.data:
            raise ValueError("set data or holdout, not both")
        return self

    def temperature_for(self, llm: LLMConfig) -> float:
        """With no reward, only the KL from the teacher is measured, and that needs samples."""
        sampled = llm.temperature if self.samples > 1 or not llm.is_scored else 0.0
        return sampled if self.temperature is None else self.temperature
