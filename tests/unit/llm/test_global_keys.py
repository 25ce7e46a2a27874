import sys
from types import ModuleType, SimpleNamespace

import pytest

from headrace.llm.agents.global_keys import in_modules


@pytest.mark.parametrize(
    ("value", "found"),
    [
        ({"api_key": "sk-episode"}, True),
        (
            SimpleNamespace(model=SimpleNamespace(client=SimpleNamespace(api_key="sk-episode"))),
            True,
        ),
        ({"row 7": "sk-episode"}, False),
    ],
    ids=["settings", "an agent's client", "a log"],
)
def test_a_key_is_found_where_a_client_would_read_it(monkeypatch, value, found):
    module = ModuleType("headrace_theirs")
    module.shared = value
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert in_modules({"sk-episode"}) == ("the global `shared`" if found else None)
