"""Evaluations of a language model in a run: accuracy, saved answers and named sets."""

from statistics import fmean

import pytest

import tiny
from headrace import InputError, RunError, Trainer
from headrace.config.metric_names import require_known_metrics
from headrace.config.root import changed
from headrace.evaluate import score


@pytest.fixture
def config(config):
    def make(rollout=None, **changes):
        return config(rollout={"reward_processes": 0} | (rollout or {}), **changes)

    return make


def rows(path, numbers, prompt="q{}"):
    return tiny.write_rows(path, [{"prompt": prompt.format(n), "n": n} for n in numbers])


def answers(run, step):
    return tiny.read_rows(run / f"evals/step-{step}.jsonl")


def even(completions, n, **_):
    return [None if each % 2 else 1.0 for each in n]


def odd_below_four(completions, n, **_):
    return [float(each < 4) if each % 2 else None for each in n]


def tidy(completion, row):
    return 1.0


def mostly_raises(completion, row):
    return 1.0 if row["n"] < 2 else row["missing"]


def says_otherwise(completion, row):
    return {"score": 1.0, "correct": row["n"] == 0, "reason": f"row {row['n']}"}


def improves(completions, n, trainer_state, **_):
    return [float(each <= trainer_state.global_step) for each in n]


@pytest.mark.parametrize(
    ("reward", "accuracy", "unscored"),
    [
        ([even, tidy], 0.5, 4),
        ([even, tidy, odd_below_four], 0.75, 0),
        (mostly_raises, 0.25, 6),
        ([tidy, says_otherwise], 0.125, 0),
    ],
)
def test_accuracy_counts_every_row(config, tmp_path, reward, accuracy, unscored):
    llm = {"reward": reward, "data": rows(tmp_path / "train.jsonl", [0, 1], "t{}")}
    held_out = {"every": 1, "data": rows(tmp_path / "dev.jsonl", range(8))}
    (first, _), _ = tiny.fit(config(steps=1, llm=llm, eval=held_out), tmp_path / "run")
    assert (first["eval/accuracy"], first["eval/unscored"]) == (accuracy, unscored)
    assert first["eval/accuracy_low"] < accuracy < first["eval/accuracy_high"]
    lines = answers(tmp_path / "run", 0)
    assert [(line["set"], line["row"]) for line in lines] == [("eval", n) for n in range(8)]
    assert fmean(line["correct"][0] for line in lines) == accuracy
    assert all(line["reasons"][0] for line in lines if not line["scored"][0])


def test_a_reward_that_scores_no_held_out_row_ends_the_run(config, tmp_path):
    held_out = {"every": 1, "data": rows(tmp_path / "dev.jsonl", [5, 6])}
    with pytest.raises(RunError, match="the reward failed"):
        tiny.fit(config(llm={"reward": mostly_raises}, eval=held_out), tmp_path / "run")


def test_a_skipped_prompt_is_wrong_and_each_named_set_has_its_metrics(config, tmp_path):
    long = [{"prompt": "a"}, {"prompt": "b" * 99}]
    sets = {
        "dev": rows(tmp_path / "d.jsonl", range(6)),
        "hard": tiny.write_rows(tmp_path / "h.jsonl", long),
    }
    llm = {"reward": tidy, "max_prompt_tokens": 30, "skip_long_prompts": True}
    settings = config(steps=1, llm=llm, eval={"every": 1, "data": sets, "samples": 2})
    (_, last), _ = tiny.fit(settings, tmp_path / "run")
    assert [last[f"eval/{s}accuracy"] for s in ("", "dev/", "hard/")] == [7 / 8, 1, 0.5]
    assert [last[f"eval/{s}paired_rows"] for s in ("", "dev/", "hard/")] == [8, 6, 2]
    assert last["eval/hard/unscored"] == 2
    skipped = answers(tmp_path / "run", 1)[-1]
    assert (skipped["set"], skipped["row"], skipped["correct"]) == ("hard", 1, [False, False])


def test_the_change_survives_a_resume_and_pairs_only_the_same_rows(config, tmp_path):
    def train(steps, numbers, **changes):
        held_out = {"every": 1, "data": rows(tmp_path / "dev.jsonl", numbers)} | changes
        settings = config(steps=steps, llm={"reward": improves}, eval=held_out)
        with Trainer(settings, run, resume=True) as trainer:
            return trainer.fit()

    run = tmp_path / "run"
    assert train(1, range(4))["eval/accuracy_change"] == 0.25
    assert "eval/accuracy_change" not in tiny.read_rows(run / "metrics.jsonl")[0]
    (run / "evals/step-7.jsonl").write_text("{}\n")  # of a step that was never saved
    last = train(2, [9, 2, 0])
    assert (last["eval/accuracy_change"], last["eval/paired_rows"]) == (0.5, 2)
    assert not (run / "evals/step-7.jsonl").exists()
    assert "eval/accuracy_change" not in train(3, range(4), pass_reward=0.0)
    assert tiny.incidents(run, "not_comparable")


def hacked(completions, n, trainer_state, **_):
    """The score rises at every step, while only step 1 is right."""
    step = trainer_state.global_step
    return [{"score": step + index, "correct": step == 1} for index in range(len(completions))]


def test_the_best_checkpoint_is_the_most_accurate_until_another_metric_is_named(config, tmp_path):
    def best(steps, **checkpoint):
        held_out = {"every": 1, "data": rows(tmp_path / "dev.jsonl", range(2))}
        settings = config(steps=steps, llm={"reward": hacked}, eval=held_out, checkpoint=checkpoint)
        with Trainer(settings, tmp_path / "run", resume=True) as trainer:
            metrics = trainer.fit()
            names = dict.fromkeys(metrics, 0)
            require_known_metrics(changed(settings, {"stop_at": names}))
            return trainer.best.name

    assert best(3, keep_best=True, keep=1) == "step-1"
    assert best(3, best_metric="eval/reward_mean") == "step-3"


def test_evaluate_and_generate_leave_training_as_it_was(config, model_folder, tmp_path):
    dev = rows(tmp_path / "dev.jsonl", range(4))
    settings = config(steps=2, rollout={"max_staleness": 0}, eval={"data": dev})
    expected, _ = tiny.fit(settings, tmp_path / "plain")
    with Trainer(settings, run := tmp_path / "run") as trainer:
        assert trainer.evaluate()["eval/version"] == 0
        first = [line["completions"][0] for line in answers(run, 0)]
        assert trainer.generate(["q0", [{"role": "user", "content": "q1"}]]) == first[:2]
        assert trainer.generate("q2") == first[2:3]
        assert trainer.generate([]) == []
        for bad, said in [(["a", "b" * 600], "index 1 does not fit"), ([""], "index 0.* empty")]:
            with pytest.raises(InputError, match=said):
                trainer.generate(bad)
        trainer.step()
        assert trainer.evaluate()["eval/paired_rows"] == 4
        trainer.fit()
    logged = tiny.read_rows(run / "metrics.jsonl")
    assert [line.keys() for line in logged] == [line.keys() for line in expected]
    weights = "checkpoints/step-2/model/model.safetensors"
    assert (run / weights).read_bytes() == (tmp_path / "plain" / weights).read_bytes()


class Level:
    def __init__(self, pay, bonus):
        self.reward = pay + bonus

    def reset(self, row):
        return None

    def step(self, message):
        return [], self.reward, True


def test_only_evaluations_get_their_environment_arguments(config, data, tmp_path, capsys):
    llm = {"reward": [], "env": Level, "env_config": {"pay": 1, "bonus": 2}}
    held_out = {"every": 1, "data": data, "env_config": {"pay": 5}}
    (_, last), _ = tiny.fit(config(steps=1, llm=llm, eval=held_out), tmp_path / "run")
    assert (last["reward/mean"], last["eval/reward_mean"]) == (3, 7)
    assert capsys.readouterr().err.count("10 of 10 held-out prompts are also in the training") == 1


def test_a_config_scores_as_its_step_0_and_a_checkpoint_as_its_step(config, tmp_path):
    held_out = {"every": 1, "data": {"dev": rows(tmp_path / "d.jsonl", range(5))}, "samples": 2}
    run, out = tmp_path / "run", tmp_path / "out"
    logged, _ = tiny.fit(config(steps=1, eval=held_out | {"pass_reward": 0.2}), run)
    for step, source in enumerate([run / "config.toml", run / "checkpoints/step-1"]):
        _, metrics = score(source, ["llm.data=gone.jsonl"], out)
        assert metrics == {name: logged[step][name] for name in logged[step] if name[:5] == "eval/"}
        assert answers(out, step) == answers(run, step)
    _, initial = score(run / "config.toml", [f"checkpoint.init_from={run}"])
    assert initial["eval/reward_mean"] == logged[1]["eval/reward_mean"]
    for folder, said in [(out, "already exists"), (run, "is a run")]:
        with pytest.raises(InputError, match=said):
            score(run, [], folder)
