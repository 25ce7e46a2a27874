"""The conversation that the probe prints."""

import json

import tiny
from headrace.core.schedule import Outcome
from headrace.core.types import Group, Task
from headrace.diagnose import redact
from headrace.llm.types import Completion, Trajectory, Turn
from headrace.probe.llm.conversation import report_conversation
from headrace.probe.llm.sampling import Sampled
from headrace.probe.report import ProbeReport, quoted


def shown(*turns):
    tokenizer, report = tiny.make_tokenizer(), ProbeReport()
    tokenizer.add_tokens(["\x1b[2J", "\r", "\x9b"])

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    episode = Trajectory([Turn(ids(a), Completion(ids(b))) for a, b in turns], advantage=1.0)
    group = Group(0, Outcome.GRADIENT, 0, [1.0], [episode])
    report_conversation(report, Sampled([], 1, 1, [group], {0: Task({"row": 7}, None)}), tokenizer)
    return report


def test_turns_that_extend_each_other_are_one_sequence():
    report = shown(("<s>u:a\n", "b</s>"), ("<s>u:a\nb</s>u:c\n", "d</s>"))
    assert "<s>u:a\n[[[b</s>]]]u:c\n[[[d</s>]]]\n" in str(report)


def test_a_rewritten_history_is_shown_again():
    conversation = shown(("u:a\n", "b"), ("u:a\nu:c\n", "d")).to_json()["conversation"]
    texts = [[part["text"] for part in parts] for parts in conversation["sequences"]]
    assert texts == [["u:a\n", "b"], ["u:a\nu:c\n", "d"]]


def test_control_characters_are_spelled_out_and_secrets_are_hidden(monkeypatch):
    monkeypatch.setattr(redact, "_remembered", ("opensesame123",))
    report = shown(("use opensesame123", "\x1b[2J\r\x9b"))
    assert r"use [redacted][[[\x1b[2J\r\x9b]]]" in str(report)
    assert "sesame" not in json.dumps(report.to_json())
    assert "open" not in quoted("x" * 50 + "opensesame123" + "x" * 500)
