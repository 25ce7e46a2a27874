"""The simulator, against cases worked by hand."""

from dataclasses import replace

import pytest

from headrace.analysis.profile import RunLayout
from headrace.analysis.simulator import SimulatedGroup, Simulator, Timings, Work, slowdown
from headrace.core.schedule import Outcome

LAYOUT = RunLayout(steps=10, groups_per_step=2, workers=1, reward_processes=1, cores=1000)
KEPT = SimulatedGroup(seconds=1, rewards=(), outcome=Outcome.GRADIENT)
FLAT = replace(KEPT, outcome=Outcome.ZERO_VARIANCE)
TIMINGS = Timings(
    groups=[KEPT],
    training=[Work(1)],
    sending=Work(0),
    loading=0,
    between_steps=0,
    worker_cores=1,
    reward_cores=0,
)
SCORED = {"groups": [replace(KEPT, seconds=0.001, rewards=(2, 2))]}
WAITING = {"groups": [replace(KEPT, seconds=0.001, waiting=9)]}


@pytest.mark.parametrize(
    ("layout", "timings", "seconds"),
    [
        ({}, {}, 10 * (2 + 1)),
        ({"workers": 2}, {}, 10 * (1 + 1)),
        ({"workers": 2, "cores": 2}, {}, 10 * (slowdown(cores=2, wanted=2) + 1)),
        ({"workers": 2, "cores": 1}, {}, 10 * (2 + 1)),
        ({"workers": 2, "cores": 1}, {"worker_cores": 0.01}, 10 * (1 + 1)),
        ({"workers": 2, "max_staleness": 1, "splits_batch": True}, {}, 1 + 10),
        ({"workers": 0, "max_staleness": 1}, {}, 10 * (2 + 1)),
        ({}, {"marginal": 0}, 10 * (1 + 1)),
        ({}, SCORED, 10 * (4 * 2 + 1)),
        ({"reward_processes": 4}, SCORED, 10 * (2 + 1)),
        ({}, WAITING, 10 * (9 + 1)),
        ({"workers": 0}, WAITING, 10 * (9 + 1)),
        ({"max_staleness": 1}, WAITING, 5 * (9 + 1) + 1),
        ({}, WAITING | {"max_open": 1}, 10 * (2 * 9 + 1)),
        ({"workers": 2}, WAITING | {"max_open": 1}, 10 * (9 + 1)),
        ({"sample_full_batch": True}, {"groups": [FLAT, KEPT]}, 10 * (4 + 1)),
    ],
)
def test_the_simulator_gives_the_time_worked_by_hand(layout, timings, seconds):
    simulator = Simulator(replace(LAYOUT, **layout), replace(TIMINGS, **timings), 10)
    assert simulator.seconds() == pytest.approx(seconds, rel=0.01)


def test_busy_neighbours_slow_a_job_less_than_sharing_its_core_does():
    assert slowdown(cores=2, wanted=1) == 1
    assert 1 < slowdown(cores=2, wanted=2) < slowdown(cores=1, wanted=2) == 2
    assert slowdown(cores=2, wanted=4) == 2 * slowdown(cores=2, wanted=2)
