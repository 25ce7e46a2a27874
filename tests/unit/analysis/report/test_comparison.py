"""Comparing several runs."""

from headrace.analysis.report.comparison import Comparison
from headrace.analysis.report.page import write_comparison
from headrace.analysis.report.reading import read_run
from report_runs import by_title, page_data, stored_run


def compare(*folders):
    return Comparison(list(map(read_run, folders)))


def labels(comparison):
    return [group.label for group in comparison.groups]


def rewards(*values):
    return [{"step": step, "reward/mean": value} for step, value in enumerate(values, 1)]


def test_seeds_share_a_band_despite_their_folders_and_defaults_that_were_not_written(tmp_path):
    newer = {"dir": "/checkpoints/b", "every_minutes": 0.0}
    comparison = compare(
        stored_run(tmp_path / "a", rewards(0, 1, 5)),
        stored_run(tmp_path / "fast", rewards(7), seed=2, learner={"lr": 0.1}),
        stored_run(tmp_path / "b", rewards(2, 2), seed=1, checkpoint=newer),
    )
    assert comparison.settings == {"seed": [0, 2, 1], "learner.lr": [1e-6, 0.1, 1e-6]}
    (workload,) = page_data(write_comparison(comparison))["workloads"]
    band, alone = by_title(workload["charts"])["Reward, training"]["lines"]
    assert (band["label"], band["y"], band["seeds"]) == ("a, b", [1, 1.5, 5], [2, 2, 1])
    assert (band["low"], band["high"]) == ([0, 1, 5], [2, 2, 5])
    assert (alone["label"], alone["y"], alone.get("spread")) == ("fast", [7], None)


def test_seeds_whose_curves_were_binned_differently_are_aligned_and_keep_a_spike(tmp_path):
    def metrics(steps):
        return [
            {"step": at, "reward/mean": at, "policy/grad_norm": 9 if at == 77 else 1}
            for at in range(1, steps + 1)
        ]

    short, long = stored_run(tmp_path / "a", metrics(512)), tmp_path / "b"
    comparison = compare(short, stored_run(long, metrics(2048), seed=1))
    charts = by_title(page_data(write_comparison(comparison))["workloads"][0]["charts"])
    (line,) = charts["Reward, training"]["lines"]
    assert line["low"] == line["high"]
    assert line["seeds"] == [2 if step <= 512 else 1 for step in line["x"]]
    assert max(charts["Gradient norm"]["lines"][0]["high"]) == 9


def test_runs_with_one_name_and_one_seed_stay_apart(tmp_path):
    comparison = compare(*(stored_run(tmp_path / name) for name in ("old/run", "new/run", "x")))
    assert labels(comparison) == ["old/run", "new/run", "x"]
    assert "no setting differs" in str(comparison)


def test_a_run_whose_settings_are_unreadable_is_never_banded(tmp_path):
    folders = [stored_run(tmp_path / name, seed=seed) for seed, name in enumerate("abc")]
    (folders[0] / "config.toml").write_text("seed = ")
    comparison = compare(*folders)
    assert (labels(comparison), comparison.settings) == (["a", "b, c"], {"seed": [None, 1, 2]})
    assert "a has no readable config.toml" in str(comparison)


def test_each_workload_has_its_own_charts_and_settings(tmp_path):
    comparison = compare(stored_run(tmp_path / "a"), stored_run(tmp_path / "b", like="gym"))
    own = [name for name in comparison.settings if name.startswith(("llm.", "gym."))]
    assert own == ["llm.model", "gym.env"]
    workloads = page_data(write_comparison(comparison))["workloads"]
    assert [[entry["label"] for entry in each["legend"]] for each in workloads] == [["a"], ["b"]]


def test_a_secret_that_an_older_release_stored_is_hidden(tmp_path):
    secret = "hunter2-correct-horse"
    comparison = compare(
        stored_run(tmp_path / "a", llm={"env_config": {"api_key": secret}}),
        stored_run(tmp_path / "b"),
    )
    assert list(comparison.settings) == ["llm.env_config.api_key"]
    assert secret not in write_comparison(comparison).read_text("utf-8") + str(comparison)
