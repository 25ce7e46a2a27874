"""The learning verdict of a real run, while it trains and after it is resumed."""

import tiny
from headrace import Trainer
from headrace.analysis.report.reading import read_run


def sevens(completion, row):
    return {"score": completion.count("7") / 8, "correct": completion == row["answer"]}


def test_a_hack_is_announced_once_from_the_steps_before_and_after_a_resume(config, tmp_path, capfd):
    changes = {"llm": {"reward": sevens}, "rollout": {"reward_processes": 0}}
    settings = config(steps=22, learner={"lr": 1e-2}, **changes)
    with Trainer(settings, tmp_path) as trainer:
        for _ in range(17):
            trainer.step()
    assert not tiny.incidents(tmp_path, "learning_reward_hacking")
    with Trainer(settings, tmp_path, resume=True) as trainer:
        trainer.fit()
    (warning,) = tiny.incidents(tmp_path, "learning_reward_hacking")
    assert "since steps 1 to" in warning
    assert "77" in warning
    assert "learning is going wrong: reward hacking" in capfd.readouterr().err
    assert read_run(tmp_path).learning.findings[0].step < 17
