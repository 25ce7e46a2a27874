import asyncio
import os
import re
import threading
from contextlib import ExitStack, closing

import pytest

from headrace import InputError
from headrace.diagnose.failure import Failure
from headrace.llm.agents.plan import AgentPlan
from headrace.llm.agents.processes import Agents
from headrace.llm.types import RewardResult
from headrace.sandbox.dispatcher import PROCESS_LOST
from running_agents import an_endpoint, paused, result_of, run


@pytest.fixture
def agents_of(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # an agent in this process changes it
    with ExitStack() as stack:
        yield lambda function, processes=0: stack.enter_context(
            closing(Agents(AgentPlan(function, (), 100), processes, 600, 300))
        )


@pytest.fixture(scope="module")
def child():
    with closing(Agents(AgentPlan("running_agents:run", (), 100), 1, 600, 300)) as agents:
        yield agents


def test_hundreds_of_coroutines_wait_in_threads_at_once(agents_of):
    barrier = threading.Barrier(256, timeout=120)  # which cannot be pickled

    async def agent(row, endpoint):
        return await asyncio.to_thread(barrier.wait)

    agents = agents_of(agent)
    started = [agents.start({}, an_endpoint()) for _ in range(256)]
    assert sorted(result_of(one).score for one in started) == list(range(256))


def test_plain_functions_run_together_and_may_run_event_loops(agents_of):
    barrier = threading.Barrier(40, timeout=120)

    def agent(row, endpoint):
        barrier.wait()
        return asyncio.run(run(row, endpoint))

    agents = agents_of(agent)
    started = [agents.start({"result": str(n)}, an_endpoint()) for n in range(40)]
    assert [result_of(one) for one in started] == [str(n) for n in range(40)]


@pytest.mark.parametrize(
    ("given", "expected"),
    [(True, RewardResult(1)), ({"score": 2, "correct": 1}, RewardResult(2, True)), (None, None)],
)
def test_results(child, given, expected):
    assert result_of(child.start({"result": given}, an_endpoint())) == expected


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ([1], "returned [1], of type list; return a reward"),
        ("x" * 101, "more than 100 characters"),
        (float("nan"), "not a finite number"),
        ({"answer": 1}, 'no "score"'),
    ],
)
def test_a_bad_result_is_a_cause(child, given, said):
    assert said in result_of(child.start({"result": given}, an_endpoint())).message


def test_an_error_or_an_exit_leaves_the_process_to_the_others(child, tmp_path):
    other = paused(child, "await", tmp_path)
    cause = result_of(child.start({"do": "raise"}, an_endpoint()))
    assert str(cause) == "ValueError: no luck with [redacted]"
    assert an_endpoint().api_key not in cause.traceback
    assert "running_agents.py" in cause.traceback.splitlines()[1]
    assert str(result_of(child.start({"do": "exit"}, an_endpoint()))) == "SystemExit: 3"
    (tmp_path / "until").touch()
    assert isinstance(result_of(other), RewardResult)


@pytest.mark.parametrize(
    ("how", "place"),
    [("await", "waiting_in_a_tool"), ("thread", "stuck_in_a_tool"), ("block", "stuck_in_a_tool")],
)
def test_a_stopped_episode_has_its_own_stack(child, tmp_path, how, place):
    hung = paused(child, how, tmp_path)
    hung.stop("too slow")
    cause = result_of(hung)
    (tmp_path / "until").touch()
    assert str(cause) == "TimeoutError: too slow"
    assert f"in {place}" in cause.traceback
    assert isinstance(result_of(child.start({}, an_endpoint())), RewardResult)


def test_a_crash_is_named_and_the_others_can_run_alone(child, tmp_path):
    other = paused(child, "await", tmp_path)
    cause = result_of(child.start({"do": "segfault"}, an_endpoint()))
    assert cause.type == "SIGSEGV"
    assert "running_agents.py" in cause.traceback
    assert result_of(other) == PROCESS_LOST
    first, second = (result_of(child.start({}, an_endpoint(), alone=True)) for _ in range(2))
    assert first.score == second.score  # one process, used twice


def test_an_agent_that_ends_its_process_is_quoted_and_its_output_still_shown(agents_of, capfd):
    cause = result_of(agents_of("running_agents:run", 1).start({"do": "os_exit"}, an_endpoint()))
    assert cause.message.endswith("exited with status 4: the licence of [redacted] ran out")
    assert cause.traceback.startswith("The end of its stderr:\nxxx")
    assert len(cause.traceback) < 8_100
    assert "x" * 100_000 in capfd.readouterr().err


def test_an_error_in_a_library_names_the_agents_own_line(child):
    cause = result_of(child.start({"do": "library"}, an_endpoint()))
    shown = str(Failure("reward", "the agent failed", cause=cause))
    assert re.search(r"decoder.py:\d+ raw_decode, called from \S+running_agents.py:\d+ run", shown)
    own = result_of(child.start({"do": "raise"}, an_endpoint()))
    assert own.place_and_caller == own.place


def test_a_key_in_the_environment_ends_the_sharing(agents_of, monkeypatch):
    notes = []
    monkeypatch.setattr("headrace.watchdog.heartbeat.notify", notes.append)
    agents = agents_of(run)
    assert result_of(agents.start({"do": "set_key"}, an_endpoint())) == PROCESS_LOST
    assert agents.max_episodes == 1
    assert result_of(agents.start({"do": "set_key", "result": "a"}, an_endpoint())) == "a"
    (note,) = notes
    assert "keeps its key in os.environ['AGENT_KEY']" in note


def test_a_wrong_signature_is_an_input_error(agents_of):
    with pytest.raises(InputError, match=r"takes \(row\); write it as .*\(row, endpoint\)"):
        result_of(agents_of(lambda row: 1).start({}, an_endpoint()))
