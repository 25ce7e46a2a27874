"""What counts as a spike in the gradient's norm."""

import math

import pytest

from headrace.core.spikes import SpikeDetector


@pytest.mark.parametrize(
    ("before", "norm", "is_spike"),
    [
        ([], math.nan, True),
        ([1], 1e6, False),
        ([1, 0, 0, 1], 100, True),
        ([1] * 7, 99, False),
        ([1] * 8, 10, True),
        ([1] * 8, 9, False),
        ([1] * 8 + [6], 11, False),
        ([6] + [1] * 50, 11, True),
    ],
)
def test_a_spike_stands_out_from_the_recent_norms(before, norm, is_spike):
    spikes = SpikeDetector()
    for earlier in before:
        spikes.add(earlier)
    assert spikes.is_spike(norm) == is_spike
