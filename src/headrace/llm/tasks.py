"""Building the task that samples completions of one row."""

from dataclasses import dataclass
from enum import IntEnum

from headrace.config.llm import LLMConfig
from headrace.llm.data.prompts import Chat, Prompts
from headrace.llm.types import PromptTask, Request


class Stream(IntEnum):
    """The random streams that share the run's seed."""

    SHUFFLE = 0
    TRAIN = 1
    EVAL = 2


@dataclass(frozen=True)
class TaskBuilder:
    """What all the tasks of a run have in common."""

    llm: LLMConfig
    chat: Chat
    seed: int
    max_tokens: int
    """The most tokens that a prompt of the run's data and its completion have together."""

    def payload(
        self, prompts: Prompts, index: int, samples: int, temperature: float, key: tuple[int, int]
    ) -> PromptTask:
        """Build the task for one row. `key` selects its random stream under the run's seed."""
        llm, row, seed = self.llm, prompts.dataset[index], (self.seed, *map(int, key))
        (prompt,) = prompts.tokens([index])
        request = Request(
            prompt, samples, llm.max_new_tokens, temperature, seed, top_p=llm.top_p, top_k=llm.top_k
        )
        return PromptTask(request, row, self.chat.opening(row[llm.prompt_key]), self.max_tokens)
