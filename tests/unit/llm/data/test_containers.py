"""The same rows come out of a file, a folder, Parquet and a saved data set, less their totals."""

import csv
import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from headrace import InputError
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import Keys

CELLS = [
    {"prompt": "two\r\nlines\rand\nmore", "answer": "007", "day": "2024-01-31"},
    {"prompt": "nul\0", "answer": "1.50", "day": ""},
    {"prompt": "true", "answer": "NA", "day": "2024-02-01"},
]
MIXED = [
    {"prompt": "a", "answer": 4, "day": "2024-01-31", "n": 1, "info": {"x": 1}},
    {"prompt": "b", "answer": "Paris", "day": "2024-02-01", "n": 2.5, "info": {"y": 2**70}},
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, tmp_path / "cache")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rows").mkdir()
    return tmp_path / "rows"


def read(source, setting="llm.data", **options):
    return read_dataset(str(source), setting, Keys("prompt", "answer"), **options)


def assert_rows(source, rows):
    dataset = read(source)
    assert repr([dataset[index] for index in range(len(dataset))]) == repr(rows)  # 1 is not 1.0
    return dataset


def write_csv(path, rows, **options):
    with path.open("w", newline="") as file:
        csv.writer(file, **options).writerows([rows[0], *(row.values() for row in rows)])
    return path


def test_text_cells_are_the_same_in_every_container(tmp_path):
    def in_folder(name):
        (tmp_path / name).mkdir()
        return tmp_path / name / f"train.{name}"

    plain = write_csv(in_folder("csv"), CELLS)
    write_csv(in_folder("tsv"), CELLS, delimiter="\t")
    tiny.write_rows(in_folder("jsonl"), CELLS)
    in_folder("csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    pq.write_table(pa.Table.from_pylist(CELLS), parquet := in_folder("parquet"))
    datasets.Dataset.from_list(CELLS).save_to_disk(tmp_path / "saved")
    folders = [tmp_path / name for name in ("csv", "tsv", "jsonl", "csv.gz", "parquet", "saved")]
    assert len({assert_rows(source, CELLS).identity for source in [plain, parquet, *folders]}) == 1


def test_a_folder_of_json_keeps_dates_integers_and_mixed_types(folder):
    tiny.write_rows(folder / "train.jsonl", MIXED)
    assert assert_rows(folder, MIXED).identity == read(folder / "train.jsonl").identity


def test_parquet_from_other_writers_has_parsed_json_dicts_for_maps_and_no_index(tmp_path):
    columns = {
        "prompt": ["a"],
        "answer": pa.array(['"Paris"'], pa.json_()),
        "info": pa.array([[("x", 1)]], pa.map_(pa.string(), pa.int64())),
        "__index_level_0__": [7],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert_rows(tmp_path / "a.parquet", [{"prompt": "a", "answer": "Paris", "info": {"x": 1}}])


def test_only_the_wanted_split_is_read_and_a_bad_row_is_named_by_its_file(folder):
    write_csv(folder / "train-1.csv", CELLS[:1])
    write_csv(folder / "train-2.csv", CELLS[1:], delimiter=";")
    (folder / "test-1.csv").write_text("prompt,answer\na,b\n")
    (folder / "test-2.csv").write_text("prompt,answer\n\n,b\n")
    assert assert_rows(folder, CELLS).where(2).endswith("train-2.csv, line 3")
    with pytest.raises(InputError, match=r"test-2\.csv, line 3: 'prompt' is empty"):
        read(folder, "eval.data")


def test_a_card_that_says_how_to_read_its_files_is_obeyed(folder):
    (folder / "a.json").write_text(json.dumps({"old": CELLS[:1], "new": [{"prompt": "a"}]}))
    card = "---\nconfigs:\n- config_name: default\n  data_files: a.json\n  field: new\n---\n"
    (folder / "README.md").write_text(card)
    assert_rows(folder, [{"prompt": "a"}])


def test_a_legacy_data_set_has_the_rows_and_the_checksum_of_the_release(folder):
    path = write_csv(folder / "train.csv", [*CELLS[::2], {"prompt": "Total", "n": 7, "day": ""}])
    file, in_folder = read(path, legacy=True), read(folder, legacy=True)
    assert (file[0]["prompt"], file[2]["prompt"]) == ("two\nlines\nand\nmore", "Total")
    assert (in_folder[0]["answer"], in_folder[1]["answer"]) == (7.0, None)
    assert file.identity == "3 rows with the checksum 2e3c3468"
    assert in_folder.identity == "3 rows with the checksum 918a4c2a"
    assert "is kept, since this run began with it" in file.notes[0]


TABLE = "id,prompt,answer\n1,What is 2+2?,4\n2,Find the sum: 1 and 2,3\n"


@pytest.mark.parametrize(
    "closing",
    [
        ",Total,7",
        "TOTAL,,7",
        "\n,,\n, Grand total: ,7\n\n,,",
        "Totals,2,7.00",
        ',sum,"$1,234.50"',
        "2,2 rows,Total",
        ",Total (2 rows),=SUM(C2:C3)",
        ",Total: 7,",
        ",Gesamt,#VALUE!",
        ",Subtotal,7\n,Total,7\n,Average,3.5",
    ],
)
def test_a_closing_total_is_left_out_with_a_note(folder, closing):
    (folder / "clean.txt").write_text(TABLE)
    clean = read(folder / "clean.txt").identity
    (folder / "clean.txt").unlink()
    (folder / "train.csv").write_text(f"{TABLE}{closing}\n")
    dataset = read(folder / "train.csv")
    assert dataset.identity == clean
    assert "train.csv, line " in dataset.notes[0]
    assert "is left out" in dataset.notes[0]


def test_each_file_of_a_folder_and_parquet_lose_their_totals(folder, tmp_path):
    rows = [{"prompt": "a", "answer": 4}, {"Prompt ": "Total", "answer": 4}]
    tiny.write_rows(folder / "train-1.jsonl", rows)
    tiny.write_rows(folder / "train-2.jsonl", rows)
    assert len(assert_rows(folder, rows[:1] * 2).notes) == 2
    pq.write_table(pa.table({"prompt": ["a", "Sum"], "answer": [4, 4]}), tmp_path / "a.parquet")
    assert_rows(tmp_path / "a.parquet", rows[:1])


@pytest.mark.parametrize(
    ("rows", "is_doubtful"),
    [
        ("3,What is the total?,7", False),
        ("3,Total of 3 and 4,7", False),
        ("3,Total: 3 + 4,7", False),
        ("3,Sum 12,3", False),
        ("3,Another word for sum?,total", False),
        ("sum,1+1,2\nsum,2+2,4", False),
        ("3,total,somme", True),
        ("Total,two questions,7", True),
        ("3,Total,5\n4,One more,1", True),
    ],
)
def test_a_real_row_is_kept_and_a_doubtful_one_is_pointed_out(tmp_path, rows, is_doubtful):
    (tmp_path / "a.csv").write_text(f"{TABLE}{rows}\n")
    dataset = read(tmp_path / "a.csv")
    assert len(dataset) == 3 + rows.count("\n")
    assert ["line 4: the row" in note for note in dataset.notes] == [True] * is_doubtful


def test_prompts_that_are_numbers_are_no_totals(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer,task\n12,3,sum\n34,7,sum\n")
    dataset = read(tmp_path / "a.csv")
    assert (len(dataset), dataset.notes) == (2, [])


def test_a_url_is_refused_without_its_password():
    with pytest.raises(InputError, match=r"me:\[redacted\]@.* is a URL.*download it"):
        read("https://me:hunter2@example.invalid/a.csv")
