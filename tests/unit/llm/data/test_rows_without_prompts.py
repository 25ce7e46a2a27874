"""Rows for an agent, which builds its own messages and so needs no prompt field."""

import json

import pytest

from headrace.errors import InputError
from headrace.llm.data.overlap import overlaps
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import Keys

KEYS = Keys("prompt", "answer", needs_prompt=False)
CITIES = [{"city": "Oslo", "days": "2"}, {"city": "Rome, Italy", "days": "3"}]
TESTED = [{"id": 1, "tests": [{"prompt": "a"}]}, {"id": 2, "tests": [{"prompt": "b"}]}]
ANYTHING = [
    {"prompt": 7},
    {"prompt": "", "n": 1},
    {"prompt": [1]},
    {"Prompt": {"a": 1}, "tools": 3},
]
OPERATIONS = [{"operation": name, "a": 1} for name in ("max", "min", "sum", "mean")]
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(path, text, check=None):
    path.write_text(text, encoding="utf-8")
    return read_dataset(str(path), "llm.data", KEYS, check)


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.csv", 'city,days\nOslo,2\n"Rome, Italy",3\n', CITIES),
        ("a.csv", "city;days\nOslo;2\nRome, Italy;3\n", CITIES),
        ("a.tsv", "city\tdays\nOslo\t2\nRome, Italy\t3\n", CITIES),
        ("a.csv", 'Trips,\n,\ncity,days\nOslo,2\n"Rome, Italy",3\nTotal,5\n', CITIES),
        ("a.csv", "Trips, 2024\n\ncity;days\nOslo;2\nRome, Italy;3\n", CITIES),
        ("a.csv", ',city,days\n0,Oslo,2\n1,"Rome, Italy",3\n', CITIES),
        ("a.csv", "city\nOslo\nRome, Italy\n", [{"city": "Oslo"}, {"city": "Rome, Italy"}]),
        ("a.csv", "kind,text\nprompt,answer\n", [{"kind": "prompt", "text": "answer"}]),
        ("a.json", json.dumps({"version": 1, "data": CITIES}) + "\n", CITIES),
        ("a.json", json.dumps({"data": CITIES}, indent=2), CITIES),
        ("a.json", lines(TESTED), TESTED),
        ("a.json", "".join(json.dumps(row, indent=2) for row in TESTED), TESTED),
        ("a.jsonl", json.dumps(TESTED[0]), TESTED[:1]),
        ("a.json", json.dumps(CHAT), [CHAT]),
        ("a.jsonl", lines(ANYTHING), ANYTHING),
        ("a.jsonl", lines(OPERATIONS), OPERATIONS),
    ],
)
def test_rows_are_read_as_they_were_written(tmp_path, name, text, rows):
    dataset = read(tmp_path / name, text)
    assert [dataset[index] for index in range(len(dataset))] == rows
    assert not dataset.conversations


def test_a_ragged_row_is_refused_and_never_taken_for_the_header(tmp_path):
    with pytest.raises(InputError, match="line 3: the header has 2 columns, and this row 3"):
        read(tmp_path / "a.csv", "city,days\nOslo,2\nRome, Italy,3\nBonn,1\n")


@pytest.mark.parametrize(("above", "below"), [("Trips", "Exported today"), ("```csv", "```")])
def test_lines_around_a_table_do_not_make_it_one_column(tmp_path, above, below):
    with pytest.raises(InputError, match=r"line 5: the header has 2 columns.*if it is a note"):
        read(tmp_path / "a.csv", f"{above}\ncity,days\nOslo,2\nBonn,1\n{below}\n")


def test_a_built_in_reward_still_needs_its_answer(tmp_path):
    with pytest.raises(InputError, match="line 1: the row has no field 'answer'"):
        read(tmp_path / "a.jsonl", lines(CITIES), check=lambda answer: None)


def test_overlap_is_of_whole_rows(tmp_path):
    train = read(tmp_path / "a.jsonl", lines([{"prompt": "Go", "to": 1}]))
    held_out = read(
        tmp_path / "b.jsonl", lines([{"prompt": "Go", "to": 2}, {"to": 1, "prompt": "Go"}])
    )
    (warning,) = overlaps(train, [held_out])
    assert "1 of 2 held-out rows" in warning.found
    assert "b.jsonl, line 2" in warning.found
