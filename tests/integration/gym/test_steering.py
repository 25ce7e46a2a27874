"""`call_envs`, metrics from infos, and videos."""

import io

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from PIL import Image

import toy_envs
from headrace import InputError, Trainer
from headrace.evaluate import score
from toy_runs import crash, settings_for, train


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_curriculum_reaches_training_only_and_survives_a_resume(tmp_path, capfd, is_vector):
    env = (lambda: SyncVectorEnv([toy_envs.Leveled] * 4)) if is_vector else toy_envs.Leveled
    settings = settings_for(3, env=env, evaluation={"every": 1}, rollout={"max_staleness": 0})
    with Trainer(settings, tmp_path) as trainer:
        assert trainer.call_envs("raise_level") == [1] * 4  # before any environment existed
        assert trainer.step()["info/level"] == 1
        for name, arguments, message in [
            ("rase_level", (), "no attribute 'rase_level'"),
            ("raise_level", ("x",), r"call_envs\('raise_level'\) failed: ValueError"),
        ]:
            with pytest.raises(InputError, match=message):
                trainer.call_envs(name, *arguments)
        trainer.call_envs("raise_level", by=np.int64(2))
        trainer.call_envs("raise_level", np.array(0))
        metrics = trainer.step()
        assert (metrics["reward/mean"], metrics["eval/info/level"]) == (3, 0)
    capfd.readouterr()
    with Trainer(settings, tmp_path, resume=True) as trainer:
        assert trainer.call_envs("level") == [3] * 4
    assert "call_envs('raise_level') is not repeated" in capfd.readouterr().err


class Moving(toy_envs.Counter):
    def reset(self, *, seed=None, options=None):
        self.walls = [4]
        return super().reset()

    def move_goal(self):
        self.goal = self.walls[0]


def test_a_call_after_the_last_checkpoint_is_repeated_among_many_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.gym.env_calls._MOST_CALLS", 5)
    with Trainer(settings_for(1, env=Moving), tmp_path) as trainer:
        trainer.fit()
        for name in ["move_goal", *["length"] * 9]:
            trainer.call_envs(name)
    with Trainer(settings_for(2, env=Moving), tmp_path, resume=True) as trainer:
        assert trainer.call_envs("goal") == [4] * 4


def test_a_run_stops_at_a_number_from_the_info(tmp_path):
    settings = settings_for(9, env=toy_envs.Leveled, evaluation={"env_config": {"level": 5}})
    settings.stop_at = {"eval/info/level": 6, "info/level": 2}
    with Trainer(settings, tmp_path) as trainer:
        while not trainer.stop_reason:
            trainer.call_envs("raise_level")
            metrics = trainer.step()
    assert (metrics["step"], metrics["eval/info/level"]) == (2, 5)


class Drawn(toy_envs.Counter):
    """Its frame is as bright as its step count."""

    def __init__(self, length=4, render_mode=None):
        super().__init__(length)
        self.render_mode = render_mode

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((8, 10, 3), 50 * self.buffer[0] % 256, np.uint8)
        return None


def brightness(path):
    video, values = Image.open(io.BytesIO(path.read_bytes())), []
    for frame in range(video.n_frames):
        video.seek(frame)
        values.append(round(np.mean(video.convert("L")) / 50))
    return values


def test_an_evaluation_records_a_whole_episode_and_the_report_shows_it(tmp_path):
    settings = settings_for(3, env=f"{__file__}:Drawn", evaluation={"video": True, "every": 1})
    settings.checkpoint.every = 2
    trainer = Trainer(settings, run := tmp_path / "run")
    assert [trainer.step()["eval/episodes"] for _ in range(2)] == [10, 10]
    (run / "videos/step-3.webp").write_bytes(b"from a step that was not saved")
    crash(trainer)
    with Trainer(settings, run, resume=True):
        assert sorted(path.name for path in (run / "videos").iterdir())[-1] == "step-2.webp"
    assert brightness(run / "videos/step-2.webp") == [0, 1, 2, 3, 4]
    assert (run / "report.html").read_text().count('<img src="data:image/webp;base64,') == 2

    score(run, ["eval.env_config.length=1000", "eval.episodes=1"], tmp_path / "long")
    assert 150 <= len(brightness(tmp_path / "long/videos/step-2.webp")) <= 300


@pytest.mark.parametrize("env", ["CartPole-v1", "pettingzoo.classic.tictactoe_v3"])
def test_other_peoples_environments_are_filmed(tmp_path, env):
    evaluation = {"video": True, "every": 0, "episodes": 1}
    with Trainer(settings_for(env=env, evaluation=evaluation), tmp_path) as trainer:
        trainer.evaluate()
    assert len(brightness(tmp_path / "videos/step-0.webp")) > 5


@pytest.mark.parametrize("env", [toy_envs.Counter, lambda: Drawn()])
def test_an_environment_that_cannot_draw_is_refused_before_training(tmp_path, env):
    with pytest.raises(InputError, match=r"eval\.video: .*have gym\.env take render_mode"):
        train(settings_for(env=env, evaluation={"video": True}), tmp_path)
