import math
from types import MappingProxyType

import numpy as np
import pytest
import torch

from headrace.llm.rewards.results import as_result
from headrace.llm.types import RewardResult


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.5), RewardResult(0.5)),
        (MappingProxyType({"score": True}), RewardResult(1)),
        ({"score": torch.tensor(2), "correct": torch.tensor(True)}, RewardResult(2, True)),
        ({"score": 0, "correct": np.False_, "reason": ""}, RewardResult(0, False)),
        ({"score": 0, "correct": 1, "reason": OSError("no")}, RewardResult(0, True, "no")),
        ({"score": 0, "correct": None, "reason": None}, RewardResult(0)),
        ({"score": -1, "acc": False, "pred": "42"}, RewardResult(-1, numbers={"acc": 0})),
        ({"score": 1, "a": math.inf, "b": [1], "c": None, "d": {}, 7: 1, "": 1}, RewardResult(1)),
    ],
)
def test_what_a_reward_may_return(value, expected):
    result = as_result(value)
    assert result == expected
    assert type(result.correct) is type(expected.correct)


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"reward": 1}, """no "score"; add that to ['reward']"""),
        ({"score": math.nan}, '"score" of the reward is nan, not a finite number'),
        ({"score": None}, '"score" of the reward is None'),
        ({"score": "1"}, """"score" of the reward is '1'"""),
        ({"score": 1, "correct": "False"}, "'False', not True, False or None"),
        ({"score": 1, "correct": 0.5}, "0.5, not True, False or None"),
        ({"score": 1, "reason": Unprintable()}, "no text"),
    ],
)
def test_a_bad_dict_says_what_is_wrong(value, message):
    assert message in as_result(value).message
