"""The version of what a run stores.

Whatever would make an older Headrace misread a run raises it, and comes with a migration. The runs
in `tests/released` must open for ever.
"""

from collections.abc import Mapping
from typing import Any

from headrace.errors import InputError

VERSION = "0.1.0"
"""The release. It stands here so that a checkout runs without being installed."""
_FORMAT_VERSION = 1


def stamp() -> dict[str, Any]:
    return {"format_version": _FORMAT_VERSION, "headrace": VERSION}


def require_known(stamped: Mapping[str, Any], where: object) -> None:
    if stamped["format_version"] > _FORMAT_VERSION:
        raise InputError(f"{where} was written by a newer Headrace; upgrade to read it")
