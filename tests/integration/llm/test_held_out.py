"""Evaluations of a language model in a run: accuracy, saved answers and named sets."""

from statistics import fmean

import pytest

import tiny
from headrace import RunError, Trainer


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
