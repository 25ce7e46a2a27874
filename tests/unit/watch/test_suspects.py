"""Which death is blamed when their order could not be seen."""

import signal
from types import SimpleNamespace

import pytest

from headrace.watch.member import Member
from headrace.watch.output import Excerpt
from headrace.watch.suspects import Suspects

HELPER, ENGINE = 1003, 1004


def member(pid, parent, title, found, ended, code=-signal.SIGKILL):
    process = SimpleNamespace(pid=pid)
    return Member(process, parent, command=[title], found=found, ended=ended, code=code)


def blamed(helper_times, engine_times, error="EOFError"):
    """A Ray worker loses a child, and kills its other child as the job shuts down."""
    root = member(1001, None, "python", found=0, ended=12, code=1)
    worker = member(1002, root, "ray::Actor", found=5, ended=10.3, code=1)
    helper = member(HELPER, worker, "sleep", *helper_times)
    engine = member(ENGINE, worker, "engine", *engine_times)
    said = f"Traceback (most recent call last):\nRayTaskError: (pid=1002) {error}\n"
    output = SimpleNamespace(excerpts=lambda: [Excerpt(11.5, said.encode())])
    tree = SimpleNamespace(root=root, deaths=[helper, engine, worker])
    suspect = Suspects(tree, output, blames_another=True).likeliest()
    return suspect.member.pid, suspect.certain


def test_of_processes_that_were_found_dead_together_the_newest_is_a_guess():
    assert blamed((10.20, 10), (10.21, 10)) == (ENGINE, False)


@pytest.mark.parametrize("pid", [HELPER, ENGINE])
def test_the_one_that_the_error_names_is_certain(pid):
    assert blamed((10.20, 10), (10.21, 10), f"process {pid} died") == (pid, True)


@pytest.mark.parametrize(
    ("helper", "engine", "first"),
    [((6, 10), (7, 10.1), HELPER), ((6, 10.1), (10.11, 10), ENGINE), ((6, 10), (10.2, 10), HELPER)],
)
def test_an_order_that_was_seen_decides(helper, engine, first):
    assert blamed(helper, engine) == (first, True)
