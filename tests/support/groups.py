"""Generating and scoring groups with a rollout worker in this process."""

import itertools
from contextlib import closing

from headrace.workloads import workload_of


def run_groups(config, count=1, **llm):
    llm = {"group_size": 4, "max_new_tokens": 3, "max_turns": 2} | llm
    return finished_groups(config, count, **llm)


def finished_groups(config, count, **llm):
    """Return the workload, and the groups of its first `count` tasks."""
    workload = workload_of(config(llm=llm, checks={"skip": ["env", "reward"]}))
    with closing(workload.rollout_factory()()) as worker:
        worker.submit({number: workload.task(number) for number in range(count)})
        groups = []
        while worker.busy:
            groups += worker.advance()
    return workload, groups


def in_turn(*results):
    """A reward that gives these results, or raises them. It is async, so the order is fixed."""
    remaining = itertools.cycle(results)

    async def judge(completion, row):
        if isinstance(result := next(remaining), Exception):
            raise result
        return result

    return judge
