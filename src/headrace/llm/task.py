"""The user's data and reward, checked without loading torch."""

from contextlib import closing
from dataclasses import dataclass

from headrace.config import Config
from headrace.config.llm import LLMConfig
from headrace.errors import InputError
from headrace.llm.data import Dataset, read_dataset
from headrace.llm.rewards.builtin import BUILTINS
from headrace.llm.rewards.loading import RewardSpec, reward_spec
from headrace.llm.rewards.pool import RewardPool


@dataclass(frozen=True)
class CheckedTask:
    train: Dataset
    held_out: Dataset | None
    reward: RewardSpec


def check_task(config: Config, llm: LLMConfig) -> CheckedTask:
    train = read_dataset(llm.data, "llm.data", llm.prompt_key)
    held_out = None
    if config.eval.data:
        held_out = read_dataset(config.eval.data, "eval.data", llm.prompt_key)
    if isinstance(llm.reward, str) and (builtin := BUILTINS.get(llm.reward)):
        for dataset in filter(None, [train, held_out]):
            for index, answer in dataset.column(llm.answer_key, "llm.answer_key"):
                if builtin.expected(answer) is None:
                    raise InputError(
                        f"{dataset.where(index)}: {llm.reward} needs {builtin.needs} "
                        f"in {llm.answer_key!r}, not {answer!r:.60}"
                    )
    processes = min(config.rollout.reward_processes, 1)
    reward = reward_spec(llm.reward, llm.answer_key, for_other_processes=processes > 0)
    with closing(RewardPool(reward, processes, config.rollout.call_timeout_s)) as pool:
        pool.check()
    return CheckedTask(train, held_out, reward)
