"""Running episodes on an OpenEnv server, each in a WebSocket session of its own.

This speaks the server's protocol itself, since the openenv package depends on Gradio and more.
"""

import functools
import importlib.util
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from headrace.diagnose.failure import Cause
from headrace.errors import InputError
from headrace.llm.envs.openenv_text import ActionFormat, error_text, observation_text
from headrace.llm.types import Message, Row
from headrace.log import ignoring

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

PREFIX = "openenv:"
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_CONNECT_S = 60
_LARGEST_MESSAGE = 100 << 20
_LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


class ServerFullError(Exception):
    """Every session that the server allows is in use, so the episode has to wait."""


def is_full(reply: object) -> bool:
    """Whether this answer to opening an episode only means that it has to wait its turn."""
    return isinstance(reply, Cause) and reply.type == ServerFullError.__name__


@dataclass(frozen=True)
class _Server:
    url: str
    actions: ActionFormat
    may_use_proxy: bool

    def __str__(self) -> str:
        return f"the OpenEnv server at {self.url}"


def by_url(source: str, prompt_key: str) -> Callable[..., "OpenEnv"]:
    """Read the server's action schema, and return a factory that takes `llm.env_config`."""
    import urllib.request  # here, since every environment's process imports this module
    from http.client import HTTPException

    if not importlib.util.find_spec("websockets"):
        raise InputError(f"llm.env: {PREFIX} needs websockets; install headrace[openenv]")
    parts = urlsplit(source.removeprefix(PREFIX).strip())
    scheme = {"ws": "http", "wss": "https"}.get(parts.scheme, parts.scheme)
    if scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
        raise InputError(
            f"llm.env: give a running server's URL, with no login or query, as in "
            f"{PREFIX}http://127.0.0.1:8000"
        )
    url = f"{scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/ws')}"
    may_use_proxy = parts.hostname not in _LOOPBACK
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(None if may_use_proxy else {}))
    try:
        with opener.open(f"{url}/schema", timeout=_CONNECT_S) as response:
            actions = ActionFormat(json.load(response)["action"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"llm.env: no OpenEnv server answers at {url}/schema "
            f"({getattr(error, 'reason', error)}); start it, or correct the URL"
        ) from None
    return functools.partial(OpenEnv, _Server(url, actions, may_use_proxy), prompt_key)


class OpenEnv:
    """Adapts a session on an OpenEnv server to Headrace's `reset(row)` and `step(message)`."""

    def __init__(self, server: _Server, prompt_key: str, /, **options: Any) -> None:
        self._server, self._prompt_key, self._options = server, prompt_key, options
        self._socket: ClientConnection | None = None
        self._invalid_actions = 0

    async def reset(self, row: Row, seed: int) -> list[Message]:
        """Start a session. The row's fields, but for its prompt, are arguments of its `reset`."""
        fields = {key: value for key, value in row.items() if key != self._prompt_key}
        kind, data = await self._ask("reset", {"seed": seed} | self._options | fields)
        if data.get("code") == "CAPACITY_REACHED":
            raise ServerFullError(
                f"{self._server} has no free session (it allows {data.get('max_sessions')})"
            )
        if kind == "error":
            raise RuntimeError(f"{self._server} could not start an episode: {error_text(data)}")
        tools = await self._tools() if self._server.actions.calls_tools else []
        parts = [observation_text(data["observation"]), self._server.actions.instruction(tools)]
        prompt = row.get(self._prompt_key) or ""
        earlier, asked = (prompt, "") if isinstance(prompt, list) else ([], str(prompt))
        if earlier and earlier[-1]["role"] == "user" and isinstance(earlier[-1]["content"], str):
            earlier, asked = (
                earlier[:-1],
                earlier[-1]["content"],
            )  # templates want roles to alternate
        return [*earlier, {"role": "user", "content": "\n\n".join(filter(None, [asked, *parts]))}]

    async def step(self, message: Message) -> tuple[str, dict[str, Any], bool]:
        if (action := self._server.actions.parse(message["content"] or "")) is None:
            return self._refusal("the reply has no JSON object")
        kind, data = await self._ask("step", action)
        if kind == "error":
            # A server that cannot put its validation error into JSON ends the session.
            return self._refusal(error_text(data), done=data.get("code") == "SESSION_ERROR")
        observation = data["observation"]
        if self._server.actions.calls_tools and observation.get("error"):
            self._invalid_actions += 1
        reward = {"score": data.get("reward") or 0, "invalid_actions": self._invalid_actions}
        return observation_text(observation) or "(empty)", reward, bool(data.get("done"))

    async def close(self) -> None:
        if self._socket:
            await self._socket.close()

    def _refusal(self, why: str, *, done: bool = False) -> tuple[str, dict[str, Any], bool]:
        self._invalid_actions += 1
        reward = {"score": 0, "invalid_actions": self._invalid_actions, "reason": why}
        return f"Error: {why}", reward, done

    async def _tools(self) -> list[dict[str, Any]]:
        _, data = await self._ask("mcp", _LIST_TOOLS)
        if not (tools := (data.get("result") or {}).get("tools")):
            why = error_text(data.get("error") or data)
            raise RuntimeError(f"{self._server} takes tool calls, but lists no tools: {why}")
        return list(tools)

    async def _ask(self, kind: str, data: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Send a message, connecting first if need be. Returns the answer's type and its data."""
        from websockets.asyncio.client import connect
        from websockets.exceptions import ConnectionClosed, WebSocketException

        try:
            self._socket = self._socket or await connect(
                f"ws{self._server.url.removeprefix('http')}/ws",
                proxy=self._server.may_use_proxy or None,
                open_timeout=_CONNECT_S,
                ping_interval=None,  # a busy server may miss pings, and each call has a deadline
                max_size=_LARGEST_MESSAGE,
            )
            with ignoring(ConnectionClosed, because="a server that hangs up may first say why"):
                await self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
            answer = json.loads(await self._socket.recv())
        except (OSError, WebSocketException) as error:
            raise ConnectionError(f"lost {self._server} ({error}); see its log") from None
        return answer["type"], answer["data"]
