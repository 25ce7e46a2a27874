"""Rewards with verl's signature, on rows in verl's layout."""

import pytest

from headrace.llm.rewards.loading import RewardPlan, Rewards, Sample, Scoring
from headrace.llm.types import RewardResult

ROW = {
    "data_source": "sums",
    "answer": "a worked solution",
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"index": 7},
}


def score(function, row=ROW, **plan):
    rewards, samples = (
        Rewards(RewardPlan({"r": function}, **plan)),
        [Sample("4", row, [], "stop", [])],
    )
    return (rewards(Scoring(samples))[0] | rewards(Scoring(samples, together=True))[0])["r"]


def test_the_four_arguments_arrive_by_name():
    seen = []

    def compute_score(solution_str, ground_truth, data_source, extra_info=None):
        seen.append((data_source, solution_str, ground_truth, extra_info))
        return 1

    score(compute_score)
    score(compute_score, {"gold": {"n": 5}}, answer_key="gold.n")
    assert seen == [("sums", "4", "4", {"index": 7}), (None, "4", 5, {})]


async def later(data_source, solution_str, ground_truth, **kwargs):
    return solution_str == ground_truth


@pytest.mark.parametrize(
    "function", [later, lambda solution_str, ground_truth, method="strict": method == "strict"]
)
def test_a_function_gets_only_what_it_takes(function):
    assert score(function) == RewardResult(1.0)


def test_acc_says_whether_the_answer_is_correct():
    result = score(lambda solution_str, ground_truth: {"score": -1, "acc": False, "pred": "x"})
    assert result == RewardResult(-1, correct=False, numbers={"acc": 0})


def test_a_row_without_a_ground_truth_names_the_setting():
    assert "llm.answer_key" in score(lambda solution_str, ground_truth: 1, {"a": 1}).message
