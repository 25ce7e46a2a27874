"""Building the tasks that sample completions of a prompt."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from typing import Any

from headrace.config.llm import LLMConfig
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Task
from headrace.diagnose.failure import shorten
from headrace.errors import InputError
from headrace.llm.data.agent_rows import stand_in_prompt
from headrace.llm.data.chat import Chat
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.demonstrations import Demonstrations
from headrace.llm.data.messages import shown
from headrace.llm.data.prompts import Prompts
from headrace.llm.data.rows import Keys
from headrace.llm.data.selection import Selection
from headrace.llm.limits import valid_text
from headrace.llm.types import Message, PromptTask, Request

_EXCERPT_CHARACTERS = 1000


class Stream(IntEnum):
    """The random streams that share the run's seed."""

    SHUFFLE = 0
    TRAIN = 1
    EVAL = 2
    GENERATE = 3


class TaskBuilder:
    """Builds a run's tasks, for training, for evaluation and for `Trainer.generate`."""

    def __init__(
        self, llm: LLMConfig, chat: Chat, seed: int, max_tokens: int, source: str = ""
    ) -> None:
        """`max_tokens` is the most that a row's prompt and its completion have together."""
        self._llm, self._chat, self._seed, self._max_tokens = llm, chat, seed, max_tokens
        self._source = source
        self._generated = itertools.count()

    def payload(
        self,
        prompts: Selection,
        index: int,
        samples: int,
        temperature: float,
        key: tuple[int, int],
    ) -> PromptTask:
        """Build the task for one row. `key` selects its random stream under the run's seed."""
        llm, row, seed = self._llm, prompts.dataset[index], (self._seed, *map(int, key))
        if not isinstance(prompts, Prompts):
            prompt: list[int] = []
            messages = self._chat.opening(stand_in_prompt(row, llm.prompt_key))
        else:
            (prompt,), messages = prompts.tokens([index]), self._chat.opening(row[llm.prompt_key])
        request = Request(
            prompt, samples, llm.max_new_tokens, temperature, seed, top_p=llm.top_p, top_k=llm.top_k
        )
        is_evaluation = key[0] == Stream.EVAL
        return PromptTask(
            request, row, messages, self._max_tokens, is_evaluation, source=self._source
        )

    def unscored(self, given: Iterable[Any], temperature: float, context: int | None) -> list[Task]:
        """Check prompts that are in no data set, and build a task for one completion of each."""
        llm = self._llm.model_copy(update={"skip_long_prompts": True, "max_prompt_tokens": None})
        dataset = Dataset.of_prompts(_listed(given), Keys(llm.prompt_key, llm.answer_key))
        if not len(dataset):
            return []
        prompts = Prompts(dataset, self._chat, context, llm)
        if too_long := set(range(len(dataset))).difference(prompts.rows.tolist()):
            raise InputError(
                f"{dataset.where(min(too_long))} does not fit in {context} tokens with "
                f"llm.max_new_tokens={llm.max_new_tokens}; shorten it"
            )
        tasks = []
        for index in range(len(dataset)):
            key = (Stream.GENERATE, next(self._generated))
            payload = self.payload(prompts, index, 1, temperature, key)
            tasks.append(Task({"prompt": index}, replace(payload, is_scored=False)))
        return tasks


def demonstration_group(rows: Demonstrations, index: int, llm: LLMConfig) -> Group:
    """Build the group of one demonstration. No worker is needed for that."""
    trajectory = rows.trajectory(index)
    record = {
        "prompt": prompt_excerpt(rows.dataset[index][llm.prompt_key]),
        "completions": [valid_text(shorten(trajectory.last_text, _EXCERPT_CHARACTERS))],
        "finish_reasons": [trajectory.finish_reason],
        "lengths": [trajectory.length],
    }
    return Group(0, Outcome.GRADIENT, 0, [None], [trajectory], record)


def prompt_excerpt(prompt: str | list[Message]) -> str:
    text = prompt if isinstance(prompt, str) else shown(prompt[-1])
    return valid_text(shorten(text, _EXCERPT_CHARACTERS))


def _listed(prompts: Iterable[Any]) -> list[Any]:
    """A string, or the messages of one conversation, is one prompt."""
    listed = [prompts] if isinstance(prompts, str | dict) else list(prompts)
    is_conversation = listed and all(isinstance(item, dict) and "role" in item for item in listed)
    return [listed] if is_conversation else listed
