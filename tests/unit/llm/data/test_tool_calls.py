"""Each family's calls are parsed back from what its template writes."""

import json

import pytest
from support import templates
from support.templates import WITH_CALLS, chat

from headrace.errors import InputError
from headrace.llm.data import arguments
from headrace.llm.data.calls import new_call, with_ids
from headrace.llm.data.template import Template

OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}
VALUES = {
    "digits": ({"type": "string"}, "21"),
    "word": (OPTIONAL, "true"),
    "nothing": (OPTIONAL, None),
    "level": ({"$ref": "#/$defs/Level"}, "1"),
    "code": ({"type": "string"}, '\n  if a < b:\n\tf("é", \'</parameter>\', "</tool_call>")\n'),
    "count": ({"type": "integer"}, -21),
    "flag": ({"type": "boolean"}, False),
    "items": ({"type": "array"}, [1, "two", None]),
    "nested": ({"type": "object"}, {"a": {"b": [True, "</arg_value>"]}}),
    "untyped": ({}, 0.5),
}
PARAMETERS = {
    "properties": {key: schema for key, (schema, _) in VALUES.items()},
    "$defs": {"Level": {"enum": ["1", "2"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "run", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get-time"}},
]
RUN = new_call("run", {key: value for key, (_, value) in VALUES.items()})
TIME = new_call("get-time", {})
ASKED = {"role": "user", "content": "Go."}
ALL = WITH_CALLS | {"system-text": templates.NO_TOOLS}
CHATS = {name: chat(template, TOOLS) for name, template in ALL.items()}
every_form = pytest.mark.parametrize("subject", CHATS.values(), ids=CHATS)


def said(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def written(subject, message):
    """What the model would sample for this message, without its stop token."""
    whole = subject.render([ASKED, message], generation_prompt=False)
    text = whole.removeprefix(subject.render([ASKED])).removesuffix(templates.END + "\n")
    return text.removesuffix("<|call|>").removesuffix("<|return|>")


def parsed(subject, text, **options):
    return subject.parse(text, subject.encode([subject.render([ASKED])])[0], **options)


@every_form
@pytest.mark.parametrize("call", [RUN, TIME], ids=["typed", "empty"])
def test_a_call_is_read_back_with_its_reasoning_apart(subject, call):
    message = said(reasoning_content="Hm.", tool_calls=[call])
    text = written(subject, message)
    assert (reply := parsed(subject, text)).message == message
    assert reply.error is None


@pytest.mark.parametrize("name", sorted(ALL.keys() - {"llama", "harmony"}))
def test_several_calls_are_read_with_the_text_before_them(name):
    message = said("Let me see.", tool_calls=[TIME, RUN])
    assert parsed(CHATS[name], written(CHATS[name], message)).message == message


@every_form
def test_a_forced_opening_is_the_start_of_the_templates_own_call(subject):
    text = written(subject, said(tool_calls=[RUN]))
    assert text.startswith(subject.call_opening("run"))
    assert text.removeprefix(subject.call_opening(None)).startswith("run")
    assert "run" in subject.call_opening("run")


@every_form
def test_a_malformed_call_gets_an_error_that_shows_the_form(subject):
    reply = parsed(subject, subject.call_opening("run") + "{digits: 21")
    assert "tool_calls" not in reply.message
    assert subject.call_opening(None).rpartition("</think>")[2].strip(' \n"') in reply.error
    subject.render([ASKED, reply.message, {"role": "tool", "name": "", "content": reply.error}], 2)


@pytest.mark.parametrize("value", ["NaN", "1e999", '"\\ud800"', "9" * 5000, "[" * 200 + "]" * 200])
def test_arguments_that_cannot_be_passed_on_are_malformed(value):
    text = f'<tool_call>{{"name": "run", "arguments": {{"count": {value}}}}}</tool_call>'
    assert "malformed" in parsed(CHATS["hermes"], text).error


@every_form
def test_a_call_to_a_tool_that_was_not_offered_gets_an_error(subject):
    reply = parsed(subject, written(subject, said(tool_calls=[new_call("rum", {})])))
    assert "did you mean run?" in reply.error
    assert "tool_calls" not in reply.message


@every_form
@pytest.mark.parametrize(
    "answer", ['{"name": "run", "age": 3}', 'Send {"name": "run", "parameters": {}} to it.', "{"]
)
def test_json_in_an_answer_is_no_call(subject, answer):
    reply = parsed(subject, written(subject, said(answer)))
    assert (reply.message, reply.error) == (said(answer), None)


def test_llm_tools_takes_json_without_delimiters_only_where_calls_are_json():
    bare = json.dumps(TIME["function"])
    assert parsed(CHATS["hermes"], bare, lenient=True).message["tool_calls"] == [TIME]
    assert parsed(CHATS["glm"], f"<tool_call>{bare}</tool_call>", lenient=True).error


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen-tags", "Hm.\n</think>\n\n4", said("4", reasoning_content="Hm.")),
        ("qwen-tags", "Hm, <tool_call>", said(reasoning_content="Hm, <tool_call>")),
        (
            "qwen-tags",
            "Hm.\n<tool_call><function=get-time></function></tool_call>",
            said(reasoning_content="Hm.", tool_calls=[TIME]),
        ),
        ("ministral", "[THINK]Hm.[/THINK]4", said("4", reasoning_content="Hm.")),
        ("hermes", " Write <think> first.\n", said(" Write <think> first.\n")),
        ("harmony", "<|channel|>analysis<|message|>Hm", said(reasoning_content="Hm")),
        (
            "harmony",
            "<|channel|>commentary to=functions.get-time <|constrain|>json<|message|>{}",
            said(tool_calls=[TIME]),
        ),
        ("llama", '<|python_tag|>{"name": "get-time", "parameters": {}}', said(tool_calls=[TIME])),
        ("hermes", '<tool_call>{"name": "get-time", "arguments": "{}"}', said(tool_calls=[TIME])),
    ],
)
def test_replies_as_models_write_them(name, text, expected):
    assert parsed(CHATS[name], text).message == expected


@every_form
def test_an_agents_own_history_is_rendered_whatever_its_ids(subject):
    calls = [new_call("run", {"digits": text}) | {"id": f"call_{text}"} for text in ("aa", "bb")]
    results = [
        {"role": "tool", "name": "run", "tool_call_id": f"call_{text}", "content": text.upper()}
        for text in ("bb", "aa")
    ]
    text = subject.render([ASKED, said("So.", reasoning_content="Hm.", tool_calls=calls), *results])
    assert all(part in text for part in ("aa", "bb", "AA", "BB", "Hm."))


def test_ids_are_repeatable_and_distinct():
    ids = [call["id"] for seed in (1, 2, 1) for call in with_ids([TIME, TIME], seed)]
    assert ids[:2] == ids[4:]
    assert len(set(ids)) == 4
    assert all(len(made) == 9 and made.isalnum() for made in ids)


def test_a_form_with_no_parser_is_refused_unless_its_calls_are_never_run():
    with pytest.raises(InputError, match=r"writes a tool call as '<call>example_tool\("):
        chat(templates.PYTHONIC, TOOLS)
    with pytest.raises(ValueError, match="cannot parse"):
        chat(templates.PYTHONIC).with_tools(TOOLS)
    assert "get-time" in chat(templates.PYTHONIC).for_row({"tools": TOOLS}).prompt_text("Go.")


def test_the_system_text_suits_a_template_with_no_system_role_whose_roles_alternate():
    template = templates.NO_TOOLS.replace(
        "{{ m.content }}",
        "{{ m.content if m.role == loop.cycle('user', 'assistant') else raise_exception('no') }}",
    )
    subject, result = chat(template, TOOLS), {"role": "tool", "content": "noon"}
    text = subject.render([ASKED, said(tool_calls=[TIME, TIME]), result, result])
    assert subject.added_text in text
    assert text.count("<tool_response>noon") == 2


@pytest.mark.parametrize(
    ("name", "change"),
    [("hermes", None), ("qwen-tags", "drops the reasoning"), ("harmony", "drops the reasoning")],
)
def test_a_note_says_if_the_template_rewrites_history(name, change):
    note = CHATS[name].history_note()
    assert change in note if change else note is None


def test_a_growing_conversation_is_rendered_once_a_turn(monkeypatch):
    subject, talk, rendered = chat(templates.HERMES, TOOLS), [ASKED], []

    def apply(self, messages, options, apply=Template.apply):
        rendered.append(len(messages))
        return apply(self, messages, options)

    monkeypatch.setattr(Template, "apply", apply)
    for _ in range(20):
        talk += [said(tool_calls=[TIME]), {"role": "tool", "content": "noon"}]
        rendered.clear()
        subject.with_tools(TOOLS).render(talk, len(talk) - 1)
    assert rendered == [len(talk)]


def test_broken_json_is_not_decoded_again_from_each_brace(monkeypatch):
    starts = []

    def raw_decode(text, at, decode=arguments._DECODER.raw_decode):
        starts.append(at)
        return decode(text, at)

    monkeypatch.setattr(arguments._DECODER, "raw_decode", raw_decode)
    assert "tool_calls" not in parsed(CHATS["hermes"], '{"a" ' * 10_000, lenient=True).message
    assert 0 < len(starts) <= 100
