"""The built-in `format` reward, for replies whose first tag may be in the prompt."""

import re

from headrace.llm.types import Row

_OPENED_AT_THE_END = re.compile(r"<[\w:]+>\s*\Z")
_OPENED_AT_THE_START = re.compile(r"\s*(<[\w:]+)>")
_THINKING_CLOSED = re.compile(r"</([\w:]*(?:think|thought)\w*)>\s*\Z")


def has_format(pattern: str, completion: str, row: Row, prefill: str = "") -> float:
    """Match the completion alone, or with its prefill if the pattern names the prefill's tag."""
    replies = [completion]
    if (tag := _OPENED_AT_THE_START.match(prefill)) and tag[1] in pattern:
        replies.append(prefill + completion)
    return float(any(re.fullmatch(pattern, reply.strip(), re.DOTALL) for reply in replies))


def open_tag(context: str) -> str:
    """The opening tag that a context ends with, if any, and the space after it."""
    return tag[0] if (tag := _OPENED_AT_THE_END.search(context)) else ""


def format_notes(pattern: str, prompt: str, source: str) -> list[str]:
    """Warn if the prompt closes a reasoning block that the pattern expects in the reply."""
    if not ((closed := _THINKING_CLOSED.search(prompt)) and f"/{closed[1]}" in pattern):
        return []
    return [
        f"the format reward cannot be earned on {source}: llm.format_pattern expects a "
        f"<{closed[1]}> block in the reply, and the prompt already closes it. Turn thinking on, as "
        "with llm.chat_template_args.enable_thinking=true, or take the block out of the pattern"
    ]
