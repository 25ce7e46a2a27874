"""Files as people really save them give the same rows as a clean one, or say why not."""

import csv
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from headrace import Config, InputError
from headrace.config.llm import LLMConfig
from headrace.llm.data.chat import Chat
from headrace.llm.data.prompts import Prompts
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import LARGEST_ROW, Keys
from headrace.workloads import workload_of

ROWS = [
    {"prompt": 'Café, "crème"; 5 €\nor\tnot?', "answer": "007"},
    {"prompt": "b", "answer": "1.50"},
    {"prompt": "null", "answer": "NA"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer"), before=(), after=()):
    text = io.StringIO()
    rows = [header, *([*before, *row.values(), *after] for row in ROWS)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def rows_of(source):
    dataset = read_dataset(str(source), "llm.data", Keys("prompt", "answer"))
    return [dataset[index] for index in range(len(dataset))]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return rows_of(tmp_path / name)


FORMS = {
    "clean.csv": table(),
    "semicolons.csv": table(";"),
    "clean.tsv": table("\t"),
    "unicode-text.txt": table("\t"),
    "separator-line.csv": "sep=;\n" + table(";"),
    "header.CSV": table(header=(" PROMPT", "Answer\u00a0")),
    "title.csv": "Prompt, answer and notes\n,\n\n" + table(),
    "padded-title.csv": "Prompt;\n" + table(";"),
    "empty-rows.csv": table().replace("\nb", "\n\n,\n , \nb") + ",\n\n",
    "index.csv": table(header=("", "prompt", "answer", ""), before=["0"], after=[""]),
    "joined.csv": table().replace("\nb", "\nprompt,answer\nb"),
    "joined-in-capitals.csv": table().replace("\nb", "\nPrompt, ANSWER\nb"),
    "clean.jsonl": LINES,
    "lines.json": LINES,
    "keys.jsonl": "\n" + LINES.replace('"prompt"', '"Prompt "').replace("\n", "\n{}\n"),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "pretty.jsonl": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}) + "\n",
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_in_every_encoding(tmp_path, name, monkeypatch):
    # A tiny buffer makes values straddle its reads.
    monkeypatch.setattr("headrace.llm.data.rows._JSON_BUFFER", 7)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            content = FORMS[name].replace("\n", newline).encode(encoding)
            first = ROWS[0]
            if name.lower().endswith(("csv", "tsv", "txt")):  # a cell keeps its own line ends
                first = first | {"prompt": first["prompt"].replace("\n", newline)}
            assert read(tmp_path, name, content) == [first, *ROWS[1:]], (encoding, newline)


def test_a_cell_that_equals_the_prompts_key_is_no_header(tmp_path):
    rows = read(tmp_path, "a.csv", ",prompt,kind\n0,a,prompt\n1,b,reply\n")
    assert [row["prompt"] for row in rows] == ["a", "b"]


def test_one_column_and_spaces_after_commas(tmp_path):
    assert read(tmp_path, "a.csv", "prompt\none, two\n") == [{"prompt": "one, two"}]
    spaced = read(tmp_path, "b.csv", 'prompt, answer\nb, "1,5"\n')
    assert spaced == [{"prompt": "b", "answer": "1,5"}]


def test_parquet_and_saved_data_sets(config, tmp_path):
    import datasets

    chat = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b", "name": "c"}]
    rows = [{"prompt": chat, "answer": 1.5}]
    pq.write_table(pa.Table.from_pylist(rows).rename_columns(["Prompt", "answer"]), tmp_path / "a")
    assert rows_of(tmp_path / "a") == rows

    splits = {"test": ROWS[:1], "train": ROWS}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path / "saved")
    assert rows_of(tmp_path / "saved") == ROWS
    assert rows_of(f"hf:{tmp_path}/saved:test") == ROWS[:1]
    both = {"data": tmp_path / "saved"}
    assert len(workload_of(config(llm=both, eval=both)).eval_tasks(1)) == 1
    with pytest.raises(InputError, match="no split 'tset'; did you mean test"):
        rows_of(f"hf:{tmp_path}/saved:tset")


def test_mixed_types_that_datasets_stores_as_json_are_decoded_and_images_are_not(tmp_path):
    import datasets

    image = {"bytes": b"not decodable", "path": None}
    chat = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b", "name": "c"}]
    rows = [
        {"prompt": chat, "answer": 4, "info": {"of": {"x": 1}, "n": "1"}, "scans": [image]},
        {"prompt": chat, "answer": "Paris", "info": {"of": None, "n": "2"}, "scans": []},
    ]
    features = datasets.Features(
        prompt=datasets.List(datasets.Json()),
        answer=datasets.Json(),
        info={"of": datasets.Json(), "n": datasets.Value("string")},
        scans=datasets.List({"bytes": datasets.Value("binary"), "path": datasets.Value("string")}),
    )
    saved = datasets.Dataset.from_list(rows, features)
    saved = saved.cast_column("scans", datasets.List(datasets.Image()))
    saved.with_format("numpy").save_to_disk(tmp_path / "saved")
    saved.to_parquet(tmp_path / "a.parquet")
    assert rows_of(tmp_path / "saved") == rows
    assert rows_of(tmp_path / "a.parquet") == rows


def test_decoding_json_columns_keeps_the_checksum_that_older_checkpoints_hold(tmp_path):
    import datasets

    rows = [
        {"Prompt": [{"role": "user", "content": "a"}], "answer": 4, "info": {"x": 1}},
        {"Prompt": [{"role": "user", "content": "b"}], "answer": "Paris", "info": {"y": 2}},
    ]
    message = {"role": datasets.Value("string"), "content": datasets.Value("string")}
    features = datasets.Features(
        Prompt=datasets.List(message), answer=datasets.Json(), info=datasets.Json()
    )
    datasets.Dataset.from_list(rows, features).to_parquet(path := tmp_path / "a.parquet")
    dataset = read_dataset(str(path), "llm.data", Keys("prompt", "answer"), legacy=True)
    assert dataset[1]["answer"] == "Paris"
    assert dataset.identity == "2 rows with the checksum 14695af9"  # as format 1 computed it


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,b\n", "no header.*llm.prompt_key: choose from answer"),
        ("a.csv", "Prompt,PROMPT\na,b\n", "'Prompt' and 'PROMPT' could each be"),
        ("a.csv", "prompt,answer,answer\na,b,c\n", "line 1: two columns have the same name"),
        ("a.csv", "prompt,answer\na,b\none, two,3\n", "line 3: .*holds ',' in quotes"),
        ("a.csv", 'prompt,answer\n"a\nb",c\nmade in May\n', "line 4: .*if it is a note"),
        ("a.csv", 'prompt,answer\n"a,b\nc,d\n', "line 2: a quote is unclosed"),
        ("a.csv", "prompt,answer\na,b\nanswer,prompt\nc,d\n", "line 3: .*another order"),
        ("a.csv", "prompt,answer\na,b\nprompt,answer,more\nc,d,e\n", "line 3: the header has 2"),
        ("a.csv", "prompt,answer\n,b\n", "line 2: 'prompt' is empty"),
        ("a.csv", "prompt\nжизни\n".encode("cp1251"), "line 2: neither UTF-8 nor Windows-1252"),
        ("a.csv", "prompt\ncafé\n".encode("mac_roman"), "neither UTF-8 nor Windows-1252"),
        ("a.csv", "prompt\na\n".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("a.xlsx", b"PK\x03\x04...", "save the sheet as CSV"),
        ("a.parquet", b"PAR1...", "a.parquet: not a .* Parquet file"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2: .*closing ] is missing"),
        ("a.json", '["a", "b"]', "should be an object"),
        ("a.json", '{"prompt": {"0": "a"}}', 'orient="records"'),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("answer", ["1,5", "1.234,50", "1.23E+11", "1,5 kg", "3/4/2024", "10:30"])
def test_a_number_that_a_spreadsheet_has_respelt_is_not_misread(config, tmp_path, answer):
    (tmp_path / "a.csv").write_text(f"prompt;answer\na;{answer}\n")
    with pytest.raises(InputError, match="line 2: last_number would misread"):
        workload_of(config(llm={"data": tmp_path / "a.csv", "reward": "last_number"}))


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '{"prompt": "a"}\n{"prompt": "', "x"), ("a.json", '[\n{"prompt": "', "x"),
     ("a.csv", 'prompt,answer\n"', "x" * 99 + "\n")],
)  # fmt: skip
def test_a_row_past_the_limit_is_refused_before_it_is_read_to_its_end(
    tmp_path, name, start, filler
):
    # The accent settles the encoding early, so only a reader that goes on meets the bad bytes.
    content = (start + "é" + filler * (3 * LARGEST_ROW // len(filler))).encode() + b"\xff" * 9
    with pytest.raises(InputError, match="line 2: the row is larger than 10 MB"):
        read(tmp_path, name, content)


def test_many_rows_stay_on_disk_and_only_the_long_ones_are_tokenised(tmp_path, monkeypatch):
    rows = [{"prompt": "x" * (80 if n % 100 == 7 else 9), "pad": "y" * 5000} for n in range(2000)]
    source = tiny.write_rows(tmp_path / "a.jsonl", rows)
    tracemalloc.start()
    dataset = read_dataset(source, "llm.data", Keys("prompt", "answer"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6

    llm = LLMConfig(model="m", data="d", reward="r", skip_long_prompts=True)
    chat, encoded = Chat(tiny.make_tokenizer(), llm), []
    monkeypatch.setattr(f"{Prompts.__module__}._ALWAYS_MEASURED", 5)
    monkeypatch.setattr(chat, "encode", lambda t, do=chat.encode: encoded.extend(t) or do(t))
    assert len(Prompts(dataset, chat, 100, llm).rows) == 1980
    assert len(encoded) == 21


CONFIG = 'steps = 3\n[llm]\nmodel = "a/b"\ndata = "é.csv"\nreward = "math"\n'


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "run.toml").write_text(text, encoding)
    return Config.load(tmp_path / "run.toml")


def test_a_config_gets_the_same_care(tmp_path):
    clean = load(tmp_path, CONFIG)
    assert load(tmp_path, CONFIG, "cp1252") == clean
    assert load(tmp_path, CONFIG.replace("steps", " Steps").replace("llm", " LLM ")) == clean
    arguments = load(tmp_path, CONFIG + "Chat-Template-Args = {Mine = 1}").llm.chat_template_args
    assert arguments == {"Mine": 1}
    for text, message in {
        CONFIG.replace('"math"', "\u201cmath\u201d"): "line 5.*left double quotation mark",
        CONFIG.replace("é", "new\\train"): "line 4: .*backslash",
        "STEPS = 4\n" + CONFIG: "steps is set twice",
    }.items():
        with pytest.raises(InputError, match=message):
            load(tmp_path, text)
