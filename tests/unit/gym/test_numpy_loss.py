"""The hand-written gradient and the NumPy sampler, against torch."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from headrace.config.gym import GymConfig
from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec
from headrace.gym.ppo.adam import FlatAdam
from headrace.gym.ppo.batch import Batch
from headrace.gym.ppo.loss import AutogradLoss
from headrace.gym.ppo.numpy_loss import NumpyLoss
from headrace.gym.rollout.sampler import NumpySampler, make_sampler

OBSERVED = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 0]), spaces.Box(-1, 1, (2, 2))])
ACTED = [
    spaces.Discrete(3),
    spaces.MultiDiscrete([3, 3]),
    spaces.MultiDiscrete([2, 4, 1]),
    spaces.MultiBinary(3),
    spaces.Box(-1, 1, (1,)),
    spaces.Box(0, 9, (2, 2)),
    spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(4), c=spaces.MultiBinary(1)),
]
NETWORKS = [([8, 8], "tanh"), ([5, 7, 3], "relu"), ([6], "elu"), ([4, 6], "silu"), ([], "tanh")]
cases = pytest.mark.parametrize(
    ("acted", "network"),
    [(acted, NETWORKS[0]) for acted in ACTED] + [(ACTED[-1], each) for each in NETWORKS[1:]],
    ids=str,
)


def random_agent(acted, network, rows, observed=OBSERVED):
    """Return an agent, a sampler from before its weights changed, observations and masks."""
    codec = SpaceCodec(observed, acted, None)
    agent = ActorCritic(ModelSpec(codec, *network, True, None), torch.device("cpu"))
    sampler = make_sampler(agent)
    agent.flat.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
    observed.seed(0)
    observations = codec.stack([observed.sample() for _ in range(rows)])
    agent.update_normalisers(observations)
    masks = None
    if choices := codec.actions.choices:
        masks = np.random.default_rng(0).random((rows, sum(choices))) < 0.6
        masks[:, np.cumsum(choices) - 1] = True
    return agent, sampler, observations, masks


@cases
@pytest.mark.parametrize("entropy_coef", [0, 0.3])
def test_the_gradient_equals_autograds(acted, network, entropy_coef):
    check_gradient(acted, network, entropy_coef, OBSERVED)


@pytest.mark.parametrize("observed", [spaces.Discrete(99, start=3), spaces.MultiDiscrete([200, 2])])
def test_the_gradient_for_wide_one_hots(observed):
    check_gradient(ACTED[0], NETWORKS[0], 0.1, observed)


def check_gradient(acted, network, entropy_coef, observed):
    agent, _, observations, masks = random_agent(acted, network, 600, observed)
    generator, inputs = torch.Generator().manual_seed(0), agent.encode(observations)
    legal = None if masks is None else torch.from_numpy(masks)
    with torch.no_grad():
        pi, values = agent(inputs, legal)
        logprobs, entropy = pi.log_prob(actions := pi.sample(generator)), pi.entropy().mean()
    shift, advantages, targets = torch.randn(3, 600, generator=generator)
    batch = Batch(inputs, legal, actions, logprobs + 0.3 * shift, advantages, targets)
    gym = GymConfig(env="x", entropy_coef=entropy_coef, value_coef=0.7)
    gradient = FlatAdam(agent, agent.flat, 0).gradient
    ours, theirs = NumpyLoss(agent, gym), AutogradLoss(agent, gradient, gym)

    for size, share in [(64, 1.0), (1, 0.25), (101, 0.5)]:
        which = torch.randperm(600, generator=generator)[:size]
        expected = *theirs.backward(batch, which, share), gradient.clone()
        gradient.fill_(np.nan)  # so that every entry must be written
        for found, wanted in zip(
            (*ours.backward(batch, which, share), gradient), expected, strict=True
        ):
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=2e-5)
    assert (abs(expected[1]) > 0.25).sum() > 10  # so the clip was at work

    found = ours.evaluate(inputs[0].numpy(), masks, actions.numpy())
    for one, wanted in zip(found, (logprobs, entropy, values), strict=True):
        np.testing.assert_allclose(one, wanted, rtol=1e-4, atol=1e-4)


@cases
def test_the_sampler_draws_from_the_agents_policy(acted, network):
    agent, sampler, rows, masks = random_agent(acted, network, 3000)
    assert isinstance(sampler, NumpySampler)
    actions, logprobs = map(torch.from_numpy, sampler.act(rows, masks, None, deterministic=False))
    policy = agent.distribution(rows, masks)
    torch.testing.assert_close(logprobs, policy.log_prob(actions), atol=1e-4, rtol=1e-4)
    assert abs(logprobs.mean() + policy.entropy().mean()) < 0.08
    best = torch.from_numpy(sampler.act(rows, masks, None, deterministic=True)[0])
    torch.testing.assert_close(best, policy.mode(), atol=1e-4, rtol=1e-4)
