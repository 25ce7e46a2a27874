"""Runs against a judge that allows 5 requests a second, and fails one in ten."""

import pytest

import tiny
from mock_judge import KEY, MockJudge


@pytest.mark.parametrize(("workers", "limit"), [(0, {}), (2, {"per_second": 5})])
def test_a_run_loses_no_group_and_stores_no_key(config, tmp_path, monkeypatch, workers, limit):
    monkeypatch.setenv("JUDGE", KEY)
    with MockJudge(per_second=5, fail_every=10) as server:
        judge = server.settings | {"api_key": "env-var:JUDGE"}
        llm = {"reward": "judge", "judge": judge, "rate_limit": limit, "group_size": 4}
        settings = config(steps=1, llm=llm, rollout={"workers": workers})
        _, groups = tiny.fit(settings, out := tmp_path / "run")
    assert [len(g["rewards"]) - g["rewards"].count(None) for g in groups] == [4] * 4
    assert 500 in server.statuses
    assert limit or 429 in server.statuses
    assert not [f for f in out.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]
