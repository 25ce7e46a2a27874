"""A PettingZoo game's turns as one agent's transitions, and the pool of past versions."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import api_test

import toy_games
from headrace.config.evaluation import EvalConfig
from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.envs.self_play import GameEnvs
from headrace.gym.ppo.past_versions import PastVersions
from headrace.gym.rollout.runner import EnvRunner
from headrace.gym.rollout.sampler import RandomSampler
from toy_envs import result_of


def runner_for(*arguments):
    """With the seed 0, the policy is "a" in the first game and "b" in the second."""
    games = [toy_games.Scripted(*arguments) for _ in range(2)]
    codec = SpaceCodec(games[0].observation_space("a"), games[0].action_space("a"), None)
    runner = EnvRunner(GameEnvs(codec, games, [RandomSampler(codec)]), RandomSampler(codec))
    runner.reset(0)
    return runner


@pytest.mark.filterwarnings("ignore")
def test_the_scripted_game_follows_pettingzoos_rules():
    turn_based = toy_games.Scripted()
    observed, acted = turn_based.observation_space("a"), turn_based.action_space("a")
    turn_based.observation_space, turn_based.action_space = lambda _: observed, lambda _: acted
    api_test(turn_based, 10)
    assert turn_based.turn > 0


@pytest.mark.parametrize("by_time_limit", [False, True])
def test_a_step_has_every_reward_until_the_agents_next_turn(by_time_limit):
    runner = runner_for("abba", by_time_limit)
    fragment = result_of(runner.collect(4, 1, False))
    assert fragment.observations[0][:, 0].tolist() == [0, 1, 3, 2]
    assert fragment.rewards.tolist() == [1 + 2 + 3, -1 - 2, 4, -3 - 4]
    ends = fragment.bootstrap if by_time_limit else fragment.terminated
    assert ends.tolist() == [[False, False], [True, True]]
    assert fragment.final_obs[0].tolist() == [[4], [4]] * by_time_limit
    won, lost = runner.pop_episodes()
    assert won == (10, 2, {"win_rate": 1, "draw_rate": 0, "loss_rate": 0, "info/is_a": 1})
    assert (lost.total, lost.numbers["loss_rate"]) == (-10, 1)


def test_a_game_that_ends_before_the_policys_turn_counts_and_is_not_trained_on():
    runner = runner_for("a")
    list(runner.evaluate(6, 0, EvalConfig()))
    assert sorted(episode[:2] for episode in runner.pop_episodes()) == [(-1, 0)] * 3 + [(1, 1)] * 3
    assert set(result_of(runner.collect(20, 1, False)).rewards) == {1}


class LastStanding(ParallelEnv):
    """One agent drops out at each step, and the last wins."""

    possible_agents = "a", "b", "c"

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        out = self.agents.pop(0)
        ends = {agent: agent == out for agent in actions}
        return dict.fromkeys(actions, 0), {out: float(not self.agents)}, ends, {}, {}


def test_an_agent_that_drops_out_early_has_lost_an_evaluations_game():
    codec = SpaceCodec(spaces.Discrete(1), spaces.Discrete(2), None)
    player = RandomSampler(codec)
    runner = EnvRunner(GameEnvs(codec, [LastStanding()], [player]), player)
    list(runner.evaluate(3, 0, EvalConfig()))
    found = [(episode.length, episode.numbers["loss_rate"]) for episode in runner.pop_episodes()]
    assert found == [(1, 1), (2, 1), (3, 0)]


def test_the_pool_is_spread_over_the_run_and_survives_a_resume(tmp_path):
    def drawn(pool):
        return [int(pool.opponent(draw)["opponent/weights"]) for draw in range(60)]

    pool, resumed = PastVersions(4, seed=0), PastVersions(4, seed=0)
    for version in range(30):
        pool.add(version, {"weights": torch.tensor(version)})
    assert np.unique(drawn(pool)).tolist() == [0, 8, 16, 24]
    pool.files()(tmp_path)
    resumed.load(tmp_path)
    assert drawn(resumed) == drawn(pool)
