"""The settings of the learner, which updates the weights."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from headrace.config.section import Section


class LearnerConfig(Section):
    """`[learner]`: where training runs, and the optimizer's settings."""

    workers: int = Field(0, ge=0)
    """The number of Ray actors that train. They split each batch, and shard a language model's
    weights. With 0, training runs in the calling process.
    """
    gpus_per_worker: float = Field(0, ge=0, le=1)
    """The GPUs of each learner: 0 for the CPU, 1 for a GPU, or a fraction to share one."""
    lr: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate. The default is 2e-5 for SFT, and 3e-4 for Gymnasium."""
    warmup_steps: int = Field(0, ge=0)
    """The number of steps over which the learning rate rises linearly to `lr`."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, the learning rate stays `constant`, or falls toward zero on a `linear` or
    `cosine` curve.
    """
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decoupled weight decay. It applies to matrices, and not to biases or norms."""
    max_grad_norm: float = Field(1.0, ge=0)
    """A gradient with a larger norm is scaled down to this norm. With 0, gradients are not clipped.
    For Gymnasium, the default is 0.5.
    """
    replay_gib: float = Field(4.0, ge=0)
    """The disk space, in GiB, for the steps that are kept for `headrace replay`. A step is kept if
    its gradient is a spike or is not finite. With 0, no step is kept.
    """
    replay_steps: list[Annotated[int, Field(ge=1)]] = Field(default_factory=list)
    """Further steps to keep for `headrace replay`, whatever their gradient."""

    @field_validator("replay_steps", mode="before")
    @classmethod
    def _one_step(cls, value: Any) -> Any:
        return [value] if type(value) is int else value

    @model_validator(mode="after")
    def _named_steps_have_room(self) -> Self:
        if self.replay_steps and not self.replay_gib:
            raise ValueError("replay_steps has no effect with replay_gib = 0; raise replay_gib")
        return self

    @model_validator(mode="after")
    def _ranks_need_whole_gpus(self) -> Self:
        if self.workers > 1 and 0 < self.gpus_per_worker < 1:
            raise ValueError("several learners need a whole GPU each: NCCL cannot share one")
        return self

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate for `step` (from 1) of `steps`. Later steps keep the last rate."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.lr_schedule == "constant" or steps <= self.warmup_steps:
            return self.lr
        done = (min(step, steps) - self.warmup_steps - 1) / (steps - self.warmup_steps)
        remaining = 1 - done if self.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.lr * remaining
