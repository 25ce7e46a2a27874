"""The rows of a run with an agent, which builds its own prompts from them."""

import json

from headrace.diagnose.failure import shorten
from headrace.llm.data.fields import field_of
from headrace.llm.data.selection import Selection
from headrace.llm.limits import LONGEST_EXCERPT, valid_text
from headrace.llm.types import Row


class AgentRows(Selection):
    """Takes the place of `Prompts`. No row is skipped, since the endpoint measures each request."""


def stand_in_prompt(row: Row, prompt_key: str) -> str:
    """What the logs show as the prompt of an episode whose agent has sent none."""
    prompt = field_of(row, prompt_key)
    text = prompt if isinstance(prompt, str) else json.dumps(row, ensure_ascii=False, default=str)
    return valid_text(shorten(text, LONGEST_EXCERPT))
