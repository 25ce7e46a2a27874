"""Which death is blamed when their order could not be seen."""

import signal
from types import SimpleNamespace

import pytest

from headrace.watch.member import Member
from headrace.watch.output import Excerpt
from headrace.watch.suspects import Suspects

WORKER, HELPER, ENGINE = 1002, 1003, 1004
RAISED = f"RayTaskError(EOFError): \x1b[36mray::Actor.work()\x1b[39m (pid={WORKER}, ip=127.0.0.1)"


def member(pid, parent, title, found, ended, code=-signal.SIGKILL):
    process = SimpleNamespace(pid=pid)
    return Member(process, parent, command=[title], found=found, ended=ended, code=code)


def blamed(helper_times, engine_times, error=RAISED, are_orphans=False):
    """A Ray worker loses a child, and kills its other child as the job shuts down."""
    root = member(1001, None, "python", found=0, ended=12, code=1)
    worker = member(WORKER, root, "ray::Actor", found=5, ended=10.3, code=1)
    parent = None if are_orphans else worker
    helper = member(HELPER, parent, "sleep", *helper_times)
    engine = member(ENGINE, parent, "engine", *engine_times)
    said = f"Traceback (most recent call last):\n{error}\n"
    output = SimpleNamespace(excerpts=lambda: [Excerpt(11.5, said.encode())])
    tree = SimpleNamespace(root=root, deaths=[helper, engine, worker])
    suspect = Suspects(tree, output, blames_another=True).likeliest()
    return suspect.member.pid, suspect.certain


def test_of_processes_that_were_found_dead_together_the_newest_is_a_guess():
    assert blamed((10.20, 10), (10.21, 10)) == (ENGINE, False)


@pytest.mark.parametrize("pid", [HELPER, ENGINE])
def test_the_one_that_the_error_names_is_certain(pid):
    assert blamed((10.20, 10), (10.21, 10), f"{RAISED} process {pid} died") == (pid, True)


@pytest.mark.parametrize(
    ("helper", "engine", "first"),
    [((6, 10), (7, 10.1), HELPER), ((6, 10.1), (10.11, 10), ENGINE), ((6, 10), (10.2, 10), HELPER)],
)
def test_an_order_that_was_seen_decides(helper, engine, first):
    assert blamed(helper, engine) == (first, True)


@pytest.mark.parametrize(
    ("found", "error", "expected"),
    [
        (10.3, RAISED, (ENGINE, False)),
        (9, RAISED, (WORKER, True)),
        (10.3, f"ActorDiedError: The actor died unexpectedly. pid: {WORKER}", (WORKER, True)),
    ],
)
def test_orphans_that_appear_as_a_worker_ends_count_only_if_it_lived_to_raise(
    found, error, expected
):
    times = (found, found - 0.1), (found + 0.01, found - 0.1)
    assert blamed(*times, error, are_orphans=True) == expected
