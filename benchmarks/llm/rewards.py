"""Rewards that fix the amount of work, whatever the model learns."""

import random
import time
import zlib

MEDIAN_S, SIGMA, LONGEST_S = 0.5, 1.5, 30


def noise(completion, row, token_ids):
    """Differs within every group, so every group has a gradient."""
    return zlib.crc32(repr(token_ids).encode()) / 2**32


def long_tailed(completion, row, token_ids):
    """As slow as a sandbox or a judge: log-normal latency."""
    rng = random.Random(repr((row, token_ids)))
    time.sleep(min(MEDIAN_S * rng.lognormvariate(0, SIGMA), LONGEST_S))
    return noise(completion, row, token_ids)
