from contextlib import closing

import psutil
import pytest

from headrace.llm.agents.plan import AgentPlan
from headrace.llm.agents.processes import Agents
from headrace.sandbox.dispatcher import PROCESS_LOST
from running_agents import an_endpoint, paused, result_of, wait_until


@pytest.fixture
def agents():
    with closing(Agents(AgentPlan("running_agents:run", (), 100), 1, 1, 1)) as agents:
        yield agents


def pid_of_next_episode(agents):
    return int(result_of(agents.start({}, an_endpoint())).score)


def test_a_process_with_a_stuck_thread_is_retired_once_its_episodes_end(agents, tmp_path):
    pid = pid_of_next_episode(agents)
    other = paused(agents, "await", tmp_path, "go")
    paused(agents, "thread", tmp_path).stop("too slow")
    wait_until(lambda: pid_of_next_episode(agents) != pid)
    (tmp_path / "go").touch()
    assert result_of(other).score == pid
    wait_until(lambda: not psutil.pid_exists(pid))


@pytest.mark.parametrize("how", ["block", "hold_gil"])
def test_an_episode_that_holds_the_loop_is_told_from_those_that_it_holds_up(agents, tmp_path, how):
    other, hung = paused(agents, "await", tmp_path), paused(agents, how, tmp_path)
    later = agents.start({"result": "done"}, an_endpoint())
    hung.stop("too slow")
    assert str(result_of(hung)) == "TimeoutError: too slow"
    assert "running_agents.py" in result_of(hung).traceback
    assert result_of(other) == PROCESS_LOST
    assert result_of(later) == "done"


def test_blocking_the_loop_is_noted_once(agents, tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr("headrace.watchdog.heartbeat.notify", notes.append)
    for number in range(3):
        (folder := tmp_path / str(number)).mkdir()
        running = paused(agents, "block", folder, "go")
        wait_until(lambda: agents._shared.processes[0].blocked_in)
        (folder / "go").touch()
        result_of(running)
        wait_until(lambda: not agents._shared.processes[0].blocked_in)
    (note,) = notes
    assert "blocks its event loop" in note
    assert "stuck_in_a_tool" in note
