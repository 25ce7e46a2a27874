"""`stop_at`, and the evaluation of a Gymnasium run."""

import pytest

import tiny
from headrace import Config, InputError, Trainer
from headrace.analysis.report.reading import read_run
from headrace.config.metric_names import require_known_metrics
from headrace.config.root import changed
from headrace.evaluate import score

QUICK = ["gym.batch_size=64", "gym.epochs=1", "eval.every=2", "eval.episodes=3", "steps=6"]


def cartpole(*overrides):
    return Config.load("cartpole", [*QUICK, *overrides])


def fit(config, out):
    with Trainer(config, out, resume=True) as trainer:
        return trainer.fit(), trainer.stop_reason


def test_a_run_stops_at_its_threshold_and_goes_on_only_if_that_is_raised(tmp_path):
    for _ in range(2):
        metrics, reason = fit(cartpole("stop_at.env_steps=180"), tmp_path)
        assert (metrics["step"], metrics["eval/version"]) == (3, 3)
        assert reason == f"env_steps is {metrics['env_steps']}, which reaches stop_at (180)"
    assert read_run(tmp_path).status == "finished"
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-3"]
    metrics, reason = fit(cartpole("stop_at.env_steps=9000", "stop_at.policy/los=1"), tmp_path)
    assert (metrics["step"], reason) == (6, None)
    (warning,) = tiny.incidents(tmp_path, "no_such_metric")
    assert "policy/loss" in warning
    require_known_metrics(changed(cartpole(), {"stop_at": dict.fromkeys(metrics, 0)}))


def test_initial_weights_that_reach_it_are_saved_untrained(tmp_path):
    for _ in range(2):
        metrics, reason = fit(cartpole('stop_at."eval/reward_mean"=1'), tmp_path)
        assert reason
        assert [line["step"] for line in tiny.read_rows(tmp_path / "metrics.jsonl")] == [0]
    for source in (tmp_path, "cartpole"):
        assert score(source, QUICK)[1]["eval/reward_mean"] == metrics["eval/reward_mean"]


def test_only_evaluations_get_their_environment_arguments(tmp_path):
    with Trainer(
        cartpole("eval.every=0", "eval.env_config.max_episode_steps=4"), tmp_path
    ) as trainer:
        assert trainer.fit()["episode/length_mean"] > 4
        found = trainer.evaluate()
        assert [found[f"eval/reward_mean{end}"] for end in ("", "_low", "_high")] == [4, 4, 4]
        with pytest.raises(InputError, match="load_policy"):
            trainer.generate(["a"])


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["stop_at.eval/rewrd_mean=1"], "closest names are eval/reward_mean"),
        (["checkpoint.best_metric=eval/accuracy"], "no metric eval/accuracy"),
        (["checkpoint.best_metric=reward/mean"], "begins with eval/"),
        (["stop_at.eval/reward_mean=1", "eval.every=0"], "set eval.every"),
        (["stop_at={eval/reward_mean=1}"], "stop_at.eval/reward_mean=475"),
        (["eval.env_config.gravity=1"], "with eval.env_config, .*gravity"),
        (["gym.env=FrozenLake-v1", "eval.env_config.map_name=8x8"], "not built for"),
    ],
)
def test_a_wrong_setting_is_refused_before_the_run(tmp_path, overrides, said):
    with pytest.raises(InputError, match=said):
        Trainer(cartpole(*overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()
