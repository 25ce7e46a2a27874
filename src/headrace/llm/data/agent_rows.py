"""The rows of a run with an agent, which builds its own prompts from them."""

import json

import numpy as np

from headrace.diagnose.failure import shorten
from headrace.llm.data.dataset import Dataset
from headrace.llm.limits import LONGEST_EXCERPT, valid_text
from headrace.llm.types import Row


class AgentRows:
    """Takes the place of `Prompts`. No row is skipped, since the endpoint measures each request."""

    longest = 0

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.notes, self.rows = dataset, list(dataset.notes), np.arange(len(dataset))


def stand_in_prompt(row: Row, prompt_key: str) -> str:
    """What the logs show as the prompt of an episode whose agent has sent none."""
    prompt = row.get(prompt_key)
    text = prompt if isinstance(prompt, str) else json.dumps(row, ensure_ascii=False, default=str)
    return valid_text(shorten(text, LONGEST_EXCERPT))
