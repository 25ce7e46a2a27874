"""The `format` reward, with prompts that hold a part of the reply's structure."""

import pytest
from support.groups import run_groups
from transformers import AutoModelForCausalLM

import tiny
from headrace.config.llm import LLMConfig
from headrace.llm.engines.protocol import StopConditions
from headrace.llm.rewards.format import has_format

DEFAULT = LLMConfig.model_fields["format_pattern"].default
REPLY = "Two twos.\n</think>\n<answer>4</answer>"
OPENS = tiny.TEMPLATE + "<think>{{ '\n' }}{% if enable_thinking is false %}</think>{% endif %}"


@pytest.mark.parametrize(
    ("pattern", "prefill", "completion", "expected"),
    [
        (DEFAULT, "<think>\n", REPLY, 1),
        (DEFAULT, "", REPLY, 0),
        (DEFAULT, "<think>\n", "<answer>4</answer>", 0),
        (r"<think>\n.*\n</think>.*", "<think>\n", REPLY, 1),
        (r"<thought>.*</thought>", "<thought>", "Hm.</thought>", 1),
        (r"[^<]*</think>.*", "<think>\n", REPLY, 1),
        (r"(?!.*<think>).*</think>.*", "<think>\n", REPLY, 1),
        (r".+</think>.*", "<think>\n", "</think>4", 0),
    ],
)
def test_a_prefill_counts_only_if_the_pattern_names_it(pattern, prefill, completion, expected):
    assert has_format(pattern, completion, {}, prefill) == expected


class AsksTwice:
    def reset(self, row):
        return None

    def step(self, message):
        return "again", 0, False


@pytest.fixture
def run(config, model_folder, tmp_path, monkeypatch):
    """Scores `REPLY`, which the tiny model cannot spell, after a prompt in a given template."""
    monkeypatch.setattr(StopConditions, "text", lambda self, tokens: REPLY)

    def run(template, prompt="2+2?", **llm):
        model = AutoModelForCausalLM.from_pretrained(model_folder())
        model.resize_token_embeddings(len(tiny.VOCABULARY) + 2, mean_resizing=False)
        model.save_pretrained(tmp_path)
        tokenizer = tiny.make_tokenizer(template)
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
        tokenizer.save_pretrained(tmp_path)
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}])
        llm |= {"model": str(tmp_path), "data": rows, "reward": "format", "group_size": 2}
        workload, (group,) = run_groups(config, **llm)
        return group.rewards[0], [note for note in workload.notes if "format" in note]

    return run


def test_a_template_that_opens_the_tag(run):
    assert run(OPENS) == (1, [])
    assert run(OPENS, env=AsksTwice) == (1, [])


def test_a_row_that_opens_the_tag(run):
    assert run(tiny.TEMPLATE, "2+2?\n<think>", chat_template=False) == (1, [])
    begun = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "<think>so"}]
    assert run(tiny.TEMPLATE, begun) == (1, [])


def test_a_question_that_only_mentions_the_tag(run):
    assert run(tiny.TEMPLATE, "start with <think>") == (0, [])


def test_a_template_that_closes_the_block_gets_a_note(run):
    no_thinking = {"chat_template_args": {"enable_thinking": False}}
    reward, (note,) = run(OPENS, **no_thinking)
    assert reward == 0
    assert "expects a <think> block" in note
    assert run(OPENS, format_pattern=".*</answer>", **no_thinking) == (1, [])
