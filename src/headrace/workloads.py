"""Choosing a config's workload."""

from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING

from headrace.config import Config
from headrace.errors import InputError
from headrace.text import release

if TYPE_CHECKING:
    from headrace.loop.protocol import Workload


def check_job(config: Config) -> Callable[[], "Workload"]:
    """Find what mistakes can be found without torch, which takes seconds; the result loads it."""
    _require("torch", (2, 6))
    if gym := config.gym:
        from headrace.gym.making import check_env

        env = check_env(gym)

        def gym_workload() -> "Workload":
            from headrace.gym.workload import GymWorkload

            return GymWorkload(config, gym, env)

        return gym_workload

    from headrace.llm.task import check_task

    _require("transformers", (5, 0))
    llm = config.llm
    assert llm is not None
    task = check_task(config, llm)

    def llm_workload() -> "Workload":
        from headrace.llm.workload import LLMWorkload

        return LLMWorkload(config, llm, task)

    return llm_workload


def _require(package: str, oldest: tuple[int, int]) -> None:
    found = version(package)
    if release(found) < oldest:
        wanted = f"{package}>={oldest[0]}.{oldest[1]}"
        raise InputError(f"training needs {wanted}, and {found} is installed; upgrade it")
