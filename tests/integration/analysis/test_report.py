"""The report of a real run, without a browser."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import tiny
from headrace import InputError, Trainer
from headrace.analysis.report.page import write_page
from headrace.analysis.report.reading import read_run
from headrace.diagnose.failure import Cause, Failure
from report_runs import page_data


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_folder, data):
    out = tmp_path_factory.mktemp("finished")
    settings = tiny.make_config(model_folder(), data, eval={"every": 2, "data": data})
    with Trainer(settings, out) as trainer:
        trainer.step()
        assert read_run(out).status == "running"
        trainer.fit()
    return out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_finished_run_is_read_with_its_curves_and_each_roles_time(finished):
    run = read_run(finished)
    assert (run.status, run.steps, run.planned_steps) == ("finished", 4, 4)
    assert run.curves.by_metric["reward/mean"].steps == [1, 2, 3, 4]
    assert run.curves.by_metric["eval/reward_mean"].steps == [0, 2, 4]
    assert set(run.usage) == {"learner", "rollout-0"}


def test_the_answers_that_a_run_saved_are_paired(finished):
    answers = page_data(finished / "report.html")["answers"]
    rows = tiny.read_rows(finished / "evals/step-4.jsonl")
    assert (answers["steps"], answers["unpaired"]) == ([0, 4], 0)
    shown = [row for each in answers["filters"] for row in each["rows"]]
    assert {row["row"]: row["answers"][1]["text"] for row in shown} == {
        str(row["row"]): row["completions"][0] for row in rows
    }


def test_torn_files_are_read_and_untrusted_text_is_escaped(run):
    hostile = "</script><img src=x>"
    groups = tiny.read_rows(run / "groups.jsonl")
    groups[0]["completions"][0] = hostile
    tiny.write_rows(run / "groups.jsonl", groups)
    failure = Failure("exception", "rollout-0 died", cause=Cause("ValueError", hostile))
    (run / "failure.json").write_text(failure.to_json())
    for path in run.glob("*.jsonl"):
        path.write_bytes(path.read_bytes()[:-20])

    html = write_page(read_run(run)).read_text("utf-8")
    assert hostile not in html
    assert html.index('id="failure"') < html.index('id="learning"') < html.index('id="verdict"')
    data = page_data(run / "report.html")
    assert data["groups"][0]["completions"][0]["text"] == hostile


def test_the_command_prints_the_verdict_and_writes_a_trace_whose_spans_never_overlap(run):
    command = [Path(sys.executable).with_name("headrace"), "report", run, "--json"]
    verdict = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert verdict["bottleneck"] == read_run(run).verdict.bottleneck
    assert verdict["evidence"] == read_run(run).verdict.evidence
    assert "learner" in verdict["evidence"]

    tracks = defaultdict(list)
    for event in json.loads((run / "trace.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]] += [event["ts"], event["ts"] + event["dur"]]
    assert len({pid for pid, _ in tracks}) == 2
    assert all(times == sorted(times) for times in tracks.values())


def test_bad_input_that_shows_during_a_run_is_its_failure(config, tmp_path):
    def loss(tokens):
        return tokens.logprobs[:3]  # enough for the check before the run

    with pytest.raises(InputError, match=r"llm\.loss"):
        Trainer(config(llm={"loss": loss}), tmp_path).fit()
    run = read_run(tmp_path)
    assert (run.status, run.failure.kind) == ("failed", "input")
