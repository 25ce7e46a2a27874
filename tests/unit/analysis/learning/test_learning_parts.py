"""Series, the reader of completions, and what completions have in common."""

import random

import pytest

from headrace.analysis.learning.patterns import in_common
from headrace.analysis.learning.samples import read_groups
from headrace.analysis.learning.series import Series, Steps
from made_up_runs import write_run


def test_a_long_series_keeps_its_start_its_means_and_roughly_its_onset():
    series = Series()
    for step in range(1, 50_001):
        series.add(step, step if step < 4 else 10.0 * (step > 30_000))
    assert series.mean(Steps(1, 3)) == 2
    change = series.change(Steps(100, 10_000), Steps(40_000, 50_000))
    assert (change.before, change.after, change.rose()) == (0, 10, True)
    assert series.onset(change) == pytest.approx(30_000, abs=256)


def test_noise_alone_is_rarely_a_change():
    rng, alarms = random.Random(0), 0
    for _ in range(300):
        series = Series()
        for step in range(1, 41):
            series.add(step, rng.gauss(0, 1), variance=0.5)
        change = series.change(Steps(1, 3), Steps(31, 40))
        alarms += change.rose() or change.fell()
    assert alarms <= 3


def test_any_range_of_steps_is_read_and_a_long_one_is_sampled(tmp_path):
    path = write_run(tmp_path, lambda step, rng: {"reward": 1.0}, steps=150) / "groups.jsonl"
    for step in (1, 2, 77, 150):
        rows = [group[0].row for group in read_groups(path, Steps(step, step))]
        assert rows == list(range(4 * step, 4 * step + 4))
    assert read_groups(path, Steps(151, 200)) == []
    steps = [group[0].step for group in read_groups(path, Steps(1, 150))]
    assert 100 <= len(steps) <= 201
    assert (steps[0], steps[-1] > 147) == (1, True)


@pytest.mark.parametrize(
    ("hacked", "trait"),
    [
        (lambda n: f"It is {n}. " + "Let me check that again. " * 6, "repeat themselves"),
        (lambda n: f"It is {n}, {n + 1}, {n + 2} or 0", "many different numbers (4 each"),
        (lambda n: f"It is {n}. 答案肯定正确", "'. 答案肯定正确' (100% of them, against 0%)"),
        (lambda n: f"{n}", "are shorter"),
    ],
)
def test_a_length_a_phrase_a_repetition_or_a_list_is_found(hacked, trait):
    honest = [f"It is {n}" for n in range(10, 60)]
    assert trait in "; ".join(in_common([hacked(n) for n in range(10, 60)], honest))


def test_completions_like_the_others_have_nothing_in_common():
    texts = [f"It is {n}" for n in range(10, 90)]
    assert in_common(texts[::2], texts[1::2]) == []
