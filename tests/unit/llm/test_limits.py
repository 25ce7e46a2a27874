"""A huge, deep or undecodable value is cut, replaced or refused where it enters."""

import asyncio
import functools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import tiny
from headrace import InputError
from headrace.config.llm import LLMConfig
from headrace.diagnose.failure import Cause
from headrace.llm.data.chat import Chat
from headrace.llm.data.prompts import Prompts
from headrace.llm.data.reading import read_dataset
from headrace.llm.data.rows import Keys
from headrace.llm.envs.server import EnvRequest, EnvServer, plan_episodes
from headrace.llm.envs.tools import Toolbox
from headrace.llm.rewards.loading import plan_rewards
from headrace.text import release
from scoring import Scorer, sample

HUGE = "x" * 9_000_000
DEEP = "nested more than 100 levels deep"


def nested_text(depth):
    return "[" * depth + "]" * depth


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth - 1), [])


def settings(**llm):
    return LLMConfig(**{"model": "m", "data": "d", "reward": "format"} | llm)


def prompts(path, **llm):
    dataset = read_dataset(str(path), "llm.data", Keys("prompt", "answer"))
    return Prompts(dataset, Chat(tiny.make_tokenizer(), settings(**llm)), 500, settings(**llm))


@pytest.mark.parametrize("depth", [100, 600, 100_000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_deep_json_in_a_row_or_a_cell_is_refused_with_the_limit(tmp_path, name, depth):
    path, row = tmp_path / name, f'{{"prompt": "a", "info": {nested_text(depth)}}}'
    if name == "a.parquet":
        info = pa.array([nested_text(depth)], pa.json_())
        pq.write_table(pa.table({"prompt": ["a"], "info": info}), path)
    elif name == "a.csv":
        path.write_text(f"prompt,chat_template_kwargs\na,{nested_text(depth + 1)}\n")
    else:
        path.write_text(f"[{row}]" if name == "a.json" else f"{row}\n")
    with pytest.raises(InputError, match=rf"{name}, (line|row) \d: .*{DEEP}"):
        prompts(path)


def test_a_row_at_the_limit_is_read(tmp_path):
    row = {"prompt": "a\0", "info": nested(99), "note": "\ud83d"}
    assert prompts(tiny.write_rows(tmp_path / "a.jsonl", [row])).dataset[0] == row


def test_parquet_with_text_that_is_not_utf_8_is_refused(tmp_path):
    text = pa.array([b"\xed\xa0\xbd"]).view(pa.string())
    pq.write_table(pa.table({"prompt": text}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 1: a text is not valid UTF-8"):
        prompts(tmp_path / "a.parquet")


def test_a_surrogate_in_a_rows_tools_does_not_reach_the_tokenizer(tmp_path):
    row = {"prompt": "a", "tools": [{"name": "f", "description": "\ud83d"}]}
    assert len(prompts(tiny.write_rows(tmp_path / "a.jsonl", [row])).rows) == 1


def test_a_huge_prompt_is_refused_or_skipped_without_being_tokenised(tmp_path, monkeypatch):
    def encode(self, texts, encode=Chat.encode):
        assert max(map(len, texts)) < 100
        return encode(self, texts)

    monkeypatch.setattr(Chat, "encode", encode)
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": HUGE}])
    with pytest.raises(InputError, match=r"line 2: .* 9,000,008 characters, and the limit is 468"):
        prompts(path)
    assert list(prompts(path, skip_long_prompts=True).rows) == [0]


def raising(error):
    raise error


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: 1e308, "1e+308, not a finite number between -1e+15 and 1e+15"),
        (lambda: -(10**5000), "not a finite number"),
        (lambda: nested(5000), "not a finite number"),
        (lambda: torch.ones(2), "not a finite number"),
        (lambda: raising(ValueError(f"\ud83d\0{HUGE}")), "ValueError: \ufffd\ufffdxx"),
        (lambda: raising(asyncio.CancelledError()), "CancelledError"),
    ],
    ids=["1e308", "long integer", "deep", "tensor", "huge error", "cancelled"],
)
def test_a_bad_reward_fails_its_completion_with_a_short_cause(make, message):
    cause = Scorer(lambda completion, row: make(), 0).submit(sample()).result()
    assert isinstance(cause, Cause)
    assert message in str(cause)
    assert len(str(cause)) < 2_100
    assert len((cause.traceback or "").encode()) < 21_000


def test_weights_and_penalties_cannot_carry_a_reward_past_the_limit():
    cause = Scorer(lambda *_: 1e15, 0, reward_weights=[2]).submit(sample()).result()
    assert "the weighted rewards add up to 2" in str(cause)
    for llm in [{"reward_weights": [-1e308]}, {"truncation_penalty": 1e308}]:
        with pytest.raises(ValueError, match=rf"{next(iter(llm))}"):
            plan_rewards(settings(**llm), 1, for_other_processes=False)


def answer(reply, opening=None):
    class Env:
        def reset(self, row):
            return opening

        def step(self, message):
            return reply, 0, False

    server = EnvServer(plan_episodes(settings(env=Env), for_other_processes=False))
    if isinstance(opened := server(EnvRequest(0, {"prompt": "a"})), Cause):
        return opened
    return server(EnvRequest(0, message={"role": "assistant", "content": "a"}))


@pytest.mark.parametrize(
    "reply",
    [
        HUGE,
        [{"role": "user", "content": "x"}] * 100_000,
        {"role": "user", "content": [{"type": "text", "text": HUGE}]},
        {"role": "tool", "content": "a", "raw": HUGE.encode()},
    ],
    ids=["text", "many messages", "parts", "another field"],
)
def test_a_huge_reply_is_cut_before_it_leaves_the_environments_process(reply):
    result = answer(reply)
    assert result.is_cut
    assert len(str(result.messages)) < 150_000
    assert "131,072 characters" in str(answer(None, opening=reply))


def test_a_deep_or_circular_reply_fails_its_episode():
    circular = []
    circular += [circular, circular]
    for content in (nested(600), circular):
        assert DEEP in str(answer({"role": "tool", "content": content}))


def test_a_tool_answers_deep_arguments_and_a_huge_error_with_a_short_one():
    def echo(value):
        return raising(ValueError(HUGE)) if value == "fail" else nested(600) if value else value

    def result(arguments):
        toolbox = Toolbox([echo])
        chat = Chat(tiny.make_tokenizer(), settings(), toolbox.schemas)
        said = chat.parse(f'<tool_call>{{"name": "echo", {arguments}}}', [], lenient=True)
        return said.error or asyncio.run(toolbox.step(said.message))[0][0]["content"]

    deep = f'{{"value": {nested_text(600)}}}'
    assert result(f'"arguments": {deep}').startswith("Error: a call is")
    for arguments in (json.dumps(deep), '{"value": 1}'):
        assert DEEP in result(f'"arguments": {arguments}')
    assert len(result('"arguments": {"value": "fail"}')) <= 2_000


@pytest.mark.skipif(release(transformers.__version__) < (5, 15), reason="it parses no tool calls")
def test_a_deep_call_that_a_response_template_parsed_is_not_passed_on():
    tokenizer = tiny.make_tokenizer()
    fields = {"tool_calls": {"open": "call", "close": "end", "repeats": True, "content": "json"}}
    tokenizer.response_template = {"start_anchor": "a:", "fields": fields}
    tokenizer.add_tokens([*'{}[]",'])
    chat = Chat(tokenizer, settings(), Toolbox(["calculator"]).schemas)

    def calls(depth):
        said = f'call{{"name":"calculator","arguments":{{"x":{nested_text(depth)}}}}}end'
        return chat.parse(said, chat.encode(["a:"])[0], lenient=True).message.get("tool_calls")

    assert calls(2)
    assert not calls(150)
    assert not calls(600)
