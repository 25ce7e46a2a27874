"""Recognising the errors of HTTP clients after which a call is worth repeating.

Reward processes import this module, so it knows the clients' errors by name and imports none.
"""

import math
import time
from calendar import timegm
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from headrace.diagnose.failure import Cause
from headrace.llm.limits import cause_of
from headrace.log import ignoring

TOO_MANY_REQUESTS = 429
_LONGEST_RETRY_AFTER_S = 60
_DEEPEST_CAUSE = 5
_HTTPX = ("NetworkError", "TimeoutException", "RemoteProtocolError")
_LOST_CONNECTION = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "anthropic": ("APIConnectionError",),
    "builtins": ("ConnectionAbortedError", "ConnectionRefusedError", "ConnectionResetError"),
    "http": ("IncompleteRead",),
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "openai": ("APIConnectionError",),
    "requests": ("ConnectionError", "Timeout", "ChunkedEncodingError"),
    "urllib": ("URLError",),
}


@dataclass(frozen=True)
class Transient(Cause):
    """A failure of a server or of the network, which may not happen again."""

    status: int | None = None
    """The HTTP status, or None if no reply arrived."""
    retry_after_s: float = 0.0


def failure_of(error: BaseException) -> Cause:
    """Describe an error, as a `Transient` if it is one or was raised from one."""
    cause = cause_of(error)
    with ignoring(Exception, because="the attributes of a user's exception may raise anything"):
        for _ in range(_DEEPEST_CAUSE):
            if status := _status(error):
                # OpenAI also answers 429 when an account has no credit, and waiting adds none.
                if status not in (408, TOO_MANY_REQUESTS, *range(500, 600)) or (
                    "insufficient_quota" in cause.message
                ):
                    break
                return Transient(**vars(cause), status=status, retry_after_s=_retry_after_s(error))
            if _is_lost_connection(error):
                return Transient(**vars(cause))
            if error.__cause__ is None:
                break
            error = error.__cause__
    return cause


def _status(error: BaseException) -> int | None:
    holders = error, getattr(error, "response", None)
    found = (
        getattr(holder, name, None) for holder in holders for name in ("status_code", "status")
    )
    return next((status for status in found if isinstance(status, int)), None)


def _is_lost_connection(error: BaseException) -> bool:
    # Not every subclass of `ConnectionError` counts: a broken pipe is usually a subprocess's.
    return type(error) is ConnectionError or any(
        kind.__name__ in _LOST_CONNECTION.get(kind.__module__.partition(".")[0], ())
        for kind in type(error).__mro__
    )


def _retry_after_s(error: BaseException) -> float:
    response = getattr(error, "response", None)
    headers: Any = getattr(response, "headers", None) or getattr(error, "headers", None) or {}
    value, seconds = str(headers.get("Retry-After") or headers.get("retry-after") or 0), 0.0
    with ignoring(ValueError, because="back-off alone decides if the header cannot be read"):
        try:
            seconds = float(value)
        except ValueError:
            seconds = timegm(parsedate_to_datetime(value).utctimetuple()) - time.time()
    return 0.0 if math.isnan(seconds) else min(max(seconds, 0.0), _LONGEST_RETRY_AFTER_S)
