"""One conversation, decoded from the token ids that the model was given and sampled."""

import itertools
from typing import Any

from headrace.llm.types import Trajectory
from headrace.probe.llm.sampling import Sampled
from headrace.probe.report import ProbeReport, escaped

_OPEN, _CLOSE = "[[[", "]]]"
_REWRITTEN = "\n\nthe chat template rewrites the history, so the next turn is given this:\n\n"
_BRANCHED = "\n\nthe agent's next call does not extend that text, and is given this:\n\n"


def report_conversation(
    report: ProbeReport, sampled: Sampled, tokenizer: Any, *, has_agent: bool = False
) -> None:
    """Add the episode with the most turns, among those that are in the loss if there are any."""
    group, episode = max(
        ((group, episode) for group in sampled.groups for episode in group.payload),
        key=lambda pair: _rank(pair[1]),
    )
    row, trained = sampled.tasks[group.id].about["row"], episode.advantage is not None
    sequences = [
        _parts(tokens, is_sampled, tokenizer, trained) for tokens, is_sampled in _sequences(episode)
    ]
    text = (_BRANCHED if has_agent else _REWRITTEN).join(
        "".join(_OPEN + p["text"] + _CLOSE if p["trained"] else p["text"] for p in parts)
        for parts in sequences
    )
    marks = f"trained tokens are between {_OPEN} and {_CLOSE}"
    title = f"row {row}, as the model sees it; {marks if trained else 'it is left out of the loss'}"
    report.conversation = f"{title}:\n\n{text}"
    report.record(
        conversation={"row": row, "reward": episode.reward, "text": text, "sequences": sequences}
    )


def _rank(episode: Trajectory) -> tuple[Any, ...]:
    in_loss, has_ended = episode.advantage is not None, episode.finish_reason == "stop"
    return in_loss, len(episode.turns), has_ended, episode.advantage or 0


def _sequences(episode: Trajectory) -> list[tuple[list[int], list[bool]]]:
    """Return each sequence's tokens, and whether each was sampled. A turn may extend the last."""
    sequences: list[tuple[list[int], list[bool]]] = []
    for turn in episode.turns:
        is_sampled: list[bool] = []
        if sequences and turn.context[: len(sequences[-1][0])] == sequences[-1][0]:
            _, is_sampled = sequences.pop()
        is_sampled += [False] * (len(turn.context) - len(is_sampled))
        is_sampled += [True] * len(turn.completion.tokens)
        sequences.append((turn.context + turn.completion.tokens, is_sampled))
    return sequences


def _parts(
    tokens: list[int], is_sampled: list[bool], tokenizer: Any, trained: bool
) -> list[dict[str, Any]]:
    """Each part is decoded after all before it, since a tokenizer may drop a leading space."""
    parts, end, before = [], 0, ""
    for by_model, run in itertools.groupby(is_sampled):
        end += (count := len(list(run)))
        text = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        part, before = escaped(text[len(before) :]), text
        parts.append({"text": part, "tokens": count, "trained": by_model and trained})
    return parts
