"""PPO's arithmetic, against values worked by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

import toy_envs
from headrace.config.gym import GymConfig
from headrace.gym.envs.actions import ActionCodec
from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.envs.vector import SerialEnvs, VectorEnvs
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec
from headrace.gym.models.distributions import ActionHead, Gaussian
from headrace.gym.models.normalise import RunningMeanStd
from headrace.gym.ppo.adam import FlatAdam
from headrace.gym.ppo.advantages import gae
from headrace.gym.ppo.batch import Batch, make_batch
from headrace.gym.ppo.loss import AutogradLoss
from headrace.gym.rollout.runner import EnvRunner
from headrace.gym.rollout.sampler import make_sampler
from headrace.gym.types import Fragment

CODEC = SpaceCodec(toy_envs.Counter.observation_space, spaces.Discrete(2), None)
SPEC = ModelSpec(CODEC, [], "tanh", False, None)
CPU = torch.device("cpu")


def collect(mode, steps, complete=False):
    made = toy_envs.two_counters(mode)
    agent = ActorCritic(SPEC, CPU)
    runner = EnvRunner((VectorEnvs if mode else SerialEnvs)(CODEC, made), make_sampler(agent))
    runner.reset(0)
    fragment = toy_envs.result_of(runner.collect(steps, 0.5, complete))
    return fragment, [episode[:2] for episode in runner.pop_episodes()], agent


def head(choices):
    return ActionHead(ActionCodec(spaces.MultiDiscrete(choices), rescale=True))


def by_env(fragment, rows):
    column = fragment.valid.nonzero()[1]
    return [rows[column == index].tolist() for index in range(2)]


def advantages(fragment, ratio=1.0):
    """With V(s) = 10 s + 10, and gamma = lambda = 1/2."""
    values, final_obs = (
        10 * arrays[0][:, 0] + 10 for arrays in (fragment.observations, fragment.final_obs)
    )
    ratios = np.full(len(values), ratio, np.float32)
    estimates = gae(fragment, fragment.rewards, values, final_obs, ratios, 0.5, 0.5)
    return [by_env(fragment, arrays) for arrays in estimates]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_advantages_across_endings_time_limits_and_every_autoreset_mode(mode):
    fragment, episodes, _ = collect(mode, steps=7)
    # The deltas are 1 + 20/2 - 10 = 1 for a first step, then 2 + 0 - 20 = -18 at a true ending.
    ended = [1 - 18 / 4, -18]
    # Toward a time limit: 1, then 2 + 30/2 - 20 = -3, then 3 + 40/2 - 30 = -7 on the final state.
    limited = [1 + (-3 - 7 / 4) / 4, -3 - 7 / 4, -7]
    # A fragment's end bootstraps too: 1 + 20/2 - 10.
    (first, second), (_, targets) = advantages(fragment)
    assert first == [*ended, *ended]
    assert second == [*limited, 1]
    assert targets == [limited[0] + 10, limited[1] + 20, limited[2] + 30, 11]
    assert sorted(episodes) == [(3, 2), (3, 2), (6, 3)]
    assert by_env(fragment, fragment.discounted_returns) == [[1, 2.5, 1, 2.5], [1, 2.5, 4.25, 1]]


def test_a_stale_trace_is_weighted_by_the_ratio():
    fragment, _, _ = collect(None, steps=4)
    (first, _), (targets, _) = advantages(fragment, ratio=0.5)
    assert first == [1 - 18 / 8, -18]
    assert targets == [10 + (1 - 18 / 8) / 2, 20 - 18 / 2]


@pytest.mark.parametrize("spread", [0.01, 0.6])
def test_no_td_error_gets_a_weight_above_the_cap(spread):
    """Environment k has one TD error, of 1 at step k, so its advantages are the weights."""
    valid, zeros = np.ones((128, 128), bool), np.zeros(128 * 128, np.float32)
    ends = np.arange(128)[:, None].repeat(128, 1) == 127
    fragment = Fragment(valid, ends, ~valid, *[None] * 7)
    ratios = np.exp(np.random.default_rng(0).normal(0.05 * spread, spread, 128 * 128)).clip(max=2)
    arguments = fragment, np.eye(128).ravel(), zeros, zeros[:0], ratios, 1.0, 0.99
    capped, plain = gae(*arguments)[0], gae(*arguments, caps_traces=False)[0]
    if spread < 0.1:
        assert np.array_equal(capped, plain)
    else:
        assert (capped.max(), plain.max() > 20) == (pytest.approx(2), True)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_complete_episodes_cuts_none(mode):
    fragment, episodes, _ = collect(mode, steps=7, complete=True)
    first, second = by_env(fragment, fragment.rewards)
    assert (first, second) == ([1, 2] * (len(first) // 2), [1, 2, 3] * 2)
    assert sum(length for _, length in episodes) == len(fragment.rewards) >= 7
    assert fragment.final_obs[0].tolist() == [[3], [3]]


def test_a_stale_action_is_weighted_by_the_ratio_to_its_sampler():
    fragment, _, agent = collect(None, steps=2)
    settings = GymConfig(env="x", normalize_advantages=False, gamma=0)
    fresh, metrics = make_batch([fragment], agent, RunningMeanStd(), settings)
    assert metrics["policy/logprob_gap"] < 1e-6

    fragment.logprobs[:] -= np.log([0.25, 5])
    stale, _ = make_batch([fragment], agent, RunningMeanStd(), settings)
    assert (stale.advantages / fresh.advantages).tolist() == pytest.approx([0.25, 2])
    assert torch.equal(stale.proximal_logprobs, fresh.proximal_logprobs)


def test_the_loss():
    agent = ActorCritic(SPEC, CPU)
    autograd = AutogradLoss(agent, None, GymConfig(env="x", entropy_coef=0.1))
    agent.flat.zero_()  # both actions have probability 1/2, and every value is 0
    ratios, gains = torch.tensor([2, 2, 0.5, 0.5]), torch.tensor([1.0, -1, 1, -1])
    actions = torch.zeros(4, 1, dtype=torch.int64)
    batch = Batch([torch.ones(4, 1)], None, actions, (0.5 / ratios).log(), gains, 3 * gains)
    expected = -(1.2 - 2 + 0.5 - 0.8) / 4 + 0.5 * 9 - 0.1 * math.log(2)
    assert autograd.loss(batch)[0].item() == pytest.approx(expected)


@given(st.lists(st.booleans(), min_size=5, max_size=5), st.sampled_from([0.0, 1, 1e4]))
def test_any_mask_gives_finite_gradients_and_legal_actions(mask, scale):
    logits = (scale * torch.tensor([[1.0, -2, 3, -4, 5]])).requires_grad_()
    masks = torch.tensor([mask]).expand(200, -1)
    policy = head([2, 3])(logits.expand(200, -1), masks)
    actions = policy.sample(torch.Generator().manual_seed(0))
    (policy.log_prob(actions) + policy.entropy()).sum().backward()

    assert logits.grad.isfinite().all()
    assert not logits.grad[0][~masks[0]].any()
    for chosen, part in zip(
        torch.cat([actions, policy.mode()]).T, (mask[:2], mask[2:]), strict=True
    ):
        assert all(part[index] or not any(part) for index in chosen)


def test_the_distributions_equal_torchs():
    generator = torch.Generator().manual_seed(0)
    logits, log_std = torch.tensor([[0.0, 1, -1]]).expand(20_000, -1), torch.tensor([0.0, -1, 1])
    reference = torch.distributions
    for ours, theirs in [
        (head([3])(logits, None), reference.Categorical(logits=logits[:, None])),
        (Gaussian(logits, log_std), reference.Normal(logits, log_std.exp())),
    ]:
        actions = ours.sample(generator)
        torch.testing.assert_close(ours.log_prob(actions), theirs.log_prob(actions).sum(1))
        torch.testing.assert_close(ours.entropy(), theirs.entropy().sum(1))
        assert abs(ours.log_prob(actions).mean() + ours.entropy()[0]) < 0.03


def test_adam_equals_torchs_and_does_not_decay_biases():
    ours, theirs = ActorCritic(SPEC, CPU), ActorCritic(SPEC, CPU)
    ours.flat.fill_(1)
    theirs.flat.fill_(1)
    adam = FlatAdam(ours, ours.flat, weight_decay=0.1)
    groups = [{"params": p, "weight_decay": 0.1 if p.dim() > 1 else 0} for p in theirs.parameters()]
    reference = torch.optim.AdamW(groups, 0.01, eps=1e-5)
    generator = torch.Generator().manual_seed(0)
    for _ in range(20):
        adam.gradient.normal_(0, 1e-3, generator=generator)
        for source, target in zip(ours.parameters(), theirs.parameters(), strict=True):
            target.grad = source.grad.clone()
        reference.step()
        adam.step(0.01)
    torch.testing.assert_close(ours.flat, theirs.flat)


def test_running_moments_equal_those_of_all_the_rows():
    rows, moments = (
        5 + 3 * torch.randn(100, 2, generator=torch.Generator().manual_seed(0)),
        RunningMeanStd((2,)),
    )
    for part in rows.split([1, 60, 39]):
        moments.update(part)
    torch.testing.assert_close(moments(rows), (rows - rows.mean(0)) / rows.std(0, correction=0))
