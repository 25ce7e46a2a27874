"""Environments as their authors wrote them: actions, wrappers, ids, randomness and memory."""

import random
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from safetensors.torch import load_file

import tiny
import toy_envs
from headrace import Config, InputError, Trainer, load_policy
from headrace.evaluate import score
from paths import ROOT
from toy_runs import fit, settings_for, train


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("where", ["info", "observation"])
def test_a_dict_action_with_nested_masks_and_far_bounds_is_learnt(tmp_path, where, is_vector):
    def make():
        single = lambda: toy_envs.Order(where)  # noqa: E731
        return SyncVectorEnv([single] * 4) if is_vector else single()

    metrics, checkpoint = train(settings_for(14, 5e-3, env=make), tmp_path)
    assert metrics["eval/reward_mean"] > 0.75
    env = toy_envs.Order(where)
    observation, info = env.reset(seed=0)
    assert env.step(load_policy(checkpoint).act(observation, info.get("action_mask")))[1] > 0.75


@pytest.mark.parametrize("recurrent", ["lstm", "gru", None])
def test_a_task_that_needs_memory_and_masks(tmp_path, recurrent):
    sizes = {"envs_per_worker": 32, "batch_size": 320, "minibatch_size": 160, "hidden": [16]}
    settings = settings_for(
        14, env=toy_envs.Recall, recurrent=recurrent, evaluation={"episodes": 64}, **sizes
    )
    metrics, checkpoint = train(settings, tmp_path)
    if not recurrent:
        assert metrics["eval/info/is_success"] < 0.7
        return
    assert metrics["eval/info/is_success"] == 1
    policy, env = load_policy(checkpoint), toy_envs.Recall()
    for seed in range(8):
        policy.reset()
        (observation, info), is_over = env.reset(seed=seed), False
        while not is_over:
            action = policy.act(observation, info["action_mask"])
            observation, reward, is_over, _, info = env.step(action)
        assert reward == 1


MODULE_RNG = np.random.default_rng()


class Noisy(toy_envs.Counter):
    """Draws from every source of randomness, and seeds none of them."""

    def __init__(self):
        super().__init__(length=4)
        self.offset = random.random() + np.random.rand()
        self.generators = [np.random.default_rng(), None]
        self.rng, self.old, self.plain = (
            np.random.default_rng(),
            np.random.RandomState(),
            random.Random(),
        )

    def step(self, action):
        observation, _, *rest = super().step(action)
        draws = [random.gauss(), np.random.randn(), torch.rand(()).item(), self.offset]
        draws += [self.rng.random(), self.old.rand(), self.plain.random(), self.np_random.random()]
        draws += [
            self.generators[0].random(),
            MODULE_RNG.random(),
            self.observation_space.sample()[0],
        ]
        return observation, float(sum(draws)), *rest


@pytest.mark.parametrize("is_vector", [False, True])
def test_one_seed_gives_one_run_and_leaves_the_programs_generators_alone(tmp_path, is_vector):
    def rewards(name, seed):
        env = (lambda: SyncVectorEnv([Noisy] * 2)) if is_vector else Noisy
        settings = settings_for(3, env=env, evaluation={"every": 1})
        settings.seed = seed
        with Trainer(settings, tmp_path / name) as trainer:
            for _ in range(3):
                np.random.seed(own := random.SystemRandom().randrange(1000))
                trainer.step()
                assert np.random.rand() == np.random.RandomState(own).rand()
        lines = tiny.read_rows(tmp_path / name / "metrics.jsonl")[1:]
        return [(line["reward/mean"], line["eval/reward_mean"]) for line in lines]

    assert rewards("a", 0) == rewards("b", 0) != rewards("c", 1)


class Drawing(toy_envs.Counter):
    """Reports a draw from a module's generator, and the first draws of those that it has seeded."""

    def __init__(self):
        super().__init__(length=1)
        self.np_random, self.first = np.random.RandomState(7), None
        self.new, self.plain = np.random.default_rng(7), random.Random(7)

    def step(self, action):
        self.first = self.first or self.np_random.randn() + self.new.random() + self.plain.random()
        return *super().step(action)[:4], {"first": self.first, "shared": MODULE_RNG.random()}


def test_evaluating_does_not_rewind_a_shared_generator_and_a_seeded_one_is_kept(tmp_path):
    def lines(name, every):
        rollout = {"max_staleness": 0}
        train(
            settings_for(3, env=Drawing, evaluation={"every": every}, rollout=rollout),
            tmp_path / name,
        )
        return tiny.read_rows(tmp_path / name / "metrics.jsonl")[-3:]

    evaluated, plain = lines("a", 1), lines("b", 0)
    draws = [line["info/shared"] for line in evaluated]
    assert draws == [line["info/shared"] for line in plain]
    assert len(set(draws)) == 3
    assert len({line["eval/info/shared"] for line in evaluated}) == 1
    own = Drawing().step(0)[4]["first"]
    assert (plain[0]["info/first"], evaluated[0]["eval/info/first"]) == pytest.approx((own, own))


def test_a_mask_that_is_stacked_with_the_frames(tmp_path):
    stack = lambda env: wrappers.FrameStackObservation(env, 3)  # noqa: E731
    settings = settings_for(env=toy_envs.Picky, env_config={"where": "position"}, wrappers=[stack])
    policy = load_policy(train(settings, tmp_path)[1])  # which raises on an illegal action
    masks = np.eye(9)[[1, 2, 5]]
    assert policy.act({"position": np.zeros((3, 2)), "action_mask": masks}) == 5
    assert policy.module({"position": torch.zeros(1, 3, 2), "action_mask": masks[None]}) == 5


def test_the_module_takes_a_mask_for_only_some_parts(tmp_path):
    module = load_policy(train(settings_for(1, env=toy_envs.Order), tmp_path)[1]).module
    actions = module(torch.ones(4, 1), {"choice": (torch.eye(4), None)})
    assert actions["choice"][0].tolist() == [1, 2, 3, 4]


def test_wrappers_apply_in_order_in_training_evaluation_and_a_resume(tmp_path):
    (tmp_path / "pole.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Short-v0', 'gymnasium.envs.classic_control:CartPoleEnv')\n"
        "def limit(env): return gymnasium.wrappers.TimeLimit(env, 3)\n"
        "def halve(env): return gymnasium.wrappers.ClipReward(env, 0, 0.5)\n"
    )
    (tmp_path / "job.toml").write_text(
        'steps = 1\n[rollout]\nworkers = 0\n[eval]\nevery = 1\n[gym]\nenv = "pole.py:Short-v0"\n'
        'batch_size = 96\nwrappers = ["pole.py:limit", '
        '"gymnasium.wrappers:RecordEpisodeStatistics", "pole.py:halve"]'
    )
    try:
        fit(Config.load(tmp_path / "job.toml"), tmp_path / "run")
        fit(
            Config.load(tmp_path / "run/config.toml", ["steps=2", "checks.skip=env"]),
            tmp_path / "run",
        )
        assert score(tmp_path / "run", [])[1]["eval/info/episode/r"] == 3
    finally:
        gymnasium.registry.pop("Short-v0", None)
    for line in tiny.read_rows(tmp_path / "run/metrics.jsonl")[1:]:
        assert (line["reward/mean"], line["eval/reward_mean"], line["info/episode/r"]) == (
            1.5,
            1.5,
            3,
        )


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("outside", [False, True])
def test_a_vector_environments_recorded_score_is_kept(tmp_path, mode, outside):
    def make():
        inner = (lambda env: env) if outside else wrappers.RecordEpisodeStatistics
        makers = [lambda n=n: inner(toy_envs.Leveled(n)) for n in (4, 4, 4)]
        env = SyncVectorEnv(makers, autoreset_mode=mode)
        return wrappers.vector.RecordEpisodeStatistics(env) if outside else env

    metrics, _ = train(settings_for(1, env=make), tmp_path)
    assert (metrics["info/level"], metrics["eval/info/level"]) == (4, 4)
    if not outside or mode is AutoresetMode.NEXT_STEP:  # the only mode that the wrapper knows
        assert metrics["info/episode/r"] == 4


@pytest.mark.parametrize(
    ("wrap", "setting"),
    [
        (wrappers.NormalizeObservation, "gym.normalize_observations=true"),
        (
            lambda env: wrappers.ClipReward(wrappers.NormalizeReward(env), -1, 1),
            "gym.normalize_rewards",
        ),
        (lambda env: wrappers.vector.NormalizeObservation(SyncVectorEnv([lambda: env])), "_observ"),
    ],
)
def test_statistics_that_cannot_be_saved_get_a_warning(tmp_path, capfd, wrap, setting):
    settings = settings_for(1, env="CartPole-v1", wrappers=[wrap])
    settings.checks.skip = []
    train(settings, tmp_path)
    assert setting in capfd.readouterr().err


@pytest.mark.parametrize(
    ("gym", "message"),
    [
        ({"wrappers": [lambda env: None]}, "gym.wrappers: .* returned a NoneType"),
        ({"wrappers": "gymnasium.wrappers:TimeLimit"}, "TimeLimit failed: .*max_episode_steps"),
        ({"wrappers": ["gymnasium.wrappers:TimeLimt"]}, "has no function or class 'TimeLimt'"),
        ({"recurrent": True}, 'should be "lstm" or "gru"'),
        ({"recurrent": "lstm", "model": torch.nn.Linear}, "set it or model, not both"),
    ],
)
def test_bad_input(tmp_path, gym, message):
    with pytest.raises(InputError, match=message):
        train(settings_for(env="CartPole-v1", **gym), tmp_path)


@pytest.mark.parametrize("in_own_units", [False, True])
def test_a_users_network_still_reaches_the_action_that_it_means(tmp_path, capfd, in_own_units):
    class ThreeQuarters(torch.nn.Module):
        def __init__(self, observation_space, action_space):
            super().__init__()
            self.value = torch.nn.Linear(3, 1)
            self.mean = 1.0 if in_own_units else (action_space.low + 3 * action_space.high)[0] / 4

        def forward(self, obs):
            return torch.full((len(obs), 1), float(self.mean)), self.value(obs)

    wraps = ["gymnasium.wrappers:ClipAction"] * in_own_units
    saved = train(settings_for(1, env="Pendulum-v1", model=ThreeQuarters, wrappers=wraps), tmp_path)
    assert load_policy(saved[1], ThreeQuarters).act([0, 0, 0]) == [1]  # in -2 to 2
    assert ("means are rescaled" in capfd.readouterr().err) != in_own_units


def test_a_released_run_goes_on_without_rescaling_or_capping(tmp_path):
    def acts_unscaled(checkpoint):
        """Pendulum's torque is from -2 to 2, so rescaling doubles it."""
        weights = load_file(checkpoint / "policy.safetensors")
        observation = weights["normalisers.0.mean"].numpy()  # which is normalised to zeros
        hidden = weights["network.policy.0.bias"].tanh()
        mean = weights["network.policy.2.weight"] @ hidden + weights["network.policy.2.bias"]
        return load_policy(checkpoint).act(observation) == pytest.approx(mean.numpy(), rel=1e-3)

    run = shutil.copytree(ROOT / "tests/released/1/gym", tmp_path / "run")
    assert acts_unscaled(run / "checkpoints/step-2")
    for steps in (3, 4):
        resumed = fit(Config.load(run / "config.toml", [f"steps={steps}"]), run)
        assert acts_unscaled(resumed)
        assert '"caps_traces": false' in (resumed / "checkpoint.json").read_text()
    warm = Config.load(run / "config.toml", [f"checkpoint.init_from={run}"])
    assert acts_unscaled(fit(warm, tmp_path / "warm"))
    assert not acts_unscaled(fit(Config.load(run / "config.toml"), tmp_path / "new"))
