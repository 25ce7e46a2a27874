"""Rows from reasoning-gym, and their reward. Only fixed, harmless answers are scored here."""

import sys

import pytest

from headrace import Config
from headrace.config.root import to_toml
from headrace.errors import InputError
from headrace.llm.data import reasoning_tasks
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import Keys
from headrace.llm.rewards.loading import plan_rewards

KEYS = Keys("prompt", "answer")


@pytest.fixture
def rows_of(monkeypatch):
    """Generate in this process, since each child takes seconds to import the library."""
    monkeypatch.setattr(reasoning_tasks, "run_once", lambda work, *_, env: work())

    def rows_of(source, setting="llm.data"):
        dataset = read_dataset(f"reasoning-gym:{source}", setting, KEYS)
        return [dataset[index] for index in range(len(dataset))]

    return rows_of


def test_one_line_is_enough_and_is_stored_with_its_reward(tmp_path):
    source = "reasoning-gym:chain_sum?max_terms=3"
    (path := tmp_path / "run.toml").write_text(f'[llm]\nmodel = "m"\ndata = "{source}"\n')
    path.write_text(to_toml(Config.load(path)))
    llm = Config.load(path).llm
    assert (llm.data, llm.rewards) == (source, ["reasoning_gym"])
    with pytest.raises(InputError, match=r"set rollout\.reward_processes to 1"):
        plan_rewards(llm, 1, for_other_processes=False)


def test_held_out_questions_are_never_trained_on_even_if_there_are_few(rows_of):
    few = "chain_sum?max_terms=2&max_digits=1"
    train = {row["prompt"] for row in rows_of(few)}
    held_out = {row["prompt"] for row in rows_of(f"{few}&seed=1", "eval.data")}
    assert len(train) > 100
    assert len(held_out) > 20
    assert not train & held_out


def test_tasks_take_turns_and_get_their_own_options(rows_of):
    rows = rows_of("chain_sum, leg_counting?size=3&allow_negation=true")
    own = {"allow_negation": True}
    expected = [("chain_sum", own), ("leg_counting", {}), ("chain_sum", own)]
    assert [(row["task"], row["options"]) for row in rows] == expected


def test_a_seed_decides_the_rows(rows_of):
    first, again, other = (rows_of(f"list_functions?size=20&seed={n}") for n in (1, 1, 2))
    assert first == again
    assert not {row["prompt"] for row in first} & {row["prompt"] for row in other}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("chain_sums", "did you mean chain_sum"),
        ("chain_sum?max_term=3", "did you mean max_terms"),
        ("chain_sum?max_terms=1", "check its options.*max_terms"),
        ("chain_sum?size=0", "size should be from 1"),
        ("chain_sum?seed=x", "seed should be a whole number"),
        ("chain_sum?hard", "'hard' has no value"),
        ("composite", "list them"),
    ],
)
def test_a_mistake_is_named(rows_of, source, message):
    with pytest.raises(InputError, match=message):
        rows_of(source)


def test_the_extra_is_named(rows_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InputError, match=r"install headrace\[reasoning-gym\]"):
        rows_of("chain_sum")


def test_the_tasks_own_scorer_decides(rows_of):
    from headrace.llm.rewards.reasoning_gym import score

    legs, factors = rows_of("leg_counting,prime_factorization?size=2")
    right = legs["answer"]
    tagged = score(f"<answer>0</answer> No: <answer> {right} </answer>.", legs)
    assert (tagged["score"], tagged["correct"]) == (1, True)
    assert score(f"<think>Hm.</think> {right}", legs)["correct"]
    partial = score(f"<answer>{right} legs</answer>", legs)
    assert 0 < partial["score"] < 1
    assert not partial["correct"]
    unreadable = score("<answer>banana</answer>", factors)
    assert unreadable["score"] == 0
    assert "could not read" in unreadable["reason"]
