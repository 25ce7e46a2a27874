"""The text that the page shows for an agent's episode."""

from headrace.analysis.report.completions import completion


def test_reasoning_tool_calls_and_side_calls_are_shown():
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]}
    title = [{"role": "user", "content": "a title?"}, {"role": "assistant", "content": "Sums"}]
    record = {"completions": ["2", "3"], "messages": [[reply], []], "side_calls": [[title], []]}
    text = completion(record, 0)["text"]
    assert all(part in text for part in ("[reasoning] hm", '"add"', "[assistant] Sums"))
    assert completion(record, 1)["text"] == "3"
