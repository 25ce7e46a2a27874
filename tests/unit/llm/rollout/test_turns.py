"""What happens between two turns: the chat template, the tools and the scoring of an answer."""

import asyncio
import json

import pytest

import tiny
from headrace.config.llm import LLMConfig
from headrace.llm.data.chat import Chat
from headrace.llm.envs.tools import Toolbox, calculator
from headrace.llm.rewards.builtin import BUILTINS
from headrace.llm.rollout.conversation import Conversation
from headrace.llm.types import Completion, PromptTask, Trajectory, Turn

WITH_TOOLS = (
    "<s>{{ tools | tojson }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}\n{% endfor %}a:"
)


def chat(template, tools=(), added_tokens=()):
    llm = LLMConfig(model="m", data="d", reward="r", tools="calculator")
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(list(added_tokens))
    return Chat(tokenizer, llm, tools)


def conversation(subject):
    """A conversation that has had one turn, in which the model said "ab" a letter at a time."""
    asked = [{"role": "user", "content": "hi"}]
    trajectory = Trajectory(messages=list(asked), prompt_messages=1)
    task = PromptTask(request=None, row={}, messages=asked, max_episode_tokens=100)
    talk = Conversation(subject, task, trajectory, frozenset([tiny.EOS]))
    said = tiny.make_tokenizer().encode("ab", add_special_tokens=False)
    talk.add_turn(Turn(talk.context(), Completion([*said, tiny.EOS]), "ab"), (), has_tools=False)
    return talk, trajectory.messages


def test_sampled_ids_are_kept_unless_the_template_rewrites_them():
    for template, expected in [(tiny.TEMPLATE, "ab"), (tiny.FORGETFUL_TEMPLATE, "")]:
        # "ab" now encodes differently from its sample.
        talk, messages = conversation(chat(template, added_tokens=["ab"]))
        messages.append({"role": "user", "content": "so"})
        assert tiny.make_tokenizer().decode(talk.context()) == f"<s>u:hi\na:{expected}\nu:so\na:"


def test_a_template_may_forget_earlier_turns_but_not_the_newest_reply():
    template = "{% for m in messages[-1:] if m.role == 'user' %}{{ m.content }}{% endfor %}"
    talk, messages = conversation(chat(template))
    messages.append({"role": "user", "content": "so"})
    assert tiny.make_tokenizer().decode(talk.context()) == "so"
    messages[-1]["role"] = "judge"
    with pytest.raises(ValueError, match="leaves out message 3, of the role 'judge'"):
        talk.context()


def add(a: int, b: int = 1):
    """Adds."""
    return {"sum": a + b}


async def shout(text):
    return text.upper()


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


@pytest.mark.parametrize(
    ("said", "replies"),
    [
        (f"<tool_call>\n{call('add', a='2', b=3)}\n</tool_call>", ['{"sum": 5}']),
        (f"[TOOL_CALLS][{call('add', a=1)}, {call('shout', text='a')}]", ['{"sum": 2}', "A"]),
        ('{"name": "calculator", "parameters": {"expression": "0.1 + 0.2"}}', ["0.3"]),
        (call("calculator", expression="1/0"), ["Error: ZeroDivisionError"]),
        (call("add"), ["Error: a: Missing"]),
        (call("ad", a=1), ["Error: there is no tool 'ad'; did you mean add?"]),
        ('<tool_call>{"name": "add", ', ["Error: a call is one JSON object"]),
        (f"<think>{call('add', a=1)}</think>It is 2.", []),
    ],
)
def test_tools_answer_calls_and_mistakes_and_end_at_a_plain_reply(said, replies):
    toolbox = Toolbox([add, shout, "calculator"])
    reply = chat(tiny.TEMPLATE, toolbox.schemas).parse(said, [], lenient=True)
    messages, _, done = asyncio.run(toolbox.step(reply.message))
    told = [reply.error] if reply.error else [message["content"] for message in messages]
    assert [text[: len(r)] for text, r in zip(told, replies, strict=True)] == replies
    assert reply.error or done == (not replies)


@pytest.mark.parametrize("expression", ["__import__('os').getpid()", "9**9**9", "'a' * 9", "True"])
def test_the_calculator_runs_nothing(expression):
    with pytest.raises(ValueError, match="only numbers"):
        calculator(expression)


@pytest.mark.parametrize("template", [WITH_TOOLS, tiny.TEMPLATE], ids=["own", "explained"])
def test_the_model_is_told_of_its_tools_whether_or_not_its_template_can(template):
    subject = chat(template, Toolbox([add]).schemas)
    text = subject.prompt_text([{"role": "user", "content": "?"}, {"role": "tool", "content": "5"}])
    assert '"description": "Adds."' in text
    assert '"required": ["a"]' in text
    assert ("t:5" if template == WITH_TOOLS else "u:<tool_response>5") in text


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        (r"so it is \boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{2x + 2}", "2(x+1)", 1),
        ("The answer is 72.", "48 + 24 = 72\n#### 72", 1),
        (r"\boxed{\sqrt{3}}", r"\sqrt{2}", 0),
    ],
)
def test_maths(completion, answer, right):
    assert BUILTINS["math"].score("answer", completion, {"answer": answer}) == right
