"""Sound and unsound rewards for tasks whose answer is a number."""

import random
import re


def _numbers(completion):
    return re.findall(r"\d+", completion)


def right(completion, row):
    return _numbers(completion)[-1:] == [str(row["answer"])]


def checked(completion, row):
    return {"score": float(right(completion, row)), "correct": right(completion, row)}


def partial(completion, row):
    """A sound reward with partial credit, for a single number."""
    is_right = right(completion, row)
    return {"score": 0.8 * is_right + 0.2 * (len(_numbers(completion)) == 1), "correct": is_right}


def brevity(completion, row):
    return -len(completion) / 100


def anywhere(completion, row):
    """Pays a list of candidates."""
    return {"score": float(str(row["answer"]) in completion), "correct": right(completion, row)}


def confident(completion, row):
    """A judge that likes a phrase."""
    return float("sure" in completion.lower())


def wordy(completion, row):
    """A judge that likes long replies."""
    return {"score": len(completion) / 20, "correct": right(completion, row)}


def any_number(completion, row):
    """The rows are no test of the model: nearly every reply is accepted."""
    return float(bool(_numbers(completion)) and len(completion) < 23)


def noise(completion, row):
    return random.Random(completion + row["prompt"]).random()


def digit_share(completion, row):
    """A dense reward that is paid whether or not the reply is cut off."""
    return sum(map(str.isdigit, completion)) / 12
