"""The charts of one run."""

from dataclasses import replace

import pytest

from headrace.analysis.learning.finding import Finding, LearningVerdict
from headrace.analysis.report.charts import charts_of_run
from headrace.analysis.report.curves import Curve
from headrace.analysis.report.reading import read_run
from report_runs import RELEASED, by_title, stored_run


def charts(folder, metrics):
    return by_title(charts_of_run(read_run(stored_run(folder / "run", metrics))))


def test_a_long_curve_stays_small_and_keeps_its_start_and_its_spike():
    curve = Curve()
    for step in range(100_001):
        curve.add(step, 9 if step == 31_415 else 1)
    assert 500 <= len(curve.steps) <= 1000
    assert (curve.steps[0], curve.steps[-1]) == (0, 100_000)
    (spike,) = (each for each in curve.bins(curve.width).values() if each.high == 9)
    assert spike.low == 1
    assert 0 <= spike.step - 31_415 < curve.width


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("llm", {"Accuracy", "Tokens in a completion", "Truncation"}, {"KL of an update"}),
        ("gym", {"Steps in an episode", "KL of an update"}, {"Accuracy", "Truncation"}),
    ],
)
def test_a_released_run_has_charts_of_only_what_it_recorded(name, present, absent):
    titles = set(by_title(charts_of_run(read_run(RELEASED / name))))
    assert titles >= present | {"Reward", "Entropy, in nats", "Gradient norm", "Clip fraction"}
    assert not titles & (absent | {"KL from the starting model"})


def test_each_set_has_its_interval_at_the_step_that_was_evaluated(tmp_path):
    dev = {"eval/dev/accuracy": 0.5, "eval/dev/accuracy_low": 0.4, "eval/dev/accuracy_high": 0.7}
    named_alike = {"eval/rewards/accuracy": 1, "eval/rewards/sql/accuracy": 2}
    drawn = charts(tmp_path, [{"step": 12, "eval/version": 10} | dev | named_alike])
    assert list(drawn) == ["Accuracy on dev", "rewards/accuracy", "rewards/sql/accuracy"]
    (line,) = drawn["Accuracy on dev"]["lines"]
    assert [line[key] for key in ("x", "y", "low", "high")] == [[10], [0.5], [0.4], [0.7]]


def test_a_rewards_many_numbers_do_not_crowd_out_another_reward(tmp_path):
    numbers = {f"rewards/sql/n{at}": at for at in range(100)}
    drawn = charts(tmp_path, [{"step": 1} | numbers | {"rewards/format": 1}])
    assert "rewards/format" in drawn
    assert len(drawn) == 13
    assert read_run(tmp_path / "run").curves.has_more_names


def test_a_spike_and_a_gradient_that_is_not_finite_survive_binning(tmp_path):
    norms = {700: 1e6, 1500: None}
    metrics = [
        {"step": at, "policy/grad_norm": norms.get(at, 1), "policy/skipped_updates": at // 2000}
        for at in range(1, 2500)
    ]
    chart = charts(tmp_path, metrics)["Gradient norm, on a log scale"]
    assert max(chart["lines"][0]["high"]) == 1e6
    nonfinite = [mark["step"] for mark in chart["marks"] if "not finite" in mark["label"]]
    assert nonfinite == [1500, 2000]


def test_the_step_where_a_finding_began_is_marked_with_its_number():
    findings = [Finding("too_hard", 0, "", ""), Finding("entropy_collapse", 2, "", "")]
    run = replace(read_run(RELEASED / "llm"), learning=LearningVerdict("problem", "", [], findings))
    (mark,) = by_title(charts_of_run(run))["Reward"]["marks"]
    assert (mark["step"], mark["symbol"], mark["label"]) == (2, "2", "entropy collapse")
