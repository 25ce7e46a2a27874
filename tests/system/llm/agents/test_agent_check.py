import json
import os
import threading
import urllib.request

import pytest

from headrace.llm.agents import dry_run
from headrace.llm.agents.dry_run import try_agent
from headrace.llm.agents.plan import AgentPlan

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
SETTINGS = {"client": {}}
SEEN = []


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(dry_run, "_FIRST_CALL_S", 120)
    monkeypatch.setattr(dry_run, "_WAIT_S", 120)


def ask(endpoint, key=None):
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "tools": [TOOL]}
    headers = {"Authorization": f"Bearer {key or endpoint.api_key}"}
    url = f"{endpoint.base_url}/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)):
        return 1


def insists(row, endpoint):
    while True:
        ask(endpoint)


def exits_on_a_reply(row, endpoint):
    os._exit(ask(endpoint))


def lacks_a_package(row, endpoint):
    import no_such_package  # noqa: F401


def sets_a_variable(row, endpoint):
    os.environ["OPENAI_API_KEY"] = endpoint.api_key
    return ask(endpoint)


def sets_a_nested_global(row, endpoint):
    SETTINGS["client"]["key"] = endpoint.api_key
    ask(endpoint)
    return ask(endpoint, SETTINGS["client"]["key"])


def sets_a_key_where_no_search_looks(row, endpoint):
    SEEN.append(endpoint)
    ask(endpoint)
    return ask(endpoint, SEEN[-1].api_key)


def sets_an_endpoint_where_no_search_looks(row, endpoint):
    SEEN.append(endpoint)
    ask(endpoint)
    return ask(SEEN[-1])


def keeps_the_first_endpoint(row, endpoint):
    SEEN.append(endpoint)
    return ask(SEEN[0])


def keeps_the_first_url(row, endpoint):
    SEEN.append(endpoint)
    return ask(SEEN[0], endpoint.api_key)


def keeps_the_first_key(row, endpoint):
    return ask(endpoint, os.environ.setdefault("FIRST_KEY", endpoint.api_key))


async def sets_the_default_client(row, endpoint):
    import agents
    import openai

    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    agents.set_default_openai_client(client)
    return (await agents.Runner.run(agents.Agent(name="a", model="m"), "hi")).final_output


def tried(name):
    return try_agent(AgentPlan(f"{__file__}:{name}", (), 100), {"n": 1}, 120)


def test_an_agent_that_never_tires_is_refused_and_its_tools_are_kept():
    check, plan, tools = tried("insists")
    assert (check.status, plan.shares_process) == ("ok", True)
    assert [tool["function"]["name"] for tool in tools] == ["add"]


@pytest.mark.parametrize(
    ("name", "status", "said"),
    [
        ("exits_on_a_reply", "warn", "exited with status 1"),
        ("lacks_a_package", "fail", "No module named 'no_such_package'"),
    ],
)
def test_only_a_certain_failure_stops_the_run(name, status, said):
    check, *_ = tried(name)
    assert check.status == status
    assert said in check.found


@pytest.mark.parametrize(
    ("name", "said", "reuses"),
    [
        ("sets_a_variable", "os.environ['OPENAI_API_KEY']", True),
        ("sets_a_nested_global", "in the global `SETTINGS`", True),
        ("sets_a_key_where_no_search_looks", "in a global", True),
        ("sets_an_endpoint_where_no_search_looks", "in a global", True),
        ("sets_the_default_client", "the Agents SDK's default client", True),
        ("keeps_the_first_key", "first episode's key or URL", False),
        ("keeps_the_first_url", "first episode's key or URL", False),
        ("keeps_the_first_endpoint", "first episode's key or URL", False),
    ],
)
def test_a_key_in_a_global_gives_each_episode_a_process(name, said, reuses):
    check, plan, _ = tried(name)
    assert (check.status, plan.shares_process, plan.reuses_process) == ("warn", False, reuses)
    assert said in check.found


def test_a_closure_for_this_process_is_only_loaded(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    lock = threading.Lock()
    check, *_ = try_agent(AgentPlan(lambda row, endpoint: lock.acquire(), (), 100), {}, 120)
    assert (check.found, lock.locked()) == ("it loads", False)
