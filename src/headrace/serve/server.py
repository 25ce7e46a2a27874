"""`headrace serve`: one checkpoint behind the endpoint that agents train through."""

import asyncio
import errno
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from headrace.checkpoint.manifest import Checkpoint
from headrace.errors import InputError
from headrace.llm.endpoint.server import EndpointServer
from headrace.llm.endpoint.types import ChatReply, ChatRequest
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.serve.model import ServedModel, loaded


@dataclass(frozen=True)
class Serving:
    """An endpoint that answers for as long as `model.advance` is called."""

    base_url: str
    name: str
    model: ServedModel


class _Session:
    """Hands requests to the model's loop. Those that arrive while the model loads wait there."""

    model: ServedModel

    def __init__(self, loop: SteppedLoop) -> None:
        self._loop = loop

    async def reply(self, request: ChatRequest) -> ChatReply:
        answer = asyncio.run_coroutine_threadsafe(self._answer(request), self._loop)
        return await asyncio.wrap_future(answer)

    async def _answer(self, request: ChatRequest) -> ChatReply:
        return await self.model.reply(request)


@contextmanager
def serving(saved: Checkpoint, base: str | None, port: int, key: str | None) -> Iterator[Serving]:
    """Take the port, and then load the model. With no `key`, any key is accepted."""
    name = f"step-{saved.step}"
    with closing(SteppedLoop()) as loop, closing(_listen(name, port)) as server:
        session = _Session(loop)
        if key:
            server.open(session, key)
        else:
            server.open_to_all(session)
        with loaded(saved, base, loop, needs_template=True) as session.model:
            yield Serving(server.base_url, name, session.model)


def _listen(name: str, port: int) -> EndpointServer:
    try:
        return EndpointServer(name, port=port)
    except OSError as error:
        reason = os.strerror(error.errno or errno.EIO).lower()
        raise InputError(
            f"cannot listen on port {port}: {reason}; choose another --port, or 0 for a free one"
        ) from None
