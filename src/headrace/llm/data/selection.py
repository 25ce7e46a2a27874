"""The rows of a data set that a run trains on, or evaluates."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.llm.data.dataset import Dataset


class Selection:
    """Some of a data set's rows. Its subclasses measure them, and turn them into token ids."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.notes = dataset, list(dataset.notes)
        self.given = self.rows = np.arange(len(dataset))
        """The indices of all the selected rows, and of those that are not skipped as too long."""
        self.longest = 0
        """The most tokens in one of the rows. For a large data set, this is an upper bound."""

    def only(self, is_wanted: NDArray[np.bool_]) -> Self:
        """Return a copy with only the wanted rows. They keep their indices."""
        part = copy.copy(self)
        part.given, part.rows = (rows[is_wanted[rows]] for rows in (self.given, self.rows))
        if not len(part.rows):
            raise InputError(
                f"eval.holdout: on one side of the split, every row of {self.dataset.source} is "
                "too long; raise the limit, or change the share"
            )
        return part

    @contextmanager
    def _errors_at(self, row: int) -> Iterator[None]:
        try:
            yield
        except ValueError as problem:
            raise InputError(f"{self.dataset.where(row)}: {problem}") from None
