"""Named held-out sets in the settings, and their overlap with the training data."""

import tomllib
from pathlib import Path

import pytest

from headrace import Config, InputError
from headrace.config.root import resolved, to_toml
from headrace.diagnose.redact import redact
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.overlap import overlaps
from headrace.llm.data.rows import Keys


def test_each_source_is_a_path_from_where_it_was_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HARD", hard := str(tmp_path / "hard-questions.jsonl"))
    file = tmp_path / "run.toml"
    file.write_text('[llm]\nmodel="m"\ndata="t"\nreward="exact"\n[eval.data]\nauth="auth.jsonl"')
    overrides = ["eval.data.hard=env-var:HARD", 'eval.data={ new = "new.csv" }']
    config = resolved(Config.load(file, overrides))
    sets = {"auth": str(tmp_path / "auth.jsonl"), "hard": hard, "new": str(Path.cwd() / "new.csv")}
    assert config.eval.data == sets
    assert tomllib.loads(to_toml(config))["eval"]["data"] == sets | {"hard": "env-var:HARD"}
    assert redact(hard) == hard


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("eval.data.rewards=a.jsonl", "another name"),
        ("eval.data.a/b=a.jsonl", "cannot name a set"),
        ("eval.data.dev=3", "dev should name a file"),
        ("eval.data=[]", "name each of several"),
        ("eval.data={}", "give one source"),
        ("eval.env_config.a=1", "without llm.env"),
    ],
)
def test_a_wrong_set_is_refused(override, said):
    with pytest.raises(InputError, match=said):
        Config.load("arithmetic", [override])


def test_prompts_overlap_whatever_their_case_spacing_and_form():
    def rows(*prompts):
        return Dataset.of_prompts(prompts, Keys("prompt", "answer"))

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    train = rows("why?", "What is 1 + 2?")
    (found,) = overlaps(train, [rows("What is 1 + 3?"), rows("b", " what  IS 1 + 2?\n", chat)])
    assert found.found.startswith("2 of 3 held-out prompts")
    assert found.found.endswith("index 1, which repeats the prompt at index 1")
