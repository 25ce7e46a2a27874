"""The ASGI application: routes, authentication, the size limit and cancellation."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.llm.endpoint import chat_completions, messages, responses
from headrace.llm.endpoint.errors import error_response
from headrace.llm.endpoint.fields import Fields, parse_object, unsupported
from headrace.llm.endpoint.keys import Account, Accounts, account_for, refuse_web_pages
from headrace.llm.endpoint.types import ChatReply, ChatRequest, RequestError
from headrace.llm.endpoint.wire import ApiCall, Json, json_response
from headrace.log import logger

# Anthropic's SDK adds /v1 to a base URL that may already end in it.
_PREFIXES = ("/v1", "/v1/v1", "")
_NO_COUNT = "Tokens are counted only for a reply, so read usage.input_tokens from the last one."

Handler = Callable[[Request, Account], Awaitable[Response]]


class Application:
    """The endpoint's routes, as the ASGI application `asgi`."""

    def __init__(self, model: str, accounts: Accounts, max_body_bytes: int) -> None:
        self._model, self._accounts, self._max_body_bytes = model, accounts, max_body_bytes
        self._started = int(time.time())
        self._handlers: dict[tuple[str, str], Handler] = {
            ("POST", "/chat/completions"): partial(self._create, chat_completions.create),
            ("POST", "/responses"): partial(self._create, responses.create),
            ("GET", "/responses/{id}"): _get_response,
            ("POST", "/messages"): partial(self._create, messages.create),
            ("GET", "/models"): self._list_models,
            ("GET", "/models/{name:path}"): self._get_model,
        }
        routes = [
            Route(root + prefix + path, partial(self._serve, handler), methods=[method])
            for root in ("/episodes/{episode}", "")
            for prefix in _PREFIXES
            for (method, path), handler in self._handlers.items()
        ]
        self.asgi = Starlette(
            routes=routes,
            exception_handlers={status: partial(self._no_route, status) for status in (404, 405)},
        )

    async def _serve(self, handler: Handler, request: Request) -> Response:
        try:
            return await self._while_key_is_valid(handler, request)
        except RequestError as error:
            return _refusal(request, error)
        except ClientDisconnect:
            return Response(status_code=499)  # nobody receives it
        except Exception as error:
            logger.exception(f"the endpoint failed to answer {request.scope['path']!r}")
            message = f"The endpoint failed with {type(error).__name__}: {error}"
            return _refusal(request, RequestError(message, status=500))

    async def _while_key_is_valid(self, handler: Handler, request: Request) -> Response:
        """Run the handler in a task, which revoking the request's key cancels."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        keys = request.headers.get("x-api-key", ""), bearer
        find_account = partial(
            account_for, self._accounts, keys, request.path_params.get("episode")
        )
        account = find_account()
        if account is self._accounts.get(None):
            refuse_web_pages(request.headers.get("host"), request.headers.get("origin"))
        task = asyncio.ensure_future(handler(request, account))
        account.in_flight.add(task)
        try:
            await asyncio.wait([task])
        finally:
            account.in_flight.remove(task)
        if task.cancelled():
            find_account()  # raises if the key has been revoked
            raise RequestError("The request was cancelled before it had a reply.", status=503)
        return task.result()

    async def _create(
        self, create: Callable[[ApiCall], Awaitable[Response]], request: Request, account: Account
    ) -> Response:
        body = Fields(parse_object(await self._body(request)))
        body.get("model", str)  # any name is accepted
        reply = partial(_reply, request, account)
        return await create(ApiCall(body, self._model, reply, account.responses))

    async def _body(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise unsupported("Content-Encoding", "send the body uncompressed")
        declared, body = int(request.headers.get("content-length", 0)), bytearray()
        if declared <= self._max_body_bytes:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self._max_body_bytes:
                    break
            else:
                return bytes(body)
        message = f"The request body is over the limit of {self._max_body_bytes:,} bytes."
        raise RequestError(f"{message} Send less text.", status=413, code="request_too_large")

    async def _list_models(self, request: Request, _: Account) -> Response:
        listing: Json = {"object": "list"}
        if _is_anthropic(request):
            listing = {"has_more": False, "first_id": self._model, "last_id": self._model}
        return json_response(listing | {"data": [self._description(request)]})

    async def _get_model(self, request: Request, _: Account) -> Response:
        return json_response(self._description(request))

    def _description(self, request: Request) -> Json:
        name, created = self._model, self._started
        if not _is_anthropic(request):
            return {"id": name, "object": "model", "created": created, "owned_by": "headrace"}
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
            "lifecycle": "active",
        }

    async def _no_route(self, status: int, request: Request, _: Exception) -> Response:
        asked = f"{request.method} {request.scope['path']:.200}"
        if asked.endswith(("/count_tokens", "/input_tokens")):
            return _refusal(
                request, RequestError(f"{asked} is not served. {_NO_COUNT}", status=404)
            )
        served = ", ".join(f"{method} /v1{path}" for method, path in self._handlers)
        message = f"{asked} is not served. The routes are {served.replace(':path', '')}."
        return _refusal(request, RequestError(message, status=status, code="unknown_url"))


async def _get_response(request: Request, account: Account) -> Response:
    if request.query_params.get("stream") == "true":
        raise unsupported("stream", "a stored response is whole, so retrieve it without")
    return responses.retrieve(request.path_params["id"], account.responses)


async def _reply(request: Request, account: Account, chat: ChatRequest) -> ChatReply:
    """Ask the session, which is cancelled if the client disconnects."""
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    if key := request.headers.get("idempotency-key"):
        if account.idempotency_keys.get(key):
            is_retry = True
        else:
            account.idempotency_keys.add({key: True})
    this_task = asyncio.current_task()
    assert this_task

    async def cancel_on_disconnect() -> None:
        await request.receive()  # after the body, the only message is http.disconnect
        this_task.cancel()

    watcher = asyncio.create_task(cancel_on_disconnect())
    try:
        return await account.session.reply(replace(chat, is_retry=is_retry))
    finally:
        watcher.cancel()


def _is_anthropic(request: Request) -> bool:
    path = request.scope["path"]
    if "/chat/completions" in path or "/responses" in path:
        return False
    return "/messages" in path or "anthropic-version" in request.headers


def _refusal(request: Request, error: RequestError) -> Response:
    return error_response(error, request.scope["path"], is_anthropic=_is_anthropic(request))
