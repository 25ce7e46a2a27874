"""A run directory and a checkpoint folder each have one owner, whatever users do to them."""

import json
import shutil
import uuid

import fsspec
import pytest
from typer.testing import CliRunner

from headrace import InputError, Trainer, load_policy
from headrace.checkpoint import owner
from headrace.cli import app
from toy_runs import cartpole, contents, fit, steps_of


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("headrace.checkpoint.rundir._LOCK_WAIT_S", 0.05)
    monkeypatch.setattr(owner, "_RENEW_EVERY_S", 0.05)


@pytest.fixture(params=["disk", "url"])
def shared(request, tmp_path):
    """The `checkpoint` section of a run that saves outside its directory."""
    is_url = request.param == "url"
    return {"dir": f"memory://{uuid.uuid4()}/lr[1e-3]" if is_url else str(tmp_path / "saves")}


def stored(section):
    system, path = fsspec.core.url_to_fs(section["dir"])
    return {name: system.cat_file(name) for name in system.find(path)}


def forget_starts(run, section):
    """Leave a run as the first release stored it."""
    (run / ".starts").unlink()
    system, path = fsspec.core.url_to_fs(section["dir"])
    system.rm_file(f"{path}/owner.json")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_copy_of_a_run_is_refused_and_a_moved_run_goes_on(tmp_path, shared, is_old):
    original, copy = tmp_path / "a", tmp_path / "b"
    fit(cartpole(2, checkpoint=shared), original)
    if is_old:
        forget_starts(original, shared)
    shutil.copytree(original, copy)
    before = stored(shared), contents(copy)
    with pytest.raises(InputError, match=f"belongs to the run in {original}"):
        fit(cartpole(6, checkpoint=shared, learner={"lr": 0.1}), copy)
    assert (stored(shared), contents(copy)) == before

    moved = original.rename(tmp_path / "c")
    fit(cartpole(4, checkpoint=shared), moved)
    assert steps_of(moved) == [1, 2, 3, 4]
    shutil.rmtree(moved)  # as if the copy were on a machine that cannot see the original
    with pytest.raises(InputError, match=r"belongs to the run in .*delete \S+/owner\.json"):
        fit(cartpole(6, checkpoint=shared), copy)


def test_a_copy_that_has_its_own_checkpoints_goes_its_own_way(tmp_path):
    fit(cartpole(2), tmp_path / "a")
    fit(cartpole(3), shutil.copytree(tmp_path / "a", tmp_path / "b"))
    fit(cartpole(2, checkpoint={"dir": tmp_path / "saves"}), tmp_path / "c")
    theirs = {"dir": shutil.copytree(tmp_path / "saves", tmp_path / "other")}
    fit(cartpole(3, checkpoint=theirs), shutil.copytree(tmp_path / "c", tmp_path / "d"))
    assert steps_of(tmp_path / "b") == steps_of(tmp_path / "d") == [1, 2, 3]


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_seed_is_refused_before_the_first_has_saved(tmp_path, shared, resume):
    with Trainer(cartpole(2, checkpoint=shared), tmp_path / "a") as first:
        with pytest.raises(InputError, match="a live run holds"):
            Trainer(cartpole(2, seed=1, checkpoint=shared), tmp_path / "b", resume=resume)
        first.fit()
    assert not (tmp_path / "b").exists()
    shutil.rmtree(tmp_path / "a")  # two pods may each have a directory at this path
    with pytest.raises(InputError, match="with seed=0"):
        fit(cartpole(4, seed=1, checkpoint=shared), tmp_path / "a")


def test_a_folder_is_free_again_if_its_run_saved_nothing(tmp_path, shared):
    Trainer(cartpole(2, checkpoint=shared), tmp_path / "a").close()
    fit(cartpole(2, checkpoint=shared), tmp_path / "b")
    with pytest.raises(InputError, match="belongs to the run in"):
        fit(cartpole(2, checkpoint=shared), tmp_path / "a")


def test_the_checkpoints_inside_another_run_are_that_runs(tmp_path):
    inside = {"dir": tmp_path / "a/checkpoints"}
    with Trainer(cartpole(2), tmp_path / "a"), pytest.raises(InputError, match="belongs to"):
        Trainer(cartpole(2, checkpoint=inside), tmp_path / "b")


def test_the_record_of_a_lost_node_expires_and_its_run_can_no_longer_write(tmp_path, monkeypatch):
    monkeypatch.setattr(owner, "_EXPIRES_AFTER_S", 0.1)
    url = {"dir": f"memory://{uuid.uuid4()}/saves"}
    with Trainer(cartpole(9, checkpoint=url), tmp_path / "a") as cut_off:
        monkeypatch.setattr(owner.FolderClaim, "_renew", lambda *_: None)
        cut_off.step()
        fit(cartpole(2, seed=1, checkpoint=url), tmp_path / "b")
        before = stored(url)
        with pytest.raises(InputError, match=f"the run in {tmp_path / 'b'} .* has taken over"):
            cut_off.step()
    assert stored(url) == before
    assert [path.name for path in tmp_path.glob("a-rescued-*/*")] == ["step-2"]


@pytest.mark.parametrize("kept", [["config.toml", "metrics.jsonl", "groups.jsonl"], []])
def test_whole_checkpoints_are_enough_to_resume(tmp_path, kept):
    fit(cartpole(2), tmp_path)
    for path in tmp_path.iterdir():
        if path.name not in [*kept, "checkpoints"]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    result = CliRunner().invoke(app, ["train", str(tmp_path), "steps=3", "--resume"])
    assert result.exit_code == 0, result.exception
    assert steps_of(tmp_path) == [1, 2, 3]
    assert json.loads((tmp_path / "checkpoints/step-3/checkpoint.json").read_text())["step"] == 3


def test_logs_may_be_deleted_during_a_run(tmp_path):
    with Trainer(cartpole(2), tmp_path) as trainer:
        trainer.step()
        shutil.rmtree(tmp_path / "logs")
        trainer.step()
    assert steps_of(tmp_path) == [1, 2]


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_run_whose_directory_is_deleted_stops_and_saves_beside_it(tmp_path, is_reused):
    out = tmp_path / "run"
    with Trainer(cartpole(9), out) as trainer:
        trainer.step()
        shutil.rmtree(out)
        if is_reused:
            fit(cartpole(2, seed=1), out)
        before = contents(out)
        with pytest.raises(InputError, match="was deleted or moved while the run was using it"):
            trainer.step()
    assert contents(out) == before
    assert out.exists() == is_reused
    (rescued,) = tmp_path.glob("run-rescued-*")
    assert load_policy(rescued / "step-1").act([0, 0, 0, 0]) in (0, 1)
    if not is_reused:
        fit(cartpole(3, checkpoint={"dir": rescued}), out)
        assert steps_of(out) == [1, 2, 3]


@pytest.mark.parametrize("name", ["step-100", "step-1", "step-8"])
def test_a_checkpoint_copied_under_another_number_is_ignored_and_kept(tmp_path, capfd, name):
    saves = fit(cartpole(6), tmp_path).parent
    kept = sorted(contents(shutil.copytree(saves / "step-4", saves / name)).values())
    fit(cartpole(10), tmp_path)
    said = capfd.readouterr().err
    assert f"{name} is a copy of step 4, and is ignored" in said
    assert "resuming after step 6" in said
    assert steps_of(tmp_path) == list(range(1, 11))
    (copy,) = set(saves.iterdir()) - {saves / "step-8", saves / "step-10"}
    assert sorted(contents(copy).values()) == kept


@pytest.mark.parametrize(
    ("arguments", "instead"),
    [
        (["train", "cartpole", "--out", "s3://bucket/run"], "set checkpoint.dir"),
        (["train", "gs://bucket/run", "--resume"], "set checkpoint.dir"),
        (["export", "run", "s3://bucket/model"], "then upload"),
    ],
)
def test_a_url_is_never_taken_for_a_local_folder(tmp_path, monkeypatch, arguments, instead):
    monkeypatch.chdir(tmp_path)
    assert instead in str(CliRunner().invoke(app, arguments).exception)
    with pytest.raises(InputError, match="not a URL"):
        Trainer(cartpole(1), "s3://bucket/run")
    assert list(tmp_path.iterdir()) == []


def test_a_file_system_with_real_folders_is_pruned_whole(tmp_path):
    fit(cartpole(6, checkpoint={"dir": f"file://{tmp_path}/a*/b", "keep": 1}), tmp_path / "run")
    assert {path.name for path in (tmp_path / "a*/b").iterdir()} == {"owner.json", "step-6"}
