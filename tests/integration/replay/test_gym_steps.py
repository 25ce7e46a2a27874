"""Which steps a run keeps, and replaying those of PPO."""

import errno
import shlex
import shutil

import pytest

from headrace import InputError, RunError, Trainer
from headrace.checkpoint.kept_steps import kept_steps
from paths import ROOT
from replaying import SquareRoot, jackpot_config, logged_norm, notes, replay, replay_text
from toy_envs import Recall
from toy_runs import contents, fit, settings_for


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Step 3 is named, and step 10, which is the first after a resume, has a spike."""
    out = tmp_path_factory.mktemp("replay") / "a run"
    fit(jackpot_config(9, replay_steps=3), out)
    fit(jackpot_config(11, at=[8]), out)
    return out


def test_a_spike_is_kept_and_traced_to_its_transition(run, tmp_path):
    assert kept_steps(run) == [3, 10]
    assert notes(run, "step_kept")[1].endswith(f"headrace replay {shlex.quote(str(run))} 10")
    before = contents(moved := shutil.copytree(run, tmp_path / "moved"))
    found = replay(moved, 10)
    assert found["logged_grad_norm"] == logged_norm(run, 10) == pytest.approx(found["grad_norm"])
    assert [group["share"] for group in found["groups"]] == pytest.approx([1])
    assert sum(each["share"] for each in found["transitions"] if each["time"] <= 7) > 0.9
    assert "environment 0 at time 7 of fragment 9 gave a reward of 1e+05" in found["cause"]
    assert replay_text(moved, 10).endswith("set gym.normalize_rewards=true\n")
    assert contents(moved) == before


@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_a_recurrent_step_replays(tmp_path, recurrent):
    settings = settings_for(2, env=Recall, recurrent=recurrent, hidden=[8], sequence_length=3)
    settings.learner.replay_steps = [2]
    fit(settings, tmp_path)
    found = replay(tmp_path, 2)
    assert found["grad_norm"] == pytest.approx(logged_norm(tmp_path, 2), rel=1e-3)
    assert [group["share"] for group in found["groups"]] == pytest.approx([1])


def test_a_named_step_is_kept_though_it_is_ordinary(run):
    found = replay(run, 3)
    assert found["grad_norm"] == pytest.approx(logged_norm(run, 3))
    assert found["fix"] == "nothing needs to change"


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (
            5,
            "(?s)the weights.*Kept steps: 3, 10.*toml' learner.replay_steps=5 steps=5$",
        ),
        (12, "(?s)has no step 12.*--resume learner.replay_steps=12 steps=12$"),
        (0, "training begins at step 1"),
    ],
)
def test_another_step_says_what_is_missing(run, step, said):
    with pytest.raises(InputError, match=said):
        replay(run, step)


@pytest.mark.parametrize("name", ["gym", "llm", "lora"])
def test_a_run_of_the_first_release_says_that_it_kept_nothing(name):
    with pytest.raises(InputError, match="the release of Headrace that trained it kept no steps"):
        replay(ROOT / "tests/released/1" / name, 1)


@pytest.mark.parametrize("name", ["step.json", "fragments.safetensors"])
@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data.replace(b"3", b"4")])
def test_a_damaged_step_is_refused(run, tmp_path, name, damage):
    path = shutil.copytree(run / "replay", tmp_path / "replay") / "step-3" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"step-3 is damaged: {name}"):
        replay(tmp_path, 3)


def test_the_step_that_ends_a_run_takes_the_room_of_a_spike(run, tmp_path):
    one_step = sum(map(len, contents(run / "replay/step-10").values())) / 2**30
    config = jackpot_config(20, at=[9 * 32 + 8], replay_gib=1.5 * one_step)
    config.gym.epochs = 5
    with Trainer(config, tmp_path) as trainer:
        for _ in range(10):
            trainer.step()
        assert kept_steps(tmp_path) == [10]
        trainer._loop.workers.learners.workers[0]._role.role.agent.flat[-1] = float("nan")
        with pytest.raises(RunError, match="not finite in 10 updates in a row"):
            trainer.step()
    assert [path.name for path in (tmp_path / "replay").iterdir()] == ["step-11"]
    found = replay(tmp_path, 11)
    assert (found["grad_norm"], found["logged_grad_norm"], found["reproduced"]) == (
        None,
        None,
        True,
    )
    assert "weights were not finite" in found["cause"]
    with pytest.raises(InputError, match="step 10 was not kept: it made room for step 11"):
        replay(tmp_path, 10)


def test_the_transition_that_makes_a_network_non_finite_is_found(tmp_path):
    config = jackpot_config(1, at=[8], observation=0.0)
    config.gym.model = SquareRoot
    fit(config, tmp_path)
    with pytest.raises(InputError, match=r"was a Python object.*set gym\.model to file\.py:NAME"):
        replay(tmp_path, 1)
    settings = tmp_path / "config.toml"
    settings.write_text(settings.read_text().replace("python-object:replaying.", "replaying:"))
    found = replay(tmp_path, 1)
    assert found["grad_norm"] is None
    assert [(each["time"], each["finite"]) for each in found["transitions"]] == [(8, False)]


def test_a_step_after_the_checkpoint_stays_until_it_is_trained_again(tmp_path):
    config = jackpot_config(4, replay_steps=[1, 4])
    config.checkpoint.every = 2
    shutil.rmtree(fit(config, tmp_path))  # as if the run had been killed before it saved step 4
    with Trainer(jackpot_config(4), tmp_path, resume=True) as trainer:
        assert (trainer.step()["step"], kept_steps(tmp_path)) == (3, [1, 4])
        assert (trainer.step()["step"], kept_steps(tmp_path)) == (4, [1])


def test_training_goes_on_when_a_step_cannot_be_kept(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fit(jackpot_config(1, replay_steps=1, replay_gib=1e-6), tmp_path)
    monkeypatch.setattr("headrace.gym.ppo.recording.save_file", full_disk)
    fit(jackpot_config(3, replay_steps=2), tmp_path)
    assert not (tmp_path / "replay").exists()
    for step, why in [(1, "set learner.replay_gib=0.1"), (2, "No space left on device")]:
        assert why in notes(tmp_path, "step_not_kept")[step - 1]
        with pytest.raises(InputError, match=why):
            replay(tmp_path, step)
