"""Estimates of accuracy and reward, and their 95% intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev

Z_95 = NormalDist().inv_cdf(0.975)
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}  # by the degrees of freedom


def pass_at(k: int, samples: int, right: int) -> float:
    """The unbiased estimate that at least one of k samples is right (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def wilson(share: float, rows: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a share.

    It counts rows, since a row's samples are not independent. With several samples to a row, the
    interval is therefore somewhat too wide.
    """
    correction = Z_95**2 / rows
    centre = (share + correction / 2) / (1 + correction)
    margin = math.sqrt(correction * share * (1 - share) + correction**2 / 4) / (1 + correction)
    return max(centre - margin, 0), min(centre + margin, 1)


def paired_interval(changes: Sequence[float]) -> tuple[float, float]:
    """Return the 95% interval of the mean of the rows' changes, each of which is from -1 to 1.

    This is Bonett and Price's adjusted Wald interval. It adds one row that got better and one that
    got worse, so it keeps a width when few rows changed, or none.
    """
    padded = [*changes, 1.0, -1.0]
    centre, margin = fmean(padded), Z_95 * pstdev(padded) / math.sqrt(len(padded))
    return max(centre - margin, -1), min(centre + margin, 1)


def mean_interval(mean: float, std: float, count: int) -> tuple[float, float]:
    """Return Student's 95% interval of a mean of two or more values. `std` divides by `count`."""
    degrees = count - 1
    # Past the table, three terms of the quantile's series in 1 / degrees are within 0.1% of it.
    quantile = (
        _T.get(degrees) or Z_95 + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3
    )
    margin = quantile * std / math.sqrt(degrees)
    return mean - margin, mean + margin


def with_interval(name: str, value: float, interval: tuple[float, float]) -> dict[str, float]:
    """Name a metric and the two ends of its interval."""
    return {name: value, f"{name}_low": interval[0], f"{name}_high": interval[1]}
