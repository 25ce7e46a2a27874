"""A stand-in for an OpenEnv 0.10 server, whose own package takes minutes to install.

As on the real one, each WebSocket connection is a session, and a full server says so and hangs up.
"""

import json
import threading
from http import HTTPStatus
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

ADD = {"name": "add", "description": "Add.", "inputSchema": {"type": "object"}, "icons": None}


class Action(BaseModel):
    model_config = ConfigDict(extra="forbid")

    metadata: dict[str, Any] = Field(default_factory=dict)


class Say(Action):
    message: str = Field(description="Some digits")


class Move(Action):
    direction: Literal["up", "down"]
    steps: int


class CallTool(Action):
    type: Literal["call_tool"] = "call_tool"
    tool_name: str
    arguments: dict[str, Any] = Field(default_factory=dict)


class FakeOpenEnv:
    """Plays episodes of two steps, and pays for each different digit in an action."""

    def __init__(self, action=Say, max_sessions=1):
        self.action, self.max_sessions = action, max_sessions
        self.resets, self.actions, self.refusals = [], [], 0
        self._free = threading.Semaphore(max_sessions)
        self._sockets = []
        self._server = serve(self._session, "127.0.0.1", 0, process_request=self._schema)
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        for socket in self._sockets:
            socket.close_socket()
        self._server.shutdown()

    def _schema(self, connection, request):
        if request.path == "/schema":
            schemas = {"action": self.action.model_json_schema()}
            return connection.respond(HTTPStatus.OK, json.dumps(schemas))
        return None if request.path == "/ws" else connection.respond(HTTPStatus.NOT_FOUND, "")

    def _session(self, socket):
        if not self._free.acquire(blocking=False):
            self.refusals += 1
            full = {"code": "CAPACITY_REACHED", "max_sessions": self.max_sessions}
            socket.send(json.dumps({"type": "error", "data": full}))
            return
        self._sockets.append(socket)
        taken = []
        try:
            for text in socket:
                kind, data = self._answer(json.loads(text), taken)
                socket.send(json.dumps({"type": kind, "data": data}))
        except ConnectionClosed:
            pass
        finally:
            self._free.release()

    def _answer(self, message, taken):
        data = message["data"]
        if message["type"] == "mcp":
            return "mcp", {"jsonrpc": "2.0", "id": data["id"], "result": {"tools": [ADD]}}
        if message["type"] == "reset":
            self.resets.append(data)
            observation = {"text": "begin", "metadata": {"secret": 7}}
            return "observation", {"observation": observation, "reward": None, "done": False}
        try:
            self.action.model_validate(data)
        except ValidationError as error:
            invalid = {"message": "Invalid message", "code": "VALIDATION_ERROR"}
            return "error", invalid | {"errors": error.errors()}
        if "illegal" in data.values():
            return "error", {"message": "that is illegal", "code": "EXECUTION_ERROR"}
        self.actions.append(data)
        taken.append(data)
        observation = {"text": "again", "metadata": {}}
        if self.action is CallTool:
            result = {"content": [{"type": "text", "text": "3"}], "data": 3, "is_error": False}
            observation = {"tool_name": data["tool_name"], "result": result, "error": None}
        reward = len(set(str(data)) & set("0123456789"))
        return "observation", {"observation": observation, "reward": reward, "done": len(taken) > 1}
