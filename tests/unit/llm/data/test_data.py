import pytest

import tiny
from headrace import InputError
from headrace.config.llm import LLMConfig
from headrace.llm.data.chat import Chat
from headrace.llm.data.dataset import Dataset
from headrace.llm.data.generated import sums
from headrace.llm.data.prompts import Prompts
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import Keys
from headrace.workloads import workload_of

KEYS = Keys("prompt", "answer")
GOOD = '{"prompt": "é\u2028", "answer": "1"}'


def read(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    return read_dataset(str(tmp_path / "rows.jsonl"), "llm.data", KEYS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    dataset = read(tmp_path, newline.join([GOOD, " ", GOOD]).encode(encoding))
    assert [dataset[0], dataset[1]] == [{"prompt": "é\u2028", "answer": "1"}] * 2
    assert dataset.where(1).endswith("line 3")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'["a"]', "not an object"),
        (b'{"promt": "a"}', r"no field 'prompt'.*llm.prompt_key.*did you mean promt\?"),
        (b'{"prompt": null, "n": 1}', "should be a string or a list of chat messages, not null"),
        (b'{"prompt": " "}', "is empty"),
        (b'{"prompt": ["a"]}', 'no "role" in message 1'),
        (b'{"prompt": [{"role": "user"}]}', 'no text under "content"'),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{message}"):
        read(tmp_path, GOOD.encode() + b"\n\n" + line)


def test_an_empty_or_missing_file(tmp_path):
    with pytest.raises(InputError, match="has no rows"):
        read(tmp_path, b"\n")
    with pytest.raises(InputError, match=r"no such file.*did you mean rows.jsonl\?"):
        read_dataset(str(tmp_path / "row.jsonl"), "llm.data", KEYS)


@pytest.mark.parametrize(
    ("row", "message"),
    [({"answer": "many"}, "needs a number in 'answer', not 'many'"), ({}, "llm.answer_key")],
)
def test_an_answer_that_a_builtin_could_never_match_is_refused(config, tmp_path, row, message):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", **row}])
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        workload_of(config(llm={"data": data, "reward": "last_number"}))


def test_held_out_sums_are_right_and_never_trained_on():
    def pairs(split):
        seen = set()
        for row in sums(split):
            a, b = map(int, row["prompt"].removeprefix("What is ")[:-1].split(" + "))
            assert int(row["answer"]) == a + b
            seen.add(frozenset([a, b]))
        return seen

    assert len(pairs("test")) == 200
    assert not pairs("test") & pairs("train")


def prompts(*texts, template=tiny.TEMPLATE, context=100, **llm):
    dataset = Dataset("rows.jsonl", KEYS)
    dataset.add(((10 * n, {"prompt": t}) for n, t in enumerate(texts, 1)), "rows.jsonl", "line")
    settings = LLMConfig(model="m", data="d", reward="r", **llm)
    return Prompts(dataset, Chat(tiny.make_tokenizer(template), settings), context, settings)


OWN_SYSTEM = [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("hi", {}, "<s>u:hi\na:"),
        ("hi", {"system_prompt": "be"}, "<s>s:be\nu:hi\na:"),
        (OWN_SYSTEM, {"system_prompt": "be"}, "<s>s:own\nu:hi\na:"),
        ("hi", {"chat_template_args": {"enable_thinking": False}}, "<s>u:hi\na:no"),
        ("hi", {"chat_template": False}, "<s>hi"),
        ("<s>hi", {"chat_template": False}, "<s>hi"),
        ("hi", {"template": None, "system_prompt": "be"}, "<s>be\n\nhi"),
    ],
)
def test_what_the_model_is_given_has_one_bos(prompt, settings, expected):
    assert tiny.make_tokenizer().decode(prompts(prompt, **settings).tokens([0])[0]) == expected


def test_long_prompts_are_refused_or_skipped_with_a_count():
    texts = "short", "x" * 70, "y" * 80
    with pytest.raises(InputError, match=r"line 20: the prompt has 76 tokens.* 68 .*2 of 3"):
        prompts(*texts)
    skipping = prompts(*texts, skip_long_prompts=True)
    assert list(skipping.rows) == [0]
    assert "skipped 2 of 3" in skipping.notes[0]
    with pytest.raises(InputError, match="3 of 3"):
        prompts(*texts, skip_long_prompts=True, max_prompt_tokens=3)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (OWN_SYSTEM, {"template": None}, "line 10: chat messages need a chat template"),
        ("hi", {"template": "{{ raise_exception('no users') }}"}, "line 10: .*no users"),
        ("hi", {"max_new_tokens": 100}, "leaves no room for a prompt"),
    ],
)
def test_a_prompt_that_cannot_be_built(prompt, settings, message):
    with pytest.raises(InputError, match=message):
        prompts(prompt, **settings)
