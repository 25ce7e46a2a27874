"""Globs, rows from Python, dotted keys, and held-out shares."""

import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from headrace import InputError
from headrace.config.rows import Rows
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import Keys
from headrace.llm.data.split import held_out_rows
from tiny import write_rows

KEYS = Keys("prompt", "answer")
ROWS = [
    {"prompt": [{"role": "user", "content": f"{n}?"}], "answer": n, "info": {"tags": ["a"]}, "x": x}
    for n, x in enumerate([0.5, None, 2.0])
]


def read(source, keys=KEYS, check=None):
    return read_dataset(source, "llm.data", keys, check)


def rows_of(dataset):
    return [dataset[index] for index in range(len(dataset))]


def test_a_glob_reads_its_files_in_order_and_each_once(tmp_path):
    (folder := tmp_path / "data [v2]/deep").mkdir(parents=True)
    write_rows(folder / "b.jsonl", [{"prompt": "b"}])
    write_rows(folder / "a.jsonl", [{"prompt": "a"}])
    (folder / "c.csv").write_text("prompt\nc\n")
    dataset = read([f"{folder.parent}/**/*.jsonl", f"{folder}/*"])
    assert [row["prompt"] for row in rows_of(dataset)] == ["a", "b", "c"]
    assert dataset.where(2) == f"{folder}/c.csv, line 2"
    with pytest.raises(InputError, match="no file matches"):
        read(f"{folder}/*.parquet")


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        datasets.Dataset.from_list,
        pa.Table.from_pylist,
        pd.DataFrame,
        lambda rows: pa.Table.from_pylist(rows).to_pandas(),  # its lists are NumPy arrays
    ],
)
def test_a_table_in_memory_gives_the_rows_of_a_file(tmp_path, convert):
    dataset = read(Rows(convert(ROWS)))
    assert rows_of(dataset) == ROWS
    assert dataset.identity == read(write_rows(tmp_path / "rows.jsonl", ROWS)).identity


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ([ROWS[0], "text"], "row 1: it is a str"),
        ([{"prompt": "a", "check": lambda: 1}], "row 0: a field cannot be sent"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "give one split.*train"),
        (pd.DataFrame(ROWS)["prompt"], "a Series cannot be read"),
        (pd.DataFrame({"prompt": []}), "has no rows"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(table, said):
    with pytest.raises(InputError, match=said):
        read(Rows(table))


def test_dotted_keys_reach_into_objects_lists_and_json_cells(tmp_path):
    task = {"turns": ["2+2?"], "gold": {"value": "4"}}
    pd.DataFrame({"task": [json.dumps(task)], "id": [1]}).to_csv(tmp_path / "a.csv", index=False)
    for source in (Rows([{"task": task}]), str(tmp_path / "a.csv")):
        answers = []
        dataset = read(source, Keys("task.turns.0", "task.gold.value"), answers.append)
        assert (dataset[0]["task.turns.0"], answers) == ("2+2?", ["4"])
    with pytest.raises(InputError, match=r"did you mean task\.gold"):
        read(Rows([{"prompt": "a", "task": task}]), Keys("prompt", "task.glod"), str)


def prompts(numbers):
    return read(Rows([{"prompt": f"What is {number}?"} for number in numbers]))


def test_a_share_follows_from_the_prompts_and_the_seed():
    def chosen(numbers, seed):
        return set(np.array(numbers)[held_out_rows({"": prompts(numbers)}, 0.1, seed)[""]])

    assert len(first := chosen(range(200), 0)) == 20
    assert chosen(range(199, -1, -1), 0) == first
    assert len(chosen(range(200), 1) & first) < 8


def test_no_prompt_is_on_both_sides_within_a_source_or_between_two():
    numbers = {"a": np.arange(120) % 40, "b": np.arange(20, 80)}
    held_out = held_out_rows({name: prompts(own) for name, own in numbers.items()}, 0.25, 3)
    sides = [
        {n for name, own in numbers.items() for n in own[held_out[name] == side]}
        for side in (True, False)
    ]
    assert sides[0].isdisjoint(sides[1])
    assert held_out["b"].sum() == 15
    with pytest.raises(InputError, match="too few different prompts"):
        held_out_rows({"": prompts([1, 1, 1])}, 0.5, 0)


def test_an_agents_rows_are_held_out_by_their_prompts_if_they_have_any():
    numbers = np.arange(100) % 50
    rows = [{"id": at, "prompt": f"What is {number}?"} for at, number in enumerate(numbers)]
    keys = Keys("prompt", "answer", needs_prompt=False)
    agents = held_out_rows({"": read(Rows(rows), keys)}, 0.2, 0)[""]
    assert agents.tolist() == held_out_rows({"": prompts(numbers)}, 0.2, 0)[""].tolist()
    rows = [{"id": at, "prompt": [1, 2]} if at % 2 else {"id": at} for at in range(100)]
    assert held_out_rows({"": read(Rows(rows), keys)}, 0.2, 0)[""].sum() == 20
