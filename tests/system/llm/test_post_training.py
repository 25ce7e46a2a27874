"""Mixes, SFT and distillation on real actors, and through the command."""

import json
import subprocess
from collections import Counter

import pytest
from typer.testing import CliRunner

import tiny
from fake_driver import eventually
from headrace import Trainer
from headrace.cli import app
from headrace.config.root import to_toml


def test_a_mix_that_is_killed_twice_ends_each_row_once_an_epoch(config, data, tmp_path):
    small = tiny.write_rows(tmp_path / "b.jsonl", [{"q": f"{n}?"} for n in range(3)])
    mix = [{"name": "a", "source": data, "weight": 3}]
    mix += [{"name": "b", "source": small, "prompt_key": "q"}]
    settings = config(steps=100, llm={"data": mix}, learner={"lr": 0}, checkpoint={"every": 3})
    command, log = [*tiny.command(tmp_path, settings), "--resume"], tmp_path / "run/metrics.jsonl"
    for steps in (8, 20):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
            eventually(lambda n=steps: log.exists() and log.read_text().count("\n") >= n, 120)
            run.kill()
    assert (
        "resuming after step"
        in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )
    groups = tiny.read_rows(tmp_path / "run/groups.jsonl")
    ended = Counter((group["source"], group["epoch"], group["row"]) for group in groups)
    expected = [("a", epoch, row) for epoch in range(30) for row in range(10)]
    expected += [("b", epoch, row) for epoch in range(33) for row in range(3)]
    assert {key: ended.pop(key) for key in expected} == dict.fromkeys(expected, 1)
    assert [(source, epoch) for source, epoch, _ in ended.elements()] == [("b", 33)]


def losses(metrics):
    return [line[name] for line in metrics for name in ("policy/loss", "eval/loss") if name in line]


def test_two_learners_give_the_losses_of_one_in_sft(config, data, tmp_path):
    llm = {"algorithm": "sft", "completion_key": "answer", "reward": [], "micro_batch_tokens": 16}
    runs = [
        config(llm=llm, learner={"workers": workers}, eval={"every": 2, "holdout": 0.3})
        for workers in (0, 2)
    ]
    one, two = (tiny.fit(run, tmp_path / str(n))[0] for n, run in enumerate(runs))
    assert losses(two) == pytest.approx(losses(one), rel=1e-3)
    assert len(losses(one)) == 7


def test_a_teacher_scores_alike_wherever_it_runs_and_its_death_is_survived(
    config, data, model_folder, tmp_path
):
    def distill(**settings):
        llm = {"algorithm": "distill", "teacher": model_folder("qwen3"), "reward": []}
        shared = {"eval": {"every": 2, "data": data}, "rollout": {"max_staleness": 0}}
        return config(llm=llm | {"group_size": 1}, checkpoint={"every": 1}, **shared | settings)

    expected = pytest.approx(losses(tiny.fit(distill(), tmp_path / "shared")[0]), rel=1e-3)
    assert losses(tiny.fit(distill(learner={"workers": 2}), tmp_path / "sharded")[0]) == expected
    with Trainer(distill(teacher={"workers": 1}), out := tmp_path / "own") as trainer:
        trainer.step()
        tiny.actor_named(out, "teacher-0").kill()
        assert trainer.fit()["restarts"] == 1
    assert losses(tiny.read_rows(out / "metrics.jsonl")) == expected


def test_probe_tries_each_source_a_teacher_and_demonstrations(config, data, model_folder, tmp_path):
    def probe(**llm):
        (tmp_path / "run.toml").write_text(to_toml(config(llm=llm)))
        result = CliRunner().invoke(
            app, ["probe", str(tmp_path / "run.toml"), "--json"], catch_exceptions=False
        )
        return json.loads(result.stdout)

    mix = [
        {"name": "a", "source": data},
        {"name": "b", "source": data, "reward": tiny.reward("zero")},
    ]
    mixed = probe(data=mix)
    (hard,) = [finding for finding in mixed["findings"] if finding["kind"] == "too_hard"]
    assert hard["message"].startswith("in the source b,")
    assert mixed["sources"]["a"]["groups_with_gradient"]["mean"] > 0.5

    own = probe(algorithm="distill", teacher=model_folder(), reward=[], group_size=1)
    assert [finding["kind"] for finding in own["findings"]] == ["too_easy"]
    shown = probe(algorithm="sft", completion_key="answer")
    assert shown["conversation"]["text"].endswith("</s>]]]")
    assert (shown["epochs"], shown["worth_it"]) == (1.6, True)
