"""The metrics of an evaluation."""

import pytest

from headrace.analysis.intervals import pass_at, wilson


def test_pass_at_k_and_its_interval():
    assert pass_at(2, samples=4, right=1) == 0.5
    assert pass_at(4, samples=4, right=1) == 1
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
