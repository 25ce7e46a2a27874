"""A checkpoint behind the endpoint and in the terminal, with the real SDKs."""

import io
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import anthropic
import openai
import pytest
from typer.testing import CliRunner

import tiny
from headrace import InputError
from headrace.checkpoint.manifest import find_checkpoint
from headrace.cli import app
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.serve.chat import ReplyPrinter, TerminalChat
from headrace.serve.model import loaded
from headrace.serve.server import serving

RELEASED = Path(__file__).parents[2] / "released/1"
ASKED = [{"role": "user", "content": "1+1="}]


def edited(tmp_path, old, new):
    """A copy of a released checkpoint, whose run's data, reward and base model are gone."""
    folder = shutil.copytree(RELEASED / "llm/checkpoints/step-2", tmp_path / "step-2")
    settings = folder / "config.toml"
    settings.write_text(settings.read_text().replace(old, new, 1))
    return folder


@contextmanager
def running(path, base=None, key=None):
    ended = threading.Event()
    with serving(find_checkpoint(path), base, 0, key) as served, ThreadPoolExecutor() as pool:

        def advance():
            while not ended.is_set():
                served.model.advance()

        engine = pool.submit(advance)
        try:
            yield served
        finally:
            ended.set()
            served.model.loop.call_soon_threadsafe(ended.set)
            engine.result()


@pytest.fixture(scope="module")
def served():
    with running(RELEASED / "llm") as served:
        yield served


def ask(served, messages=ASKED, key="any", **options):
    with openai.OpenAI(base_url=served.base_url, api_key=key, max_retries=0) as client:
        return client.chat.completions.create(model=served.name, messages=messages, **options)


def text(served, **options):
    return ask(served, **options).choices[0].message.content


def greedy(folder, prompt, tokens):
    words = tiny.make_tokenizer()
    ids = tiny.greedy(tiny.load_model(folder), words.encode(prompt), tokens)
    return words.decode([token for token in ids if token != tiny.EOS]).strip()


def test_both_sdks_get_the_trained_models_greedy_reply(served):
    expected = greedy(RELEASED / "llm/checkpoints/step-2/model", "u:1+1=\na:", 12)
    for sampling in ({"temperature": 0}, {"temperature": 1e-45}, {"top_p": 0}):
        assert text(served, max_tokens=12, **sampling).strip() == expected
    with anthropic.Anthropic(base_url=served.base_url, api_key="any") as client:
        reply = client.messages.create(
            model="m", messages=ASKED, max_tokens=12, extra_body={"top_k": 1}
        )
    assert reply.content[0].text.strip() == expected


def test_a_seed_repeats_a_reply_whatever_else_is_running(served):
    seeds = [-1, 1, 2, 3, None, None]
    with ThreadPoolExecutor(len(seeds)) as pool:
        replies = list(pool.map(lambda seed: text(served, seed=seed), seeds))
    assert replies[:4] == [text(served, seed=seed) for seed in seeds[:4]]
    assert len(set(replies[:4])) == 4
    assert max(map(len, replies[:4])) > 4 * len("<unk>")  # the run's llm.max_new_tokens is 4


def test_a_reply_may_fill_the_context_and_a_prompt_may_not(served):
    nearly = [{"role": "user", "content": "1" * 504}]
    assert ask(served, nearly, max_tokens=100_000, temperature=0).usage.total_tokens == 512
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        ask(served, nearly * 2)


def test_a_penalty_is_refused_by_name(served):
    with pytest.raises(openai.BadRequestError, match="presence_penalty"):
        ask(served, presence_penalty=1)


@pytest.mark.parametrize("header", ["Host", "Origin"])
def test_what_a_web_page_would_send_is_refused(served, header):
    with pytest.raises(openai.PermissionDeniedError, match=header):
        ask(served, extra_headers={header: "localhost.invalid"})
    assert ask(served, max_tokens=1, extra_headers={header: "localhost:8000"})


def test_a_request_whose_client_leaves_is_cancelled():
    with serving(find_checkpoint(RELEASED / "llm"), None, 0, None) as served:
        loop, engine = served.model.loop, served.model.engine
        body = b'{"messages": [{"role": "user", "content": "1"}]}'
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        )
        port = int(served.base_url.removesuffix("/v1").rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(f"{head}\r\n\r\n".encode() + body)
            while not engine.busy:
                loop.wait(1)
                loop.step()
        while engine.busy:  # the engine is never stepped, so only a cancellation ends this
            loop.wait(1)
            loop.step()


def test_an_adapter_is_served_on_its_moved_base_and_a_key_is_checked():
    with pytest.raises(InputError, match="--base"), running(RELEASED / "lora"):
        pass
    with running(RELEASED / "lora", str(RELEASED / "model"), key="chosen") as served:
        assert ask(served, key="chosen", max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(openai.AuthenticationError):
            ask(served)


def test_the_runs_prompt_format_applies_and_its_other_settings_are_not_read(tmp_path):
    table = "[llm.chat_template_args]"
    added = f'system_prompt = "ok"\nagent = "/gone/agent.py:run"\n{table}\nenable_thinking = false'
    folder = edited(tmp_path, table, added)
    with running(folder) as served:
        reply = ask(served, temperature=0, max_tokens=8)
    assert reply.usage.prompt_tokens == 1 + len(prompt := "s:ok\nu:1+1=\na:no")
    assert reply.choices[0].message.content.strip() == greedy(folder / "model", prompt, 8)


def test_what_cannot_be_served_is_refused(tmp_path):
    def refusal(*arguments):
        return str(CliRunner().invoke(app, list(map(str, arguments))).exception)

    assert "Gymnasium" in refusal("serve", RELEASED / "gym")
    assert "Gymnasium" in refusal("chat", RELEASED / "gym")
    raw = edited(tmp_path, "chat_template = true", "chat_template = false")
    assert "llm.chat_template=false" in refusal("serve", raw, "--port", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refusal("serve", raw, "--port", taken.getsockname()[1])
    chat = CliRunner().invoke(app, ["chat", str(raw)], input="1+1=\n")
    assert (chat.exit_code, "raw text" in chat.stderr) == (0, True)


def test_a_chat_keeps_its_conversation_until_the_context_is_full(monkeypatch, capsys):
    lines = ["111", "", "222", "9" * 600, "3" * 250, "4" * 250]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    monkeypatch.setattr("headrace.serve.model._DEFAULT_TOKENS", 4)
    saved, prompts = find_checkpoint(RELEASED / "llm"), []
    with closing(SteppedLoop()) as loop, loaded(saved, None, loop, needs_template=False) as model:
        generate = model.generate
        model.generate = lambda r: prompts.append(model.chat.decode(r.prompt)) or generate(r)
        TerminalChat(model).run()
    digits = [re.findall(r"u:(\d)\1\1", prompt) for prompt in prompts]
    assert digits == [["1"], ["1", "2"], ["1", "2", "3"], ["4"]]
    notes = capsys.readouterr().err
    assert "does not fit" in notes
    assert "6 oldest messages" in notes


def test_a_reply_is_printed_as_it_comes_with_its_reasoning_apart(capsys):
    printer, answer = ReplyPrinter(), "\x1b]0;title\x07[bold]the answer is forty-two"
    for draft in ({"content": "<th"}, {"content": "", "reasoning_content": "hm</th"}):
        printer.draft(draft)
    for end in range(len(answer)):
        printer.draft({"content": answer[:end], "reasoning_content": "hm"})
    early = capsys.readouterr()
    printer.finish({"content": answer, "reasoning_content": "hm"})
    assert early.err == "reasoning: hm\n"
    assert "[bold]the" in early.out
    assert (
        early.out + capsys.readouterr().out == "\ufffd]0;title\ufffd[bold]the answer is forty-two\n"
    )
