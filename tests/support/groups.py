"""Generating and scoring groups with a rollout worker in this process."""

from contextlib import closing

from headrace.workloads import workload_of


def run_groups(config, count=1, **llm):
    llm = {"group_size": 4, "max_new_tokens": 3, "max_turns": 2} | llm
    workload = workload_of(config(llm=llm, checks={"skip": ["env", "reward"]}))
    with closing(workload.rollout_factory()()) as worker:
        worker.submit({number: workload.task(number) for number in range(count)})
        groups = []
        while worker.busy:
            groups += worker.advance()
    return workload, groups
