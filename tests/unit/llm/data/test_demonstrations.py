"""Which tokens of a demonstration are trained, under each kind of chat template."""

import json

import pandas as pd
import pytest

import templates
import tiny
from headrace import InputError
from headrace.config.llm import LLMConfig
from headrace.config.rows import Rows
from headrace.llm.data.chat import Chat
from headrace.llm.data.demonstration import TurnBuilder
from headrace.llm.data.demonstrations import Demonstrations
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import Keys

END = templates.END
ADD = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "one"}}}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def demonstrations(rows, template=templates.NO_TOOLS, tokenizer=None, stops=(), **settings):
    llm = LLMConfig(model="m", data="d", algorithm="sft", **settings)
    tokenizer = tokenizer or templates.byte_tokenizer(template)
    tokenizer.add_tokens(list(stops), special_tokens=True)
    chat, end = Chat(tokenizer, llm), tokenizer.eos_token_id
    keys = Keys(llm.prompt_key, "answer", True, llm.completion_key, True)
    dataset = read_dataset(rows if isinstance(rows, str) else Rows(rows), "llm.data", keys)
    builder = TurnBuilder({end, *chat.stop_tokens, *tokenizer.convert_tokens_to_ids(stops)}, end)
    return Demonstrations(dataset, chat, builder, None, llm), chat


def texts(row, *arguments, **settings):
    """Each turn's context and trained text."""
    rows, chat = demonstrations([row], *arguments, **settings)
    turns = rows.trajectory(0).turns
    return [(chat.decode(turn.context), chat.decode(turn.completion.tokens)) for turn in turns]


ONE_TURN = [(f"<|im_start|>user\nhi{END}\n<|im_start|>assistant\n", f"4{END}")]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": "hi", "completion": "4"}, {}),
        ({"prompt": "hi", "completion": 4}, {}),
        ({"prompt": [user("hi")], "completion": [reply("4")]}, {}),
        ({"messages": [user("hi"), reply("4")]}, {}),
        ({"messages": [user("hi"), {"role": "Assistant ", "content": "4"}]}, {}),
        ({"prompt": "a title", "messages": [user("hi"), reply("4")], "completion": None}, {}),
        ({"messages": json.dumps([user("hi"), reply("4")])}, {}),
        ({"messages": [user("hi"), reply("4"), user("thanks")]}, {}),
        ({"messages": [user("hi"), reply("4")]}, {"prompt_key": "messages"}),
        ({"chosen": [user("hi"), reply("4")]}, {"prompt_key": "chosen"}),
        ({"q": "hi", "a": {"text": "4"}}, {"prompt_key": "q", "completion_key": "a.text"}),
        ({"prompt": "hi", "completion": f"4{END}"}, {}),
    ],
)
def test_every_form_of_a_row_trains_the_reply_and_its_end(row, settings):
    assert texts(row, **settings) == ONE_TURN


def test_a_table_with_only_a_column_of_messages_is_read(tmp_path):
    cells = {"Messages": [json.dumps([user("hi"), reply("4")])]}
    pd.DataFrame(cells).to_csv(tmp_path / "rows.csv", index=False)
    assert demonstrations(str(tmp_path / "rows.csv"))[0].trajectory(0).length == 2


def test_a_prompts_own_replies_and_those_of_weight_zero_are_not_trained():
    shown = [user("a"), reply("b"), user("c")]
    weighted = [user("a"), reply("b", weight=0), user("c"), reply("d")]
    assert texts({"prompt": shown, "completion": "d"}) == texts({"messages": weighted})
    assert [text for _, text in texts({"messages": weighted})] == [f"d{END}"]
    begun = {"prompt": [user("hi"), reply("It is")], "completion": " 4"}
    assert texts(begun) == [(ONE_TURN[0][0] + "It is", f" 4{END}")]


@pytest.mark.parametrize("name", [*templates.WITH_CALLS, "no tools"])
def test_a_trained_call_parses_back_and_its_result_is_only_context(name):
    result = {"role": "tool", "content": "31415"}
    messages = [user("hi"), reply("", tool_calls=[CALL]), result, reply("done")]
    template = templates.WITH_CALLS.get(name, templates.NO_TOOLS)
    rows, chat = demonstrations([{"messages": messages, "tools": [ADD]}], template)
    call, answer = rows.trajectory(0).turns
    chat = chat.with_tools([{"type": "function", "function": ADD}])
    assert call.context == chat.encode([chat.prompt_text("hi")])[0]
    parsed = chat.parse(chat.decode(call.completion.tokens[:-1]), call.context)
    assert [each["function"] for each in parsed.message["tool_calls"]] == [CALL["function"]]
    assert "31415" in chat.decode(answer.context)
    said = chat.parse(chat.decode(answer.completion.tokens[:-1]), answer.context)
    assert said.message["content"] == "done"


def test_each_turn_trains_its_reasoning_though_later_contexts_drop_it():
    messages = [user("a"), reply("b", thinking="why"), user("c"), reply("d", reasoning="so")]
    first, second = texts({"messages": messages}, templates.QWEN_TAGS)
    assert "".join(first).endswith(f"assistant\n<think>\nwhy\n</think>\n\nb{END}")
    assert "why" not in second[0]
    assert "".join(second).endswith(f"assistant\n<think>\nso\n</think>\n\nd{END}")


@pytest.mark.parametrize(
    "message",
    [reply("4", reasoning_content="why"), reply("<think>why</think>4"), reply("why</think>4")],
)
def test_reasoning_that_the_template_opens_and_then_strips_is_trained(message):
    template = templates._turns(content="{{ m.content.split('</think>')[-1] }}", opened="<think>\n")
    ((context, trained),) = texts({"messages": [user("hi"), message]}, template)
    assert (context, trained) == (ONE_TURN[0][0] + "<think>\n", f"why\n</think>\n\n4{END}")


def test_a_template_that_writes_no_stop_token_still_teaches_the_model_to_stop():
    row = {"messages": [user("a"), reply("b"), user("c"), reply("d")]}
    assert [text for _, text in texts(row, tokenizer=tiny.make_tokenizer())] == ["b</s>", "d</s>"]
    roles = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    roles += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    assert [text for _, text in texts(row, roles, stops=["<|user|>"])] == ["b<|user|>", "d<|user|>"]


def test_a_reply_ends_at_the_templates_stop_token_and_not_at_one_that_it_quotes():
    always_opens = templates.NO_TOOLS.replace("if add_generation_prompt", "if true")
    row = {"prompt": "hi", "completion": f"write {END} last"}
    assert texts(row, always_opens)[0][1] == f"write {END} last{END}"


def test_calls_that_the_template_leaves_out_are_refused():
    row = {"messages": [user("hi"), reply("", tool_calls=[CALL, CALL])], "tools": [ADD]}
    with pytest.raises(InputError, match="leaves out a tool call in message 2"):
        texts(row, templates.HARMONY)


def test_raw_text_has_one_opening_token_and_an_end():
    row = {"prompt": "1+1=", "completion": "2"}
    assert texts(row, tokenizer=tiny.make_tokenizer(None)) == [("<s>1+1=", "2</s>")]


def test_a_long_row_is_refused_or_skipped_and_never_cut():
    rows = [{"prompt": "hi", "completion": "x" * size} for size in [5] * 300 + [90, 10**6]]
    with pytest.raises(InputError, match=r"row 300: it has 134 tokens.* 2 of 302 rows are too"):
        demonstrations(rows, max_episode_tokens=100)
    kept, _ = demonstrations(rows, max_episode_tokens=100, skip_long_prompts=True)
    assert kept.rows.tolist() == list(range(300))
    assert "skipped 2 of 302 rows" in kept.notes[0]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "hi", "response": "4"}, "neither 'messages' nor 'completion'.*completion_key"),
        ({"prompt": "hi", "completion": " "}, "'completion' is empty"),
        ({"messages": [user("hi")]}, "no reply of the assistant's"),
        ({"messages": [user("a"), {"role": "gpt", "content": "b"}]}, "role 'gpt' in message 2"),
        ({"messages": [reply("hi")]}, "has no prompt"),
        ({"messages": [{"from": "human", "value": "hi"}]}, 'no "role" in message 1'),
        ({"messages": str([user("hi"), reply("4")])}, "not valid JSON.*from pandas"),
        ({"messages": [user("hi"), reply([{"type": "image"}])]}, "only text is trained on"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_refused_with_its_place(row, said):
    with pytest.raises(InputError, match=f"row 1: .*{said}"):
        demonstrations([{"prompt": "a", "completion": "b"}, row])
