"""A run that began with answers which a new run would refuse."""

import pytest

import tiny
from headrace import InputError, Trainer
from headrace.llm import preflight


def test_it_still_resumes(config, tmp_path, monkeypatch):
    data = tiny.write_rows(tmp_path / "times.jsonl", [{"prompt": "when?", "answer": "10:30"}])
    llm = {"data": data, "reward": "last_number"}
    settings = config(steps=2, llm=llm, rollout={"reward_processes": 0})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(preflight, "ambiguous_number", lambda answer: False)
        with Trainer(settings, tmp_path / "run") as trainer:
            trainer.step()
    with Trainer(settings, tmp_path / "run", resume=True) as trainer:
        assert trainer.fit()["step"] == 2
    with pytest.raises(InputError, match="would misread '10:30'"):
        Trainer(settings, tmp_path / "new", resume=True)
