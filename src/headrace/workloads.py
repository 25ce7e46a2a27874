"""Choosing a config's workload."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.config import Config

if TYPE_CHECKING:
    from headrace.loop.protocol import Workload


def check_job(config: Config) -> Callable[[], "Workload"]:
    """Find what mistakes can be found without torch, which takes seconds; the result loads it."""
    if gym := config.gym:
        from headrace.gym.making import check_env

        env = check_env(gym)

        def gym_workload() -> "Workload":
            from headrace.gym.workload import GymWorkload

            return GymWorkload(config, gym, env)

        return gym_workload

    from headrace.llm.task import check_task

    llm = config.llm
    assert llm is not None
    task = check_task(config, llm)

    def llm_workload() -> "Workload":
        from headrace.llm.workload import LLMWorkload

        return LLMWorkload(config, llm, task)

    return llm_workload
