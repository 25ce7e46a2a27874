"""The endpoint's HTTP server.

It owns one thread, whose event loop runs every request and awaits every `Session.reply`.
"""

import asyncio
import logging
import secrets
import socket
import threading

from headrace.llm.endpoint.keys import Account, Accounts, episode_of
from headrace.llm.endpoint.types import Session

MAX_BODY_BYTES = 8 << 20
_MAX_HEADER_BYTES = 64 << 10
_BACKLOG = 4096
# Closing an idle connection races with the client's next request, so that is left to the client.
_KEEP_ALIVE_S = 365 * 24 * 3600
_UVICORN_LOGGERS = ("uvicorn.access", "uvicorn.error")


class EndpointServer:
    """Serves the APIs on 127.0.0.1 from the moment that it is built. Any thread may call it."""

    def __init__(self, model: str, *, port: int = 0, max_body_bytes: int = MAX_BODY_BYTES) -> None:
        """Raises `OSError` if the port cannot be used. Port 0 takes a free one."""
        import uvicorn

        from headrace.llm.endpoint.app import Application

        self._accounts: Accounts = {}
        self._lock = threading.RLock()
        config = uvicorn.Config(
            Application(model, self._accounts, max_body_bytes).asgi,
            backlog=_BACKLOG,
            h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
            http="h11",  # httptools, which uvicorn prefers if it is installed, has no such limit
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            timeout_graceful_shutdown=2,
            timeout_keep_alive=_KEEP_ALIVE_S,
            workers=1,
            ws="none",
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._socket = socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
        # Connections inherit this. Without it, a body waits 40 ms for the ACK of its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.base_url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="endpoint", daemon=True)
        self._thread.start()

    def open(self, session: Session, key: str | None = None) -> str:
        """Send the requests that carry a key to the session. Returns the key, new unless given."""
        key = key or f"sk-headrace-{secrets.token_hex(24)}"
        self._replace(key, Account(session))
        return key

    def base_url_for(self, key: str) -> str:
        """A base URL at which every other key is refused."""
        return f"{self.base_url.removesuffix('/v1')}/episodes/{episode_of(key)}/v1"

    def open_to_all(self, session: Session) -> None:
        """Send the session every request that no other key claims, even one with no key."""
        self._replace(None, Account(session))

    def revoke(self, key: str) -> None:
        """Refuse the key from now on, end its requests in flight, and drop what it stored."""
        self._replace(key, None)

    def close(self) -> None:
        """End the requests in flight and stop listening."""
        with self._lock:
            for key in list(self._accounts):
                self._replace(key, None)
            self._server.should_exit = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _replace(self, key: str | None, account: Account | None) -> None:
        with self._lock:
            if self._server.should_exit:  # the loop may have closed
                return
            if old := self._accounts.pop(key, None):
                self._loop.call_soon_threadsafe(old.cancel_requests)
            if account:
                self._accounts[key] = account

    def _run(self) -> None:
        # uvicorn's own settings for its logs would also silence a server of the user's.
        def is_shown(record: logging.LogRecord) -> bool:
            return record.levelno > logging.INFO or threading.current_thread() is not self._thread

        for name in _UVICORN_LOGGERS:
            logging.getLogger(name).addFilter(is_shown)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._server.serve([self._socket]))
        finally:
            for name in _UVICORN_LOGGERS:
                logging.getLogger(name).removeFilter(is_shown)
