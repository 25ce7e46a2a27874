"""The settings of the rollout workers, which produce the training data."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from headrace.config.section import Section


class RolloutConfig(Section):
    """`[rollout]`: where rollouts run, and how far they may lag the learner."""

    workers: int = Field(1, ge=0)
    """The number of Ray actors that generate and score completions, or step environments. With 0,
    that work runs in the calling process. For SFT, the default is 0.
    """
    gpus_per_worker: float = Field(0, ge=0)
    """The GPUs of each rollout worker: 0 for the CPU, 1 for a GPU, a fraction to share one, or more
    for a vLLM engine that spans several.
    """
    colocate: bool = False
    """If true, one rollout worker and the learner take turns on one GPU. `max_staleness` is then 0.
    """
    max_staleness: int = Field(1, ge=0)
    """The most steps by which the weights that generated a group may lag the learner when it trains
    on that group. With 0, training is synchronous.
    """
    on_stale: Literal["wait", "drop"] = "wait"
    """What to do about an unfinished group that is about to exceed `max_staleness`: `wait` for it,
    or `drop` it. Dropping biases training against long answers.
    """
    reward_processes: int = Field(4, ge=0)
    """For language models: the number of reward processes that each rollout worker has. It has as
    many again for an environment or tools. With 0, the calls run in the worker itself.
    """
    call_timeout_s: float = Field(600, gt=0, le=1_000_000)
    """The time limit, in seconds, for one reward call, tool call or environment step."""

    @model_validator(mode="before")
    @classmethod
    def _colocation_is_synchronous(cls, settings: Any) -> Any:
        colocated = isinstance(settings, dict) and settings.get("colocate") is True
        return {"max_staleness": 0} | settings if colocated else settings

    @model_validator(mode="after")
    def _colocation_is_for_one_gpu(self) -> Self:
        if self.colocate and (self.max_staleness or max(self.workers, self.gpus_per_worker) > 1):
            raise ValueError("colocate needs max_staleness = 0, and at most one worker and one GPU")
        return self
