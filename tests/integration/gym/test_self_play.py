"""Self-play on PettingZoo games, in this process."""

import pettingzoo
import pytest

import toy_envs
import toy_games
from headrace import Config, InputError, Trainer, load_policy
from headrace.analysis.report.reading import read_run
from headrace.evaluate import score
from toy_runs import fit, settings_for, train

HIGH_CARD = f"{toy_games.__file__}:HighCard"


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_a_parallel_game_is_learnt_and_judged_against_each_opponent(tmp_path, recurrent):
    settings = settings_for(8, env=HIGH_CARD, recurrent=recurrent, evaluation={"episodes": 100})
    metrics, checkpoint = train(settings, tmp_path / "trained")
    assert metrics["eval/win_rate"] > 0.75
    assert metrics["eval/win_rate"] + metrics["eval/draw_rate"] == pytest.approx(1, abs=0.03)
    assert 0 < metrics["episode/win_rate"] < 0.75
    assert read_run(tmp_path / "trained").learning.state == "learning"
    assert score(checkpoint, ["eval.opponent=self"])[1]["eval/draw_rate"] > 0.8

    untrained = train(settings_for(1, 0, env=HIGH_CARD, hidden=[4]), tmp_path / "untrained")[1]
    against = [f"eval.opponent={checkpoint}", "eval.episodes=100", "eval.deterministic=false"]
    assert score(untrained, against)[1]["eval/loss_rate"] > 0.7


def test_tic_tac_toe_improves_and_its_policy_plays_pettingzoos_own_game(tmp_path):
    from pettingzoo.classic.tictactoe.tictactoe import env

    changes = ["steps=8", "gym.batch_size=1024", "eval.episodes=200", "checks.skip=env"]
    metrics, checkpoint = train(Config.load("tictactoe", changes), tmp_path)
    assert metrics["eval/win_rate"] > 0.65  # a random player wins 44%
    policy, game, moves = load_policy(checkpoint), env(), 0
    game.reset()
    for _ in game.agent_iter():
        observation, _, *ends, _ = game.last()
        game.step(None if any(ends) else policy.act(observation))
        moves += not any(ends)
    assert moves >= 5  # an illegal move would have ended it sooner, or as a truncation
    assert ends == [True, False]


def test_an_id_in_pettingzoos_registry(tmp_path):
    if not hasattr(pettingzoo, "make"):
        pytest.skip("this release has no registry")
    settings = settings_for(1, env="pettingzoo:classic/rps-v2", env_config={"max_cycles": 3})
    assert train(settings, tmp_path)[0]["eval/length_mean"] == 3


def test_the_pool_is_played_and_resumed(tmp_path):
    def opponents(trainer):
        return sorted(trainer._loop.workers.learners.workers[0]._role.role._past._versions)

    fit(settings_for(5, env=HIGH_CARD, past_versions=4), tmp_path)
    with Trainer(settings_for(6, env=HIGH_CARD, past_versions=4), tmp_path, resume=True) as trainer:
        assert opponents(trainer) == [0, 2, 4]
        assert trainer.call_envs("set_prize", 0) == [None] * 4
        trainer.step()
        assert opponents(trainer) == [0, 2, 4, 6]


def test_bad_input(tmp_path):
    other = train(settings_for(1, env=toy_envs.Counter), tmp_path / "other")[1]
    for changes, message in [
        ({"env_config": {"cards": (6, 7)}}, "'north' and 'south' have different spaces"),
        ({"evaluation": {"opponent": other}}, "plays another game"),
        ({"evaluation": {"opponent": "randm"}}, 'is not "random", "self" or a policy'),
        ({"env": "CartPole-v1", "evaluation": {"opponent": "self"}}, "is for PettingZoo games"),
    ]:
        with pytest.raises(InputError, match=message):
            train(settings_for(**{"env": HIGH_CARD} | changes), tmp_path / "run")
