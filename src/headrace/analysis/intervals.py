"""Estimates of accuracy, and their 95% intervals."""

import math
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def pass_at(k: int, samples: int, right: int) -> float:
    """The unbiased estimate that at least one of k samples is right (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def wilson(share: float, rows: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a share.

    It counts rows, since a row's samples are not independent. With several samples to a row, the
    interval is therefore somewhat too wide.
    """
    correction = _Z**2 / rows
    centre = (share + correction / 2) / (1 + correction)
    margin = math.sqrt(correction * share * (1 - share) + correction**2 / 4) / (1 + correction)
    return max(centre - margin, 0), min(centre + margin, 1)
