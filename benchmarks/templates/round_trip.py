"""Renders tool calls through each chat template in a folder, and parses them back.

    python benchmarks/templates/round_trip.py FOLDER

The folder holds `*.jinja` files, such as TRL's `trl/chat_templates/` or llama.cpp's
`models/templates/`. It prints a row for each, and exits with 1 if one is accepted and then fails.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headrace.config.llm import LLMConfig
from headrace.llm.data.calls import new_call, with_ids
from headrace.llm.data.chat import Chat

ARGUMENTS = {
    "digits": ("string", "21"),
    "word": ("string", "true"),
    "code": ("string", 'def f(x):\n    return {"a": x < 1, \'é\': "日本\\n"}\n'),
    "count": ("integer", 21),
    "ratio": ("number", 0.5),
    "flag": ("boolean", True),
    "items": ("array", [1, "two", None]),
    "nested": ("object", {"a": {"b": [False, "</x>"]}}),
}
PROPERTIES = {key: {"type": kind, "description": key} for key, (kind, _) in ARGUMENTS.items()}
FUNCTIONS = {"run": PROPERTIES, "get-time": {}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": properties, "required": []},
        },
    }
    for name, properties in FUNCTIONS.items()
]
CALLS = [
    new_call("run", {key: value for key, (_, value) in ARGUMENTS.items()}),
    new_call("get-time", {}),
]
ASKED = {"role": "user", "content": "Go."}


def byte_tokenizer(template: str) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>"
    )


def check(chat: Chat) -> None:
    """Raise `ValueError` unless each call is read back, and a conversation can go on after it."""
    prompt = chat.render([ASKED])
    (context,) = chat.encode([prompt])
    plain = chat.render([ASKED, {"role": "assistant", "content": "@"}], generation_prompt=False)
    talk: list[dict[str, Any]] = [ASKED]
    for call in CALLS:
        (made,) = with_ids([call], len(talk))
        said = {"role": "assistant", "content": "", "tool_calls": [made]}
        whole = chat.render([ASKED, said], generation_prompt=False)
        whole = whole.removesuffix(plain.rpartition("@")[2])
        # The reply is the forced opening, and then the rest of what the template wrote.
        name = call["function"]["name"]
        reply = chat.parse(chat.call_opening(None) + whole[whole.rindex(name) :], context)
        if reply.message.get("tool_calls") != [call]:
            raise ValueError(f"read back {reply}")
        result = {"role": "tool", "name": name, "content": "Done.", "tool_call_id": made["id"]}
        talk += [said | {"reasoning_content": "Hm."}, result]
    both = with_ids(CALLS, 0)
    talk.append({"role": "assistant", "content": "", "tool_calls": both})
    talk += [result | {"tool_call_id": call["id"]} for call in both]
    talk += [{"role": "assistant", "content": "?"}, {"role": "tool", "name": "", "content": "No."}]
    chat.render(talk, len(talk) - 1)


def verdict(template: str) -> str:
    try:
        chat = Chat(byte_tokenizer(template), LLMConfig(model="m", data="d", reward="r"))
        chat = chat.with_tools(TOOLS)
        chat.render([ASKED])
    except ValueError as refusal:
        return f"refused: {refusal}"
    try:
        check(chat)
    except ValueError as problem:
        return f"FAILED: {problem}"
    form = "system text" if chat.added_text else repr(chat.call_opening("run"))
    return f"ok: {form}" + ("; rewrites history" if chat.history_note() else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    if not (paths := sorted(parser.parse_args().folder.glob("*.jinja"))):
        parser.error("the folder has no *.jinja file")
    verdicts = {path.stem: verdict(path.read_text(encoding="utf-8")) for path in paths}
    for name, text in verdicts.items():
        print(f"{name:<40} {text}")
    return int(any(text.startswith("FAILED") for text in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
