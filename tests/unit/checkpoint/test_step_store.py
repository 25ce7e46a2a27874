"""Which kept steps stay when the room on disk runs out."""

import pytest

from headrace import InputError
from headrace.checkpoint.kept_steps import KeepReason, kept_steps, write_manifest
from headrace.checkpoint.step_store import StepStore

STEP_BYTES = 10_000


def keep(run, step, reason, *, fit):
    """Keep a step as a newly started run would, where `fit` steps have room."""
    store = StepStore(run, (fit + 0.5) * STEP_BYTES / 2**30)
    store.draft.mkdir(parents=True)
    (store.draft / "weights").write_bytes(bytes(STEP_BYTES))
    write_manifest(store.draft, {"reason": reason})
    return store.commit(step, reason)


def test_the_latest_of_the_least_important_steps_makes_room(tmp_path):
    reasons = [KeepReason.SPIKE, KeepReason.NONFINITE_AGAIN, KeepReason.SPIKE]
    reasons += [KeepReason.SPIKE, KeepReason.NONFINITE, KeepReason.NAMED]
    removed = [keep(tmp_path, step, reason, fit=3) for step, reason in enumerate(reasons, 1)]
    assert removed == [[], [], [], [2], [4], [3]]
    with pytest.raises(InputError, match=r"set learner\.replay_gib=0\.1"):
        keep(tmp_path, 7, KeepReason.SPIKE, fit=3)
    assert kept_steps(tmp_path) == [1, 5, 6]


def test_a_step_that_was_rolled_back_makes_room_for_any_other(tmp_path):
    keep(tmp_path, 9, KeepReason.NAMED, fit=1)
    assert keep(tmp_path, 5, KeepReason.NONFINITE_AGAIN, fit=1) == [9]


def test_only_named_steps_are_kept_beyond_twenty(tmp_path):
    for step in range(1, 21):
        keep(tmp_path, step, KeepReason.SPIKE, fit=100)
    with pytest.raises(InputError, match="at most 20 steps"):
        keep(tmp_path, 21, KeepReason.SPIKE, fit=100)
    assert keep(tmp_path, 22, KeepReason.NAMED, fit=100) == []
