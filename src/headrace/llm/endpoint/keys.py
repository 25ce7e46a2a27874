"""API keys, and what each gives access to."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from headrace.llm.endpoint.store import Store
from headrace.llm.endpoint.types import RequestError, Session

STORED_BYTES = 8 << 20
"""The Responses API's stored conversations, for each key."""
_IDEMPOTENCY_KEY_BYTES = 64 << 10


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


def account_for(accounts: Accounts, keys: Iterable[str]) -> Account:
    """The account of the first valid key. An SDK may send a second key from the environment."""
    given = list(filter(None, keys))
    for key in (*given, None):
        if account := accounts.get(key):
            return account
    message = (
        "The API key is not valid. An episode's key works only at the base URL that came with it, "
        "and only until that episode ends."
        if given
        else "No API key was given. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
    )
    raise RequestError(message, status=401, code="invalid_api_key")
