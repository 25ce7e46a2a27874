"""GRPO's advantages, against values worked by hand."""

import asyncio

import pytest

from headrace import InputError
from headrace.config.llm import LLMConfig
from headrace.llm.algorithms.grpo import GRPO, dr_grpo, grpo, load_advantage, overlong, rloo
from headrace.llm.algorithms.losses import load_loss
from headrace.llm.envs.server import PROCESS_LOST
from headrace.llm.types import Completion, Trajectory, Turn


def test_advantages():
    assert grpo([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert grpo([0.1 + 0.2, 0.3]) == grpo([0, 0]) == [0, 0]
    assert dr_grpo([1, 0, 0, 0]) == [0.75, -0.25, -0.25, -0.25]
    assert rloo([1, 0, 0, 0]) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])


def test_failed_and_truncated_trajectories():
    def advantages(rewards, **llm):
        group = [Trajectory(reward=reward) for reward in rewards]
        group[-1].finish_reason = "length"
        asyncio.run(GRPO(LLMConfig(model="m", data="d", reward="r", **llm)).score_group(group))
        return [trajectory.advantage for trajectory in group]

    half = pytest.approx(0.5**0.5, abs=1e-5)
    assert advantages([1, None, 0], mask_truncated=True) == [half, None, None]
    assert advantages([0, None, 0], truncation_penalty=0.5)[0] == half


def test_lowest_is_taken_after_penalties_and_spares_episodes_that_are_not_at_fault():
    turns = [Turn([1], Completion([2]))]
    group = [
        Trajectory(turns, reward=1),
        Trajectory(turns, reward=1, finish_reason="length"),
        Trajectory(turns),
        Trajectory(turns, scores={"env": PROCESS_LOST}),
        Trajectory(),
    ]
    llm = {"on_reward_error": "lowest", "advantage": "dr_grpo", "truncation_penalty": 3}
    asyncio.run(GRPO(LLMConfig(model="m", data="d", reward="r", **llm)).score_group(group))
    assert [trajectory.advantage for trajectory in group] == [2, -1, -1, None, None]


def test_the_soft_length_penalty_of_dapo():
    assert [overlong(n, 20, 4) for n in (1, 16, 17, 19, 20)] == [0, 0, 0.25, 0.75, 1]
    assert overlong(20, 20, 0) == 0


def test_a_users_own_functions_are_checked(tmp_path):
    (tmp_path / "own.py").write_text(
        "def summed(tokens): return tokens.logprobs.sum()\ndef short(rewards): return rewards[1:]\n"
    )
    with pytest.raises(InputError, match="a loss for each token"):
        load_loss(f"{tmp_path}/own.py:summed")
    with pytest.raises(InputError, match="a finite number for each"):
        load_advantage(f"{tmp_path}/own.py:short")
    with pytest.raises(InputError, match="did you mean gspo"):
        load_loss("GSPO")


@pytest.mark.parametrize(
    ("llm", "message"),
    [({"minibatches": 5}, "groups_per_step, 4"), ({"overlong_buffer": 9}, "max_new_tokens, 8")],
)
def test_too_many_minibatches_or_too_long_a_buffer_is_refused(config, llm, message):
    with pytest.raises(InputError, match=message):
        config(llm=llm)
