"""PPO's usual failures, on made-up metrics."""

import json
import random

import pytest
import tomli_w

from made_up_runs import judge

USUAL = {
    "reward/std": 10,
    "episode/length_mean": 100,
    "policy/entropy": 0.6,
    "policy/approx_kl": 0.01,
    "policy/clipfrac": 0.1,
    "policy/updates": 16,
    "policy/value_loss": 1,
    "policy/explained_variance": 0.8,
    "policy/observation_rms": 1,
}


def verdict(folder, metrics, gym, reward=lambda step: 20, lr=3e-4, evaluated=lambda step: {}):
    rng, lines = random.Random(0), [{"step": 0} | evaluated(0)]
    for step in range(1, 61):
        counts = {"step": step, "env_steps": 2000 * step, "episode/count": 20 * step}
        lines.append(USUAL | counts | {"reward/mean": reward(step) + rng.gauss(0, 1)} | metrics)
        lines[-1] |= evaluated(step)
    settings = {"steps": 60, "learner": {"lr": lr}, "gym": {"epochs": 4} | gym}
    (folder / "config.toml").write_text(tomli_w.dumps(settings))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return judge(folder)


@pytest.mark.parametrize(
    ("metrics", "gym", "fix"),
    [
        ({"policy/observation_rms": 900}, {}, "gym.normalize_observations=true"),
        ({"policy/value_loss": 5000, "policy/explained_variance": 0}, {}, "gym.normalize_rewards"),
        ({"policy/approx_kl": 0.3}, {}, "gym.epochs (now 4), or set gym.target_kl"),
        ({"policy/clipfrac": 0.7}, {"clip": 0.001}, "raise gym.clip (now 0.001)"),
        ({"policy/updates": 1}, {"target_kl": 1e-6}, "raise gym.target_kl"),
        ({}, {"entropy_coef": 1.0}, "lower gym.entropy_coef (now 1)"),
        ({}, {"gamma": 0.5}, "raise gym.gamma (now 0.5)"),
    ],
)
def test_a_sign_names_its_setting_and_is_only_a_note_if_the_run_improved(
    tmp_path, metrics, gym, fix
):
    (finding,) = verdict(tmp_path, metrics, gym).findings
    assert fix in finding.fix
    stalled = verdict(tmp_path, metrics, gym, lambda step: 5 * min(step, 10))
    assert (stalled.state, fix in stalled.caveats[0]) == ("learning", True)
    assert verdict(tmp_path, metrics, gym, lambda step: 5 * step).caveats == []


def test_a_useless_value_network_is_blamed_unless_the_learning_rate_is_tiny(tmp_path):
    metrics = {"policy/explained_variance": 0.01, "policy/approx_kl": 1e-4}
    assert "gym.recurrent=lstm" in verdict(tmp_path, metrics, {}).findings[0].fix
    assert "raise learner.lr" in verdict(tmp_path, metrics, {}, lr=1e-7).findings[0].fix


def test_self_play_is_judged_only_by_its_evaluations(tmp_path):
    def against_random(gain):
        def evaluated(step):
            line = {
                "eval/reward_mean": gain * step / 60,
                "eval/reward_std": 1,
                "eval/episodes": 500,
            }
            return {} if step % 30 else line

        return verdict(tmp_path, game, {}, falling, evaluated=evaluated)

    game, falling = {"episode/win_rate": 0.5}, lambda step: -step
    unjudged = verdict(tmp_path, game, {}, falling)
    assert (unjudged.state, "set eval.every" in unjudged.caveats[0]) == ("unclear", True)
    assert against_random(0.8).state == "learning"
    assert "gym.past_versions" in against_random(0).findings[0].fix
