"""A store of JSON values in bounded memory."""

import json
from collections import OrderedDict
from typing import Any


class Store:
    """Values by id. The least recently used are dropped once there are more than `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._texts: OrderedDict[str, str] = OrderedDict()

    def get(self, name: str) -> Any:
        """A copy of the value, or None."""
        if name not in self._texts:
            return None
        self._texts.move_to_end(name)
        return json.loads(self._texts[name])

    def add(self, values: dict[str, Any]) -> None:
        """Add values under new ids. These are kept even if they alone exceed the limit."""
        for name, value in values.items():
            self._texts[name] = text = json.dumps(value)
            self._bytes += len(name) + len(text)
        while self._bytes > self._max_bytes and len(self._texts) > len(values):
            name, text = self._texts.popitem(last=False)
            self._bytes -= len(name) + len(text)
