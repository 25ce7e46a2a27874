import pytest

from headrace.llm.endpoint.server import EndpointServer
from scripted import Scripted


@pytest.fixture(scope="package")
def server():
    server = EndpointServer("org/tiny", max_body_bytes=1 << 20)
    yield server
    server.close()


@pytest.fixture
def session():
    return Scripted()


@pytest.fixture
def key(server, session):
    key = server.open(session)
    yield key
    server.revoke(key)
