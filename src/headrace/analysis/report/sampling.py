"""Evenly spaced samples, which keep a report small however long its run is."""

from collections.abc import Sequence
from typing import TypeVar

from headrace.telemetry.events import Record

T = TypeVar("T")


def evenly_spaced(items: Sequence[T], limit: int) -> list[T]:
    count = min(limit, len(items))
    return [items[at * len(items) // count] for at in range(count)]


class EvenSample:
    """An evenly spaced sample of up to `limit` items of a stream, plus the stream's last item."""

    def __init__(self, limit: int) -> None:
        self._limit, self._stride, self.seen = limit, 1, 0
        self._kept: list[Record] = []
        self._last: list[Record] = []

    def add(self, item: Record) -> None:
        self._last = [item] if self.seen % self._stride else []
        if not self._last:
            self._kept.append(item)
        self.seen += 1
        if len(self._kept) > self._limit:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    @property
    def items(self) -> list[Record]:
        return self._kept + self._last
