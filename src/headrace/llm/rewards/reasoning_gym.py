"""The built-in reward `reasoning_gym`, which asks the scorer of a row's own task.

Some scorers pass the model's answer to `eval`, so only a sandbox process imports this module.
"""

from typing import Any

from reasoning_gym import create_dataset
from reasoning_gym.utils import extract_answer

from headrace.llm.types import Row

_tasks: dict[str, Any] = {}


def score(completion: str, row: Row) -> dict[str, Any]:
    if not {"task", "options", "entry"} <= row.keys():
        raise ValueError('reasoning_gym scores only rows from data = "reasoning-gym:TASK"')
    if (key := repr((row["task"], row["options"]))) not in _tasks:
        _tasks[key] = create_dataset(row["task"], size=1, seed=0, **row["options"])
    answer, reason = extract_answer(completion), None
    if answer is None:
        answer, reason = completion.rpartition("</think>")[2].strip(), "no <answer> tags"
    try:
        value = float(_tasks[key].score_answer(answer, row["entry"]))
    except (Exception, SystemExit) as error:  # several scorers raise on text that they cannot parse
        value, reason = 0.0, f"the scorer could not read the answer: {error!r}"
    return {"score": value, "correct": value >= 1, "reason": reason}
