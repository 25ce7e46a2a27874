"""Reward functions that were written for TRL."""

import math

import numpy as np
import pytest
import torch

from headrace import InputError
from headrace.llm.rewards.loading import RewardPlan, Rewards, Sample, Scoring
from scoring import sample


def totals(*functions, text="ab"):
    plan = RewardPlan(dict(zip("ab", functions, strict=False)), fields={"prompt", "answer"})
    rewards, samples = Rewards(plan), [sample(text, prompt="?", answer=n) for n in (1, 2)]
    alone, together = (rewards(Scoring(samples, together=flag)) for flag in (False, True))
    return [plan.total(first | second) for first, second in zip(alone, together, strict=True)]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda v: [*np.float32(v)]])
def test_nan_means_that_the_reward_does_not_apply(kind):
    assert totals(lambda completions: kind([math.nan, 2]), lambda completion, row: 1) == [1, 3]


@pytest.mark.parametrize(
    "function",
    [
        lambda answer, completion_ids, **kwargs: answer,
        lambda answer, prompts, **kwargs: answer,
        lambda answer, **kwargs: answer,
        lambda *, answer, **kwargs: answer,
        lambda **kwargs: kwargs["answer"],
        lambda text, example, **kwargs: example["answer"],
        lambda answer, row, **kwargs: row["answer"],
        lambda text, example, token_ids, prompts=None, **kwargs: example["answer"],
        lambda *args, **kwargs: args[1]["answer"],
    ],
)
def test_the_style_is_known_whatever_the_order_of_the_parameters(function):
    assert totals(function) == [1, 2]


def test_a_signature_of_neither_style_is_refused():
    with pytest.raises(InputError, match=r"should take \(completion, row\)"):
        totals(lambda source, solution, truth, **kwargs: 1)


def test_a_row_without_a_prompt_gives_the_agents_own_messages():
    prompt, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": "ab"}
    seen = []
    plan = RewardPlan({"a": lambda prompts, completions: seen.extend(prompts + completions) or [1]})
    Rewards(plan)(Scoring([Sample("ab", {}, [prompt, reply], "stop", [])], together=True))
    assert seen == [[prompt], [reply]]
