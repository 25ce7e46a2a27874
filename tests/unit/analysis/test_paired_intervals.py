import math

import pytest

from headrace.analysis.intervals import mean_interval, paired_interval


@pytest.mark.parametrize(("rows", "up", "down"), [(10, 0.1, 0), (50, 0.02, 0.02), (50, 0.3, 0.1)])
def test_the_paired_interval_covers_the_true_change(rows, up, down):
    covered = 0
    for better in range(rows + 1):
        for worse in range(rows - better + 1):
            same = rows - better - worse
            low, high = paired_interval([1] * better + [-1] * worse + [0] * same)
            ways = math.comb(rows, better) * math.comb(rows - better, worse)
            chance = ways * up**better * down**worse * (1 - up - down) ** same
            covered += chance * (low <= up - down <= high)
    assert covered > 0.94


def test_few_changed_rows_prove_nothing():
    assert paired_interval([0] * 100) == pytest.approx((-0.0272, 0.0272), abs=1e-4)
    # McNemar's exact test also needs six rows that all changed in one direction.
    assert paired_interval([1] * 5 + [0] * 95)[0] < 0 < paired_interval([1] * 6 + [0] * 94)[0]


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (7, 2.447), (10, 2.262), (101, 1.984)])
def test_the_interval_of_a_mean_uses_students_quantiles(count, t):
    assert mean_interval(0, math.sqrt(count - 1), count) == pytest.approx((-t, t), rel=1e-3)
