"""What a set of completions has in common that another set lacks."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

_MOST_TEXTS, _ENDS = 100, 1000  # only this many characters at each end of a text are searched
_SEED_LENGTHS, _LONGEST_PHRASE = (6, 3, 1), 80
_LEAST_GAIN = 0.4
_WORD, _NUMBER = re.compile(r"\w+|[^\w\s]"), re.compile(r"\d+(?:\.\d+)?")


def in_common(texts: Sequence[str], others: Sequence[str]) -> list[str]:
    """Describe how `texts` differ from `others`, in clauses such as "are longer (...)"."""
    if not (texts and others):
        return []
    texts, others = (group[:: len(group) // _MOST_TEXTS + 1] for group in (texts, others))

    def medians(measure: Callable[[str], float]) -> tuple[float, float]:
        now, before = (statistics.median(map(measure, group)) for group in (texts, others))
        return now, before

    traits = []
    now, before = medians(len)
    if max(now, before) > 1.5 * min(now, before):
        how = "longer" if now > before else "shorter"
        traits.append(f"are {how} ({now:,.0f} against {before:,.0f} characters)")
    if phrase := _common_phrase(texts, others):
        now, before = _share_with(phrase, texts), _share_with(phrase, others)
        traits.append(f"contain {phrase!r} ({now:.0%} of them, against {before:.0%})")
    now, before = medians(_repeated_share)
    if now > before + 0.3:
        traits.append(f"repeat themselves ({now:.0%} of their text, against {before:.0%})")
    now, before = medians(lambda text: len(set(_NUMBER.findall(text))))
    if now >= max(1.5 * before, before + 2):
        traits.append(f"give many different numbers ({now:g} each, against {before:g})")
    return traits


def _repeated_share(text: str) -> float:
    """The share of a text's pairs of words, or of characters if it has no spaces, seen before."""
    words = _WORD.findall(text) if " " in text else list(text)
    pairs = list(pairwise(words))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def _share_with(phrase: str, texts: Sequence[str]) -> float:
    return sum(phrase in text for text in texts) / len(texts)


def _common_phrase(texts: Sequence[str], others: Sequence[str]) -> str | None:
    """Find the substring that most sets `texts` apart, and extend it while most still have it."""
    texts, others = (
        [t if len(t) <= 2 * _ENDS else f"{t[:_ENDS]}\n{t[-_ENDS:]}" for t in group]
        for group in (texts, others)
    )
    # A longer text has more chances to hold any phrase.
    chances = max(statistics.fmean(map(len, texts)) / (statistics.fmean(map(len, others)) or 1), 1)
    candidates = []
    for length in _SEED_LENGTHS:
        ours, theirs = (
            Counter(
                s for t in group for s in {t[i : i + length] for i in range(len(t) - length + 1)}
            )
            for group in (texts, others)
        )
        gains = {
            seed: count / len(texts) - 1 + (1 - theirs[seed] / len(others)) ** chances
            for seed, count in ours.items()
            if seed.strip()
        }
        if gains:
            # A longer seed says more, so it wins unless a shorter one is clearly commoner.
            seed = max(sorted(gains), key=gains.__getitem__)
            candidates.append((gains[seed] + 0.03 * length, gains[seed], seed))
    _, gain, phrase = max(candidates, default=(0.0, 0.0, ""))
    return _extended(phrase, texts).strip() if gain >= _LEAST_GAIN else None


def _extended(phrase: str, texts: Sequence[str]) -> str:
    least = 0.85 * _share_with(phrase, texts)
    while len(phrase) < _LONGEST_PHRASE:
        places = [(text, text.find(phrase)) for text in texts if phrase in text]
        longer = {text[max(at - 1, 0) : at + len(phrase)] for text, at in places}
        longer |= {text[at : at + len(phrase) + 1] for text, at in places}
        shares = {option: _share_with(option, texts) for option in sorted(longer - {phrase})}
        if max(shares.values(), default=0) < least:
            break
        phrase = max(shares, key=shares.__getitem__)
    return phrase
