"""Reading a run directory in bounded memory."""

import json

import pytest

from headrace import InputError
from headrace.analysis.report.reading import read_run


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a run"):
        read_run(tmp_path)


def test_a_rare_note_is_not_crowded_out(tmp_path):
    names = ["reward_failed"] * 500 + ["restart"] + ["reward_failed"] * 500
    note = {"type": "incident", "role": "driver"}
    rows = [note | {"name": name, "message": name, "time": at} for at, name in enumerate(names)]
    (tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = read_run(tmp_path)
    assert "restart" in [incident["message"] for incident in run.incidents]
    assert len(run.incidents) < 20 < run.incident_count == 1001
