"""The order of a mix's rows, and drawing by difficulty."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.schedule import Outcome
from headrace.core.types import Group
from headrace.llm.order import Mix, RowOrder


def order_of(sizes, weights=None, state=None, **options):
    rows = {name: np.arange(size) for name, size in sizes.items()}
    options = {"by_difficulty": False, "max_staleness": 0} | options
    return RowOrder(rows, weights or dict.fromkeys(sizes, 1), 0, state=state or {}, **options)


def play(order, ids, gives_gradient):
    """Draw and end one group at a time, and return the draws."""
    draws = []
    for group in ids:
        draws.append(draw := order.draw(group))
        outcome = Outcome.GRADIENT if gives_gradient(draw) else Outcome.ZERO_VARIANCE
        order.end_step([Group(group, outcome, 0, [], None, about=draw._asdict())])
    return draws


def test_three_to_one_holds_in_every_four_draws():
    mix = Mix({"a": 3, "b": 1})
    assert [mix.at(n)[0] for n in range(12)] == list("aaba" * 3)
    assert mix.at(4 * 10**12 + 2) == ("b", 10**12)


@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=6))
def test_each_source_counts_its_draws_from_zero_and_stays_near_its_share(weights):
    mix, counts = Mix({str(n): weight for n, weight in enumerate(weights)}), Counter()
    for position in range(40):
        source, count = mix.at(position)
        assert count == counts[source]
        counts[source] += 1
    for n, weight in enumerate(weights):
        assert abs(counts[str(n)] - 40 * weight / sum(weights)) <= len(weights) / 2


def test_one_source_keeps_the_order_of_the_first_release():
    expected = np.random.default_rng([0, 0, 1]).permutation(np.arange(7)).tolist()
    assert [order_of({"": 7}).draw(group).row for group in range(7, 14)] == expected


def test_each_source_has_its_own_epochs():
    order = order_of({"a": 6, "b": 5}, {"a": 3, "b": 1})
    draws = [order.draw(group) for group in range(40)]
    for source, size, epochs in [("a", 6, 5), ("b", 5, 2)]:
        for epoch in range(epochs):
            rows = [d.row for d in draws if (d.source, d.epoch) == (source, epoch)]
            assert sorted(rows) == list(range(size))
    assert [order.epoch(group) for group in (18, 19, 39)] == [0, 1, 2]
    assert order.state() == {}


@pytest.mark.parametrize(
    ("sizes", "is_live"),
    [
        ({"": 100}, lambda draw: draw.row < 30),
        ({"live": 30, "dead": 70}, lambda draw: draw.source == "live"),
    ],
)
def test_rows_without_a_gradient_are_drawn_in_one_epoch_of_ten(sizes, is_live):
    order = order_of(sizes, sizes, by_difficulty=True)
    assert sum(map(is_live, play(order, range(200), is_live))) == 60
    later = play(order, range(200, 200 + 370), is_live)
    times = Counter((is_live(draw), draw.source, draw.row) for draw in later)
    assert len(times) == 100
    assert {(live, count) for (live, *_), count in times.items()} == {(True, 10), (False, 1)}


def test_a_row_that_gives_a_gradient_again_is_drawn_in_every_epoch():
    order = order_of({"": 20}, by_difficulty=True)
    play(order, range(60), lambda draw: False)
    assert order.rarely_drawn("") == 20
    play(order, range(60, 300), lambda draw: True)
    assert order.rarely_drawn("") == 0


def test_a_restored_order_goes_on_exactly_and_keeps_the_rows_of_open_groups():
    def is_live(draw):
        return draw.row % 3 == 0

    sizes = {"a": 9, "b": 4}
    order = order_of(sizes, by_difficulty=True)
    play(order, range(50), is_live)
    unfinished = [order.draw(group) for group in (50, 51, 52)]
    restored = order_of(sizes, state=json.loads(json.dumps(order.state())), by_difficulty=True)
    assert [restored.draw(group) for group in (50, 51, 52)] == unfinished
    assert play(restored, range(50, 90), is_live) == play(order, range(50, 90), is_live)


def test_a_group_keeps_its_row_for_as_long_as_it_may_wait_in_the_buffer():
    order = order_of({"": 50}, by_difficulty=True, max_staleness=3)
    order.draw(0)
    play(order, range(1, 8), lambda draw: True)
    assert order.state()["open"] == {"0": 0}
    play(order, [8], lambda draw: True)
    assert order.state()["open"] == {}
