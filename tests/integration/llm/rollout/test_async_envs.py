import asyncio
import decimal
import os
import threading
from contextlib import closing

import pytest

from headrace.config.llm import LLMConfig
from headrace.llm.envs.server import EnvRequest, plan_episodes
from headrace.sandbox.concurrent_pool import ConcurrentPool
from headrace.sandbox.dispatcher import PROCESS_LOST
from running_agents import DEADLINE_S

EPISODES = 256
barrier = asyncio.Barrier(EPISODES)


async def meet() -> int:
    return await barrier.wait()


def is_main() -> bool:
    asyncio.run(asyncio.sleep(0))
    return threading.current_thread() is threading.main_thread()


class Env:
    def reset(self, row):
        decimal.getcontext().prec = 3

    async def step(self, message):
        if message["content"] == "hang":
            await asyncio.Event().wait()
        if message["content"] == "crash":
            os._exit(4)
        return str(decimal.Decimal(1) / 3), 0, False


@pytest.fixture
def pool_of():
    def make(timeout_s=600, **llm):
        config = LLMConfig(model="m", data="d", reward="r", **llm)
        plan = plan_episodes(config, for_other_processes=True)
        return closing(ConcurrentPool(plan.service, 1, timeout_s))

    return make


def step(pool, episode, content="", tools=()):
    calls = [{"function": {"name": name, "arguments": {}}} for name in tools]
    message = {"role": "assistant", "content": content, "tool_calls": calls}
    return pool.submit(EnvRequest(episode, message=message))


def test_async_tools_wait_together_and_plain_ones_keep_the_main_thread(pool_of):
    with pool_of(tools=[f"{__file__}:meet", f"{__file__}:is_main"]) as pool:
        for episode in range(EPISODES):
            pool.submit(EnvRequest(episode, {}))
        steps = [step(pool, episode, tools=["meet", "is_main"]) for episode in range(EPISODES)]
        replies = [one.result(DEADLINE_S).messages for one in steps]
    assert {int(first["content"]) for first, _ in replies} == set(range(EPISODES))
    assert {second["content"] for _, second in replies} == {"true"}


def test_a_hung_step_costs_one_episode_and_a_crash_is_put_down_to_its_own(pool_of):
    with pool_of(1, env=f"{__file__}:Env") as pool:
        for episode in range(3):
            pool.submit(EnvRequest(episode, {}))
        cause = step(pool, 0, "hang").result(DEADLINE_S)
        assert str(cause) == "TimeoutError: the environment did not return in 1 s"
        assert cause.place.endswith(" step")
        assert step(pool, 1).result(DEADLINE_S).messages[0]["content"] == "0.333"
        waiting, crashing = step(pool, 1, "hang"), step(pool, 2, "crash")
        assert "exited with status 4" in crashing.result(DEADLINE_S).message
        assert waiting.result(DEADLINE_S) == PROCESS_LOST
