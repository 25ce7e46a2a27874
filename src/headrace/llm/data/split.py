"""Holding out a share of the training rows, for `eval.holdout`."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.llm.data.dataset import Dataset


def held_out_rows(
    datasets: Mapping[str, Dataset], share: float, seed: int
) -> dict[str, NDArray[np.bool_]]:
    """Return, for each source, whether each of its rows is held out.

    The choice follows from the prompts and the seed, and not from the rows' order or other fields.
    A prompt that is held out of one source is held out of all.
    """
    ranks = {name: _ranks(dataset, seed) for name, dataset in datasets.items()}
    chosen = np.empty(0, np.uint64)
    for own in ranks.values():
        rest = np.sort(own[~np.isin(own, chosen)])
        wanted = min(max(round(share * len(own)), 1), len(own) - 1) - (len(own) - len(rest))
        chosen = np.union1d(chosen, rest[: max(wanted, 0)])
    held_out = {name: np.isin(own, chosen) for name, own in ranks.items()}
    for name, is_held_out in held_out.items():
        if is_held_out.all() or not is_held_out.any():
            raise InputError(
                f"eval.holdout: {datasets[name].source} has too few different prompts to hold out "
                f"{share:.0%} and train on the rest; add rows, or set eval.data instead"
            )
    return held_out


def _ranks(dataset: Dataset, seed: int) -> NDArray[np.uint64]:
    """Give each prompt a random number. Multiplying by an odd number keeps two prompts apart."""
    mask, factor = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    hashes = np.array(dataset.own_prompt_hashes(), np.int64).view(np.uint64)
    ranks: NDArray[np.uint64] = (hashes ^ mask) * (factor | np.uint64(1))
    return ranks
