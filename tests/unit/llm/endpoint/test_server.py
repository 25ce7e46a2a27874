"""Keys, routes, sizes and connections, over plain HTTP."""

import asyncio
import json
import logging
import signal
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from headrace.llm.endpoint.server import EndpointServer
from scripted import ANSWER, NEVER, QUESTION, Scripted

BODY = json.dumps({"messages": [QUESTION]})
CHAT = "/v1/chat/completions"


@pytest.fixture
def send():
    """Start a request, and return its connection."""
    with ExitStack() as stack:

        def send(server, key, path=CHAT, body=BODY, method="POST", headers=()):
            connection = HTTPConnection(urlsplit(server.base_url).netloc, timeout=60)
            stack.enter_context(closing(connection))
            bearer = {"Authorization": f"Bearer {key}"} if key else {}
            connection.request(method, path, body, bearer | dict(headers))
            return connection

        yield send


@pytest.fixture
def own_server():
    with closing(EndpointServer("tiny")) as server:
        yield server


def answer(connection):
    response = connection.getresponse()
    return response.status, json.load(response)


@pytest.mark.parametrize("given", [None, "sk-unknown"])
def test_a_bad_key_is_refused_before_the_body_is_sent(send, server, given):
    unsent = {"body": None, "headers": {"Content-Length": "100"}}
    status, body = answer(send(server, given, **unsent))
    assert (status, body["error"]["code"]) == (401, "invalid_api_key")
    status, body = answer(send(server, given, "/v1/messages", **unsent))
    assert (status, body["type"], body["error"]["type"]) == (401, "error", "authentication_error")
    assert answer(send(server, given, "/v1/models", None, "GET"))[0] == 401


def test_endless_headers_are_refused(server):
    url = urlsplit(server.base_url)
    with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nX-Long: ".ljust(65_537, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_key_reaches_only_its_own_session(send, server, own_server, key, session):
    other = Scripted()
    assert answer(send(server, server.open(other)))[0] == 200
    assert (len(session.requests), len(other.requests)) == (0, 1)
    assert answer(send(own_server, key))[0] == 401


def test_a_second_key_from_the_environment_does_no_harm(send, server, key):
    assert answer(send(server, "sk-real", headers={"x-api-key": key}))[0] == 200
    assert answer(send(server, key, headers={"x-api-key": "sk-real"}))[0] == 200


def test_a_server_can_take_a_chosen_key_or_any(send, own_server, session):
    assert own_server.open(session, key="chosen") == "chosen"
    assert [answer(send(own_server, key))[0] for key in ("chosen", "x", None)] == [200, 401, 401]
    own_server.open_to_all(session)
    assert [answer(send(own_server, key))[0] for key in ("x", None)] == [200, 200]


def test_revoking_a_key_ends_its_requests_in_flight(send, server, key, session):
    session.replies = [NEVER]
    uploading = send(server, key, body="{", headers={"Content-Length": "100"})
    waiting = send(server, key)
    assert session.waiting.wait(60)
    server.revoke(key)
    assert answer(waiting)[0] == answer(uploading)[0] == 401
    assert session.cancelled.is_set()


def test_a_disconnect_cancels_the_reply(send, server, key, session, caplog):
    session.replies = [NEVER, ANSWER]
    send(server, key, body="{", headers={"Content-Length": "100"}).close()
    connection = send(server, key)
    assert session.waiting.wait(60)
    connection.close()
    assert session.cancelled.wait(60)
    assert answer(send(server, key))[0] == 200
    assert caplog.text == ""


def test_closing_ends_requests_and_frees_the_port(send, own_server):
    session = Scripted(NEVER)
    key = own_server.open(session)
    connection, port = send(own_server, key), urlsplit(own_server.base_url).port
    assert session.waiting.wait(60)
    with pytest.raises(OSError, match=str(port)):
        EndpointServer("tiny", port=port)
    own_server.close()
    own_server.revoke(key)
    assert answer(connection)[0] == 401
    EndpointServer("tiny", port=port).close()


@pytest.mark.parametrize("prefix", ["", "/v1", "/v1/v1"])
def test_routes_have_any_prefix(send, server, key, prefix):
    assert answer(send(server, key, f"{prefix}/messages"))[1]["type"] == "message"


@pytest.mark.parametrize(("path", "status"), [("/v1/embeddings", 404), ("/v1/models", 405)])
def test_an_unknown_route_lists_those_that_are_served(send, server, key, path, status):
    for headers, is_anthropic in ({}, False), ({"anthropic-version": "2023-06-01"}, True):
        given, body = answer(send(server, key, path, headers=headers))
        assert (given, "type" in body) == (status, is_anthropic)
        assert "POST /v1/chat/completions, POST /v1/responses" in body["error"]["message"]


def test_a_large_body_is_refused_before_it_ends(send, server, key):
    declared = send(server, key, "/v1/messages", None, headers={"Content-Length": str(10**12)})
    status, body = answer(declared)
    assert (status, body["error"]["type"]) == (413, "request_too_large")

    chunked = send(server, key, body=None, headers={"Transfer-Encoding": "chunked"})
    chunked.send((b"10000\r\n" + b" " * 0x10000 + b"\r\n") * 17)
    status, body = answer(chunked)
    assert (status, body["error"]["code"]) == (413, "request_too_large")


def test_a_connection_is_usable_after_a_refused_body(send, server, key):
    connection = send(server, key, body=" " * (4 << 20))
    assert answer(connection)[0] == 413
    connection.request("POST", CHAT, BODY, {"x-api-key": key})
    assert answer(connection)[0] == 200


def test_hundreds_of_requests_wait_at_once(send, server):
    class Together:
        barrier = asyncio.Barrier(200)

        async def reply(self, request):
            await self.barrier.wait()
            return ANSWER

    connections = [send(server, server.open(Together())) for _ in range(200)]
    assert {answer(connection)[0] for connection in connections} == {200}


def test_the_processs_logging_and_signals_are_left_alone(send, session, caplog):
    caplog.set_level(logging.INFO)
    handler = signal.getsignal(signal.SIGINT)
    with closing(EndpointServer("tiny")) as server:
        assert answer(send(server, server.open(session)))[0] == 200
        assert signal.getsignal(signal.SIGINT) is handler
        logging.getLogger("uvicorn.access").info("the user's own server")
    assert caplog.messages == ["the user's own server"]
