"""The settings of a mix, and rows that are given in Python."""

import pytest

from headrace import Config, InputError
from headrace.config.root import resolved, to_toml, user_code

MIX = """
[llm]
model = "owner/model"
reward = ["last_number", "format"]
reward_weights = [1, 0.1]
data = [
  { name = "math", source = "math.parquet", weight = 3, answer_key = "a.bigSecretLookingKey9" },
  { Name = "sql", source = ["a/*.csv", "b.csv"], reward = "rewards.py:sql" },
  { name = "web", source = "web.jsonl", agent = "agent.py:run", reward = [] },
]
"""


def load(folder, text=MIX, *overrides):
    (folder / "run.toml").write_text(text)
    return Config.load(folder / "run.toml", overrides)


def test_a_source_takes_what_it_does_not_set_and_its_paths_are_the_files(tmp_path):
    config = load(tmp_path)
    math, sql, web = config.llm.sources.values()
    assert (math.rewards, math.reward_weights) == (["last_number", "format"], [1, 0.1])
    assert (sql.rewards, sql.reward_weights) == ([f"{tmp_path}/rewards.py:sql"], [])
    assert sql.data == [f"{tmp_path}/a/*.csv", f"{tmp_path}/b.csv"]
    assert (web.rewards, web.max_turns, math.max_turns) == ([], 64, 8)
    assert {f"{tmp_path}/rewards.py:sql", f"{tmp_path}/agent.py:run"} <= set(user_code(config))


def test_a_mix_is_saved_and_read_back_whole(tmp_path):
    config = resolved(load(tmp_path))
    assert dict(load(tmp_path, to_toml(config)).llm) == dict(config.llm)


def test_a_sources_secret_is_not_saved(monkeypatch):
    monkeypatch.setenv("DB", "hunter2hunter2")
    arguments = {"password": "open-sesame-123", "dsn": "env-var:DB"}
    source = {"name": "a", "source": "a.csv", "env": "e.py:E", "env_config": arguments}
    config = resolved(Config(llm={"model": "m", "data": [source]}))
    assert config.llm.sources["a"].env_config["dsn"] == "hunter2hunter2"
    for text in (to_toml(config), repr(config)):
        assert "open-sesame" not in text
        assert "hunter2" not in text


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ('[{name="a", source="a", wieght=2}]', "source 1, unknown setting wieght; did you mean w"),
        ('[{name="a", source="a", weight=0}]', "source 1, weight should be greater"),
        ('[{name="a", source="a"}, {name="a", source="b"}]', "two sources are named a"),
        ('[{name="a/b", source="a"}]', "cannot name a source"),
        ('[{source="a"}]', "source 1, name is required"),
        ('[{name="a", path="a"}]', "needs a name and a source"),
        ('[{name="a", source="a"}, "b.csv"]', "source 2 should be a table"),
        ('[{name="a", source="a", reward=[]}]', "in the source a, reward is required"),
        ('{a="a.csv"}', "list the sources of a mix"),
    ],
)
def test_a_wrong_mix_is_refused(tmp_path, data, said):
    with pytest.raises(InputError, match=said):
        load(tmp_path, MIX, f"llm.data={data}")


def test_a_held_out_set_needs_a_source_or_the_runs_own_reward():
    data = [{"name": name, "source": "a.csv", "reward": "math"} for name in "ab"]
    with pytest.raises(InputError, match="name it after the source"):
        Config(llm={"model": "m", "data": data}, eval={"data": "dev.csv"})
    config = Config(llm={"model": "m", "data": data}, eval={"data": {"b": "dev.csv"}})
    assert config.held_out_sources == {"b": "b"}


def test_rows_are_neither_read_as_settings_nor_saved():
    rows = [{"name": "x", "source": "env-var:UNSET", "prompt": "y" * 1000}] * 200_000
    for config in (
        Config(llm={"model": "m", "data": rows, "reward": "math"}, eval={"data": {"dev": rows}}),
        Config.load("arithmetic", {"llm.data": rows, "eval.data": rows}),
    ):
        assert resolved(config).llm.data.table is rows
        assert to_toml(config).count('"python-object:builtins.list"') == 2


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["llm.algorithm=distill"], "needs a teacher"),
        (["llm.teacher=owner/big"], "no effect until algorithm is distill"),
        (["teacher.workers=1"], "no effect without llm.teacher"),
        (["llm.algorithm=distill", "llm.teacher=a/b", "llm.loss=gspo"], "set loss to ppo"),
        (["eval.holdout=0.1"], "data or holdout, not both"),
    ],
)
def test_settings_that_do_not_fit_the_algorithm_are_refused(overrides, said):
    with pytest.raises(InputError, match=said):
        Config.load("arithmetic", overrides)


@pytest.mark.parametrize(
    ("shared", "own", "rewards"),
    [
        ({}, {}, ["reasoning_gym"]),
        ({"reward": "last_number"}, {}, ["last_number"]),
        ({"algorithm": "sft"}, {"reward": []}, []),
    ],
)
def test_reasoning_gym_brings_its_reward_only_to_a_source_with_none(shared, own, rewards):
    source = {"name": "a", "source": "reasoning-gym:chain_sum"} | own
    assert (
        Config(llm={"model": "a/b", "data": [source]} | shared).llm.sources["a"].rewards == rewards
    )


def test_sources_may_differ_only_in_the_arguments_of_a_shared_server():
    data = [{"name": name, "env_config": {"level": name}} for name in "ab"]
    llm = Config(llm={"model": "a/b", "env": "openenv:http://127.0.0.1:1", "data": data}).llm
    assert [source.env_config["level"] for source in llm.sources.values()] == ["a", "b"]


def test_a_list_of_tables_is_refused_by_name():
    import pandas as pd

    with pytest.raises(InputError, match="should name a file or a data set"):
        Config(llm={"model": "a/b", "reward": "math", "data": [pd.DataFrame({"a": [1, 2]})] * 2})
