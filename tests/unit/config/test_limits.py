"""The limits on settings, and the table that lists them."""

import functools
import re
import sys

import pytest

from headrace import Config, InputError, errors
from headrace.config import limits
from headrace.config.root import changed, resolved, to_toml
from headrace.core import nonfinite
from headrace.telemetry import trackers
from paths import ROOT

GYM = {"env": "A-v0"}
LLM = {"model": "org/name", "data": "a.jsonl", "reward": "exact", "engine": "vllm"}


def table():
    rows = re.findall(r"(?m)^\| (.+?) \| (\d\S*) \|", (ROOT / "docs/limits.md").read_text("utf-8"))
    return {what: float(n) if "e" in n else int(n.replace(",", "")) for what, n in rows}


def documented_settings():
    return {n: most for what, most in table().items() for n in re.findall(r"(?:^|, )`(.+?)`", what)}


def with_setting(name, value):
    config = Config(gym=GYM) if name.startswith("gym") else Config(llm=LLM)
    return changed(config, {name: [value] if name == "gym.hidden" else value})


def nest(depth, wrap=lambda inner: [inner]):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 1)


def test_the_table_gives_the_limits_that_the_code_has():
    assert documented_settings() == limits.LARGEST | {"rollout.call_timeout_s": 1_000_000}
    for start, limit in {
        "Bytes in a config file": limits.LARGEST_BYTES,
        "Levels of nesting in the settings": limits.DEEPEST,
        "Episodes at a time": limits.LARGEST_PRODUCT,
        "Environments in a run": limits.LARGEST_PRODUCT,
        "Hidden layers": limits.MOST_LAYERS,
        "Weights between": limits.MOST_WEIGHTS,
        "Any other whole number": limits.LARGEST_NUMBER,
        "Updates in a row": nonfinite._MAX_IN_A_ROW,
        "Steps that wait": trackers._MAX_BACKLOG,
        "Seconds that a tracker": trackers.FINISH_TIMEOUT_S,
        "Characters in a message": errors.LONGEST_MESSAGE,
    }.items():
        assert [most for what, most in table().items() if what.startswith(start)] == [limit]


@pytest.mark.parametrize(("name", "most"), limits.LARGEST.items())
def test_a_setting_past_its_limit_is_refused(name, most):
    said = rf"{name} is \S+, and the limit is {re.escape(f'{most:,}')} \(docs/limits.md\)"
    with pytest.raises(InputError, match=said):
        with_setting(name, most + 1 if isinstance(most, int) else most * 2)


def test_a_setting_may_equal_its_limit_or_stand_for_none():
    assert with_setting("llm.group_size", 100_000).llm.group_size == 100_000
    for name in ["steps", "checkpoint.keep", "rollout.max_staleness", "gym.minibatch_size"]:
        assert str(sys.maxsize) in to_toml(with_setting(name, sys.maxsize))
        with pytest.raises(InputError, match="the limit is 9,223"):
            with_setting(name, 10**5000 if name == "steps" else 10**30)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"llm": LLM | {"group_size": 10**4, "groups_per_step": 10**4}}, "200,000,000 episodes"),
        ({"llm": LLM, "steps": 10**9, "rollout": {"max_staleness": 10**9}}, "episodes at a time"),
        ({"gym": GYM | {"envs_per_worker": 10**6}, "rollout": {"workers": 99}}, "environments"),
        ({"gym": GYM | {"hidden": [10**6, 10**6]}}, "weights"),
        ({"gym": GYM | {"hidden": [1] * 1001}}, "1,001 layers"),
    ],
)
def test_a_product_past_its_limit_is_refused(settings, said):
    with pytest.raises(InputError, match=f"{said}.*the limit is"):
        Config(**settings)


@pytest.mark.parametrize("depth", [150, 5000])
@pytest.mark.parametrize("form", ["list", "table", "key"])
def test_deep_toml_is_refused_in_a_file_and_in_an_override(tmp_path, form, depth):
    line = {
        "list": "x=" + "[" * depth + "]" * depth,
        "table": "x=" + "{a=" * depth + "1" + "}" * depth,
        "key": "x" + ".a" * depth + "=1",
    }[form]
    (tmp_path / "run.toml").write_text(f"[gym]\nenv='A-v0'\n[gym.env_config]\n{line}\n")
    for source, overrides in [
        (tmp_path / "run.toml", []),
        ("cartpole", [f"gym.env_config.{line}"]),
    ]:
        with pytest.raises(InputError, match=r"nested too many levels deep, and the limit is 100 "):
            Config.load(source, overrides)


def test_deep_and_circular_python_values_are_refused_however_they_are_given():
    circle = {}
    circle["self"] = circle
    for value in [nest(5000), nest(5000, lambda inner: (inner,)), circle]:
        config = Config(gym=GYM)
        with pytest.raises(InputError, match=r"gym\.env_config is nested"):
            Config(gym=GYM | {"env_config": {"x": value}})
        with pytest.raises(InputError, match="is nested"):
            Config.load("cartpole", {"gym.env_config": {"x": value}})
        with pytest.raises(InputError, match="is nested"):
            config.gym.env_config = {"x": value}
        config.gym.env_config["x"] = value
        with pytest.raises(InputError, match="is nested"):
            resolved(config)


def test_a_value_at_the_limit_of_depth_is_saved_and_read_again(tmp_path):
    config = Config(gym=GYM | {"env_config": {"x": nest(limits.DEEPEST - 3)}})
    (tmp_path / "config.toml").write_text(to_toml(config))
    assert Config.load(tmp_path / "config.toml") == config


def test_huge_settings_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"gym\.env_config takes too many bytes"):
        Config(gym=GYM | {"env_config": {"x": ["a" * 10**6] * 101}})
    with pytest.raises(InputError, match="has a huge number"):
        Config.load("cartpole", ["steps=" + "9" * 5000])
    with (tmp_path / "run.toml").open("wb") as file:
        file.truncate(limits.LARGEST_BYTES + 1)
    with pytest.raises(InputError, match=r"run\.toml takes too many bytes"):
        Config.load(tmp_path / "run.toml")


@pytest.mark.parametrize(
    "settings",
    [
        {"llm": LLM | {"data": [["1+1=?", "2"]] * 10_000}},
        {"llm": LLM | {"stop": [1] * 10_000}},
        {"llm": LLM | {"engine": "x" * 100_000}},
        {"llm": LLM | {"x" * 100_000: 1}},
        {"llm": LLM | {"engine": "native", "engine_args": {"x" * 100_000: 1}}},
        {"llm": LLM | {"reward": "[" + "x" * 100_000 + "]"}},
    ],
)
def test_a_large_value_is_shortened_in_its_message(settings):
    with pytest.raises(InputError) as raised:
        Config(**settings)
    assert len(str(raised.value)) < 1500


def test_any_message_about_bad_input_keeps_its_start_and_its_fix():
    for value in ["x" * 10**6, "a line\n" * 10**4]:
        message = str(InputError(f"llm.data: no such file: {value}; check its name"))
        assert len(message) <= errors.LONGEST_MESSAGE
        assert message.startswith("llm.data: no such file: ")
        assert message.endswith("; check its name")
    assert errors.suggest("?", [f"name{n}" for n in range(500)]).endswith(" and 480 more")
