"""Agents that fail in the way that their row asks for, and helpers to run them."""

import asyncio
import ctypes
import json
import os
import sys
import time
from pathlib import Path

from headrace.llm.agents.types import Endpoint

DEADLINE_S = 120


def an_endpoint():
    """Not a constant, since a key in a global would keep episodes from sharing a process."""
    return Endpoint("http://127.0.0.1:9/v1", "key-of-the-episode", "tiny")


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def paused(agents, how, folder, until="until"):
    """Start an episode, and return once it waits for the file `until`."""
    began = folder / f"began-{how}"
    running = agents.start({"do": how, "began": began, "until": folder / until}, an_endpoint())
    wait_until(began.exists)
    return running


def result_of(running):
    return running.result.result(DEADLINE_S)


def stuck_in_a_tool(row):
    Path(row["began"]).touch()
    while not Path(row["until"]).exists():
        time.sleep(0.01)


async def waiting_in_a_tool(row):
    Path(row["began"]).touch()
    while not Path(row["until"]).exists():
        await asyncio.sleep(0.01)


async def exits():
    sys.exit(3)


async def run(row, endpoint):
    match row.get("do"):
        case "raise":
            raise ValueError(f"no luck with {endpoint.api_key}")
        case "exit":
            await asyncio.gather(exits())
        case "os_exit":
            print("x" * 100_000, f"the licence of {endpoint.api_key} ran out", sep="\n")
            os._exit(4)
        case "library":
            json.loads("no JSON")
        case "segfault":
            ctypes.string_at(0)
        case "await":
            await asyncio.gather(waiting_in_a_tool(row))
        case "thread":
            await asyncio.to_thread(stuck_in_a_tool, row)
        case "block":
            stuck_in_a_tool(row)
        case "hold_gil":
            # A deadlock, since the signal that asks for a stack would end a sleep.
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.creat(bytes(row["began"]), 0o600)
            libc.pthread_mutex_lock(mutex)
        case "set_key":
            os.environ["AGENT_KEY"] = endpoint.api_key
    return row.get("result", os.getpid())
