"""Loading settings from recipes, files and overrides, and the errors for mistakes in them."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

from headrace import Config, InputError, workloads
from headrace.config.root import resolved, to_toml
from headrace.recipes import recipes

MINIMAL = '[llm]\nmodel = "org/name"\ndata = "train.jsonl"\nreward = "rewards.py:score"\n'


@pytest.fixture
def load(tmp_path):
    def read(extra="", *overrides, encoding="utf-8"):
        (tmp_path / "run.toml").write_text(MINIMAL + extra, encoding=encoding)
        return Config.load(tmp_path / "run.toml", overrides)

    return read


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_loads_and_survives_a_round_trip(name, tmp_path):
    config = Config.load(name, ["llm.data=rows.jsonl"] if name.startswith("gsm8k") else [])
    (tmp_path / "config.toml").write_text(to_toml(config))
    assert Config.load(tmp_path / "config.toml") == config


def test_paths_follow_the_file_and_overrides_follow_the_working_directory(load, tmp_path):
    config = load("", "eval.data=test.jsonl")
    assert config.llm.data == str(tmp_path / "train.jsonl")
    assert config.llm.reward == f"{tmp_path}/rewards.py:score"
    assert config.llm.model == "org/name"
    assert config.eval.data == str(Path.cwd() / "test.jsonl")
    (tmp_path / "org/name").mkdir(parents=True)
    assert load().llm.model == str(tmp_path / "org/name")


def test_an_override_is_toml_or_a_bare_string(load):
    llm = load(
        "chat_template_args = {a = 1}",
        "llm.temperature=0.5",
        "llm.system_prompt=Be brief: x=1",
        "llm.revision=1234567",
        "llm.stop=</answer>",
        "llm.chat_template_args.enable_thinking=false",
    ).llm
    assert (llm.temperature, llm.system_prompt, llm.revision) == (0.5, "Be brief: x=1", "1234567")
    assert llm.stop == ["</answer>"]
    assert llm.chat_template_args == {"a": 1, "enable_thinking": False}
    assert load("", 'llm.stop=["\\n", "END"]').llm.stop == ["\n", "END"]
    assert load("", "llm.system_prompt=[1]").llm.system_prompt == "[1]"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    assert load('system_prompt = "é"\r\n', encoding=encoding).llm.system_prompt == "é"


@pytest.mark.parametrize(
    ("extra", "override", "message"),
    [
        (
            "grup_size = 4",
            "",
            r"run.toml, line 5: unknown setting llm.grup_size; .* llm.group_size\?",
        ),
        ("[rolout]\nworkers = 1", "", r"line 5: unknown setting rolout; did you mean rollout\?"),
        ("lr = 1e-5", "", r"did you mean learner.lr\?"),
        ("steps = 3", "", r"did you mean steps\?"),
        ("", "rollout.max_stalenes=2", r"^rollout.max_stalenes=2: .* rollout.max_staleness\?"),
        ("", "workers=0", r"rollout.workers or learner.workers or teacher.workers or eval"),
        ("", "llm.engine_args.max_seqs=2", r"llm.engine_args.max_num_seqs\?"),
        (
            "group_size = 1",
            "",
            "line 5: llm.group_size: should be at least 2, since GRPO",
        ),
        ("", "steps=many", "steps should be a valid integer.*not 'many'"),
        ("", "steps=true", "steps: cannot be true"),
        ("", "learner.lr=nan", "learner.lr should be a finite number"),
        ("", "rollout=2", "rollout is a section"),
        ("", "steps", "write it as section.key=value"),
        ("", "eval.every=5", "eval.every needs eval.data"),
        ("temperature = ", "", "not valid TOML.*line 5|not valid TOML.*end of document"),
    ],
)
def test_a_mistake_gets_one_line(load, extra, override, message):
    with pytest.raises(InputError, match=message) as raised:
        load(extra, *filter(None, [override]))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("arithmatic", r"did you mean arithmetic\?"),
        ("absent.toml", "no such file: absent.toml"),
        ("gsm8k", "llm.data is required"),
    ],
)
def test_a_bad_source(source, message):
    with pytest.raises(InputError, match=message):
        Config.load(source)


def test_a_function_is_recorded_by_name_and_asked_for_again(tmp_path):
    config = resolved(Config(llm={"model": "org/name", "data": Path("a.jsonl"), "reward": len}))
    assert config.llm.reward is len
    assert tomllib.loads(to_toml(config))["llm"]["reward"] == "python-object:builtins.len"
    (tmp_path / "config.toml").write_text(to_toml(config))
    with pytest.raises(InputError, match=r"builtins\.len was a Python object"):
        Config.load(tmp_path / "config.toml")


def test_a_library_too_old_to_train_with_is_named(config, monkeypatch):
    monkeypatch.setattr(workloads, "version", {"torch": "2.10.0+cpu", "transformers": "4.57.1"}.get)
    with pytest.raises(InputError, match=r"needs transformers>=5\.0 \(found 4\.57\.1\)"):
        workloads.workload_of(config())


def test_an_environments_arguments_come_back_as_they_were(tmp_path):
    arguments = {
        "render_mode": None,
        "size": (3, 4),
        "prices": {1: 0.5, 2: None},
        "maps": [Path("a/b"), {"seed": None}],
    }
    config = Config(gym={"env": "A-v0", "env_config": arguments | {"count": np.int64(3)}})
    (tmp_path / "config.toml").write_text(to_toml(config))
    assert Config.load(tmp_path / "config.toml").gym.env_config == arguments | {"count": 3}
    with pytest.raises(InputError, match="not a Python literal"):
        Config(gym={"env": "A-v0", "env_config": {"size": "python-literal:exit()"}})


def test_an_object_that_was_recorded_by_name_can_be_given_again(tmp_path):
    (tmp_path / "config.toml").write_text(to_toml(Config(gym={"env": dict})))
    with pytest.raises(InputError, match="recorded by name only"):
        Config.load(tmp_path / "config.toml")
    assert Config.load(tmp_path / "config.toml", {"gym.env": dict}).gym.env is dict


def test_a_bad_assignment_is_bad_input():
    with pytest.raises(InputError, match="steps should be greater than or equal to 1"):
        Config.load("cartpole").steps = 0
