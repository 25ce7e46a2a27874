"""API keys, and what each gives access to."""

import asyncio
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from headrace.llm.endpoint.store import Store
from headrace.llm.endpoint.types import RequestError, Session

STORED_BYTES = 8 << 20
"""The Responses API's stored conversations, for each key."""
_IDEMPOTENCY_KEY_BYTES = 64 << 10
INVALID_KEY = (
    "The API key is not valid. An episode's key works only at the base URL that came with it, "
    "and only until that episode ends."
)
_NO_KEY = "No API key was given. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
_LOOPBACK = re.compile(r"(https?://)?(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass(eq=False)
class Account:
    """A key's session and state. Only the server's loop uses the state."""

    session: Session
    responses: Store = field(default_factory=lambda: Store(STORED_BYTES))
    idempotency_keys: Store = field(default_factory=lambda: Store(_IDEMPOTENCY_KEY_BYTES))
    in_flight: set[asyncio.Task[Any]] = field(default_factory=set)

    def cancel_requests(self) -> None:
        for task in self.in_flight:
            task.cancel()


Accounts = dict[str | None, Account]
"""The account under None, if there is one, takes requests with any other key or with none."""


def episode_of(key: str) -> str:
    """The part of a URL that belongs to this key. The key cannot be found from it."""
    return hashlib.sha256(key.encode()).hexdigest()[:12]


def account_for(accounts: Accounts, keys: Iterable[str], episode: str | None) -> Account:
    """The account of the first valid key. An SDK may send a second key from the environment."""
    given = list(filter(None, keys))
    for key in (*(key for key in given if episode in (None, episode_of(key))), None):
        if account := accounts.get(key):
            return account
    raise RequestError(INVALID_KEY if given else _NO_KEY, status=401, code="invalid_api_key")


def refuse_web_pages(host: str | None, origin: str | None) -> None:
    """Where no key is checked, any page in the user's browser could otherwise send requests.

    Such a request has the page's Origin or, if its name was pointed at this machine, its Host.
    """
    for header, value in (("Host", host), ("Origin", origin)):
        if value is not None and not _LOOPBACK.fullmatch(value):
            message = f"The {header} header must name 127.0.0.1 or localhost, as no key is set."
            raise RequestError(message, status=403, code="foreign_origin")
