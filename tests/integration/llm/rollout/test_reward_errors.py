"""What `llm.on_reward_error` gives a completion that could not be scored."""

import math

import pytest
from support.groups import in_turn, run_groups

from headrace import InputError, RunError
from headrace.core.schedule import Outcome
from headrace.llm.metrics import reward_metrics

CRASH = ValueError("bad SQL")


@pytest.mark.parametrize(
    ("setting", "results", "outcome", "advantages"),
    [
        ("skip", [4, 1, CRASH], Outcome.GRADIENT, [1.5, -1.5, None]),
        ("lowest", [4, 1, CRASH], Outcome.GRADIENT, [2, -1, -1]),
        (-2, [4, 1, math.nan], Outcome.GRADIENT, [3, 0, -3]),
        ("skip", [3, CRASH, CRASH], Outcome.FAILED, [None] * 3),
        ("lowest", [3, CRASH, CRASH], Outcome.ZERO_VARIANCE, [0, 0, 0]),
        (0, [3, CRASH, CRASH], Outcome.GRADIENT, [2, -1, -1]),
    ],
)
def test_it_changes_training_but_not_what_is_logged(config, setting, results, outcome, advantages):
    llm = {"on_reward_error": setting, "advantage": "dr_grpo", "group_size": 3}
    _, (group,) = run_groups(config, reward=in_turn(*results), **llm)
    assert (group.outcome, [t.advantage for t in group.payload]) == (outcome, advantages)
    scored = [result for result in results if isinstance(result, int)]
    assert group.rewards == scored + [None] * (3 - len(scored))
    metrics = reward_metrics([group], "reward/", "rewards/")
    assert metrics["reward/failed"] == 3 - len(scored)
    assert metrics["reward/mean"] == sum(scored) / len(scored)


@pytest.mark.parametrize("setting", ["lowest", -1])
def test_a_reward_that_always_fails_still_ends_the_run(config, setting):
    workload, (group,) = run_groups(config, reward=in_turn(CRASH), on_reward_error=setting)
    with pytest.raises(RunError, match=r"(?s)the reward failed for .*bad SQL"):
        list(map(workload.check, [group] * 8))


def test_a_run_without_a_gradient_blames_the_errors_and_not_easy_rows(config):
    llm = {"on_reward_error": "lowest", "no_gradient_steps": 1}
    workload, (group,) = run_groups(config, reward=in_turn(1, CRASH, CRASH, CRASH), **llm)
    with pytest.raises(RunError, match=r"(?s)bad SQL.*fix the reward"):
        list(map(workload.check, [group] * 8))


@pytest.mark.parametrize("setting", ["zero", math.inf, 1e16, [0]])
def test_any_other_setting_is_refused(config, setting):
    with pytest.raises(InputError, match=r"on_reward_error.*(lowest or a number|the limit)"):
        run_groups(config, on_reward_error=setting)
