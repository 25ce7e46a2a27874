from typing import Literal

from pydantic import Field

from headrace.config.section import Section


class RolloutConfig(Section):
    workers: int = Field(1, ge=0)
    """Ray actors that generate and score, or play; 0 does that in the calling process."""
    gpus_per_worker: float = Field(0, ge=0, le=1)
    """1 for a GPU each, or a fraction to share one."""
    max_staleness: int = Field(1, ge=0)
    """Most steps by which a trained group may lag the learner; 0 is synchronous training."""
    on_stale: Literal["wait", "drop"] = "wait"
    """Wait for a group that is about to expire, or drop it, which disfavours long answers."""
    reward_processes: int = Field(4, ge=0)
    """Reward calls at once in each worker; 0 calls it in the worker, where a timeout is fatal."""
    call_timeout_s: float = Field(600, gt=0, le=1_000_000)
    """Time limit for one reward call or environment step."""
