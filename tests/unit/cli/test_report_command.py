"""What `headrace report` prints, and where it writes."""

import json

import pytest
from typer.testing import CliRunner

from headrace import InputError
from headrace.cli import app
from report_runs import stored_run

TRUNCATED = [
    {"step": step, "reward/mean": 0, "completion/truncation_rate": 1} for step in range(1, 60)
]


def report(*arguments):
    done = CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_several_runs_are_each_given_as_one_is_and_keep_their_own_pages(tmp_path):
    a, b = stored_run(tmp_path / "a", []), stored_run(tmp_path / "b", TRUNCATED, seed=1)
    alone = json.loads(report(b, "--json"))
    assert list(alone) == ["bottleneck", "evidence", "advice", "warnings", "learning", "findings"]
    assert alone["warnings"][0].endswith(f"; {alone['findings'][0]['fix']}")
    page = (b / "report.html").read_bytes()

    together = json.loads(report(b, a, b / ".." / "a", "--json"))
    assert [run["path"] for run in together["runs"]] == [str(b), str(a)]
    assert together["runs"][0] == {"path": str(b)} | alone
    assert together["settings"] == {"seed": [1, 0]}
    assert together["findings"] == [found | {"run": str(b)} for found in alone["findings"]]
    assert str(b / "comparison.html") in report(b, a)
    assert (b / "report.html").read_bytes() == page


def test_out_writes_nothing_in_the_run_directory(tmp_path):
    run, out = stored_run(tmp_path / "run"), tmp_path / "new/page.html"
    files = set(run.iterdir())
    assert report(run, "--out", out).endswith(f"report  {out}\n")
    assert out.stat().st_size
    assert set(run.iterdir()) == files


@pytest.mark.parametrize(
    ("out", "message"),
    [("run", "not a file"), ("run/metrics.jsonl", "must end in .html"), ("x" * 300, "too long")],
)
def test_an_out_that_cannot_take_the_page_is_refused(tmp_path, out, message):
    run = stored_run(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        report(run, "--json", "--out", tmp_path / out)
