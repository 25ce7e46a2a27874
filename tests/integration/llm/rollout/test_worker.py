"""The rollout worker's handling of open episodes."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from groups import finished_groups
from headrace import InputError
from headrace.workloads import workload_of
from paths import SUPPORT

TASKS = SUPPORT / "tiny_tasks.py"


def wait_for_dots(file, count):
    deadline = time.monotonic() + 60
    while not (file.exists() and len(file.read_text()) >= count) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert file.read_text() == "." * count


def worker_in_mid_episode(config, folder, groups, reward_processes=1):
    rollout = {"reward_processes": reward_processes}
    llm = {"env": f"{TASKS}:Endless", "env_config": {"folder": str(folder)}, "group_size": 2}
    llm["engine_args"] = {"max_num_seqs": 2}
    workload = workload_of(config(llm=llm, rollout=rollout, checks={"skip": "env"}))
    worker = workload.rollout_factory()()
    worker.submit({number: workload.task(number) for number in range(groups)})
    while not worker.engine.busy:
        worker.advance()
    # The engine is busy once the first environment has answered. An episode that is cancelled
    # before its environment opens has nothing to close, so wait for the others too.
    wait_for_dots(folder / "opened", 4)
    return worker


def test_open_episodes_are_bounded_and_are_closed_with_the_worker(config, tmp_path):
    worker_in_mid_episode(config, tmp_path, groups=9).close()
    assert (tmp_path / "closed").read_text() == "." * 4


@pytest.mark.parametrize("processes", [0, 1])
def test_a_cancelled_groups_episodes_are_closed_at_once(config, tmp_path, processes):
    closed = tmp_path / "closed"
    with closing(worker_in_mid_episode(config, tmp_path, 2, reward_processes=processes)) as worker:
        worker.cancel([0])
        wait_for_dots(closed, 2)
    assert closed.read_text() == "." * 4


def test_collecting_unfinished_episodes_submits_no_work(config, tmp_path, monkeypatch):
    """The collector may run inside any executor's `submit`, where a second one would deadlock."""
    submitted = []
    gc.disable()
    try:
        worker_in_mid_episode(config, tmp_path, groups=2).close()
        monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *call: submitted.append(call))
        gc.collect()
    finally:
        gc.enable()
    assert submitted == []


def test_each_turn_keeps_its_own_reward(config):
    _, (group,) = finished_groups(config, 1, env=f"{TASKS}:Endless", reward=[], max_turns=3)
    for trajectory in group.payload:
        assert [int(turn.reward) for turn in trajectory.turns] == [
            len(turn.text) for turn in trajectory.turns
        ]
        assert len(trajectory.turns) == 3
        assert trajectory.reward == pytest.approx(sum(turn.reward for turn in trajectory.turns))


def test_it_works_on_a_thread_that_already_runs_an_event_loop(config):
    """Jupyter runs every cell like this."""

    async def cell():
        task = asyncio.current_task()
        _, groups = finished_groups(config, 2)
        await asyncio.sleep(0)
        assert asyncio.current_task() is task
        return groups

    rewards = [group.rewards for group in finished_groups(config, 2)[1]]
    assert [group.rewards for group in asyncio.run(cell())] == rewards


def test_a_reward_in_this_process_may_run_its_own_event_loop(config):
    def reward(completion, row):
        return asyncio.run(asyncio.sleep(0, result=0.5))

    _, (group,) = finished_groups(config, 1, reward=reward)
    assert set(group.rewards) == {0.5}


def test_an_interrupt_in_a_reward_reaches_the_caller_at_once_and_quietly(config, caplog, recwarn):
    calls = []

    def reward(completion, row):
        calls.append(completion)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        finished_groups(config, 2, reward=reward, max_new_tokens=1)
    gc.collect()
    assert len(calls) == 1
    assert not [record for record in caplog.records if record.name == "asyncio"]
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


@pytest.mark.parametrize("llm", [{}, {"env": f"{TASKS}:Endless"}], ids=["one turn", "several"])
def test_an_error_inside_an_episode_reaches_the_caller(config, llm):
    with pytest.raises(InputError, match="kv_cache_memory_bytes"):
        finished_groups(config, 1, engine_args={"kv_cache_memory_bytes": 1}, **llm)
