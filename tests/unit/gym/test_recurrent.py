"""The learner's recurrent states, against an agent that is stepped one observation at a time."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import toy_envs
from headrace.config.gym import GymConfig
from headrace.gym.envs.codec import SpaceCodec
from headrace.gym.envs.vector import SerialEnvs, VectorEnvs
from headrace.gym.models.actor_critic import ActorCritic, ModelSpec
from headrace.gym.models.normalise import RunningMeanStd
from headrace.gym.ppo.batch import make_batch
from headrace.gym.rollout.runner import EnvRunner
from headrace.gym.rollout.sampler import make_sampler
from headrace.runtime.distributed import ProcessGroup

CODEC = SpaceCodec(toy_envs.Counter.observation_space, toy_envs.Counter.action_space, None)
LENGTHS = [(2, False), (7, True), (6, True), (30, False)]  # and whether a time limit ends it


def agent_of(kind, seed):
    agent = ActorCritic(ModelSpec(CODEC, [5], "tanh", False, None, kind), torch.device("cpu"))
    agent.flat.normal_(0, 0.4, generator=torch.Generator().manual_seed(seed))
    return agent


def fragments_of(agent, mode):
    def maker(arguments):
        copy = gymnasium.wrappers.TransformObservation
        return lambda: copy(toy_envs.Counter(*arguments), np.copy, None)

    makers = list(map(maker, LENGTHS))
    envs = (
        VectorEnvs(CODEC, SyncVectorEnv(makers, autoreset_mode=mode))
        if mode
        else SerialEnvs(CODEC, [make() for make in makers])
    )
    runner = EnvRunner(envs, make_sampler(agent))
    runner.reset(0)
    return [toy_envs.result_of(runner.collect(steps, 1, False)) for steps in (28, 20, 44)]


@torch.no_grad()
def stepped(agent, observations, state=None):
    """Return both actions' logprobs and the value after these observations, by torch's RNN."""
    network, inputs = agent.network, torch.tensor(observations, dtype=torch.float32)[None, :, None]
    state = torch.zeros(agent.state_size) if state is None else torch.from_numpy(state)
    parts = (network.policy_memory, network.policy), (network.value_memory, network.value)
    logits, value = (
        mlp(torch.cat([inputs[0, -1], memory(inputs, before[None])[0][0, -1]]))
        for (memory, mlp), before in zip(parts, state.chunk(2), strict=True)
    )
    return logits.log_softmax(0).tolist(), float(value)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(("kind", "length"), [("lstm", 3), ("gru", 64)])
def test_states_across_fragments_resets_and_time_limits(kind, length, mode):
    fragments = fragments_of(agent := agent_of(kind, 0), mode)
    gym = GymConfig(env="x", gamma=1, gae_lambda=0, sequence_length=length)
    batch, metrics = make_batch(fragments, agent, RunningMeanStd(), gym)
    assert metrics["policy/logprob_gap"] < 1e-5

    # A counter observes its step count, so an observation says what its whole episode has shown.
    times = batch.inputs[0][:, 0].int().tolist()
    ended = np.concatenate([fragment.terminated[fragment.valid] for fragment in fragments])
    for row, time in enumerate(times):
        logprob = stepped(agent, range(time + 1))[0][batch.actions[row, 0]]
        assert batch.proximal_logprobs[row].item() == pytest.approx(logprob, abs=1e-5)
        target = time + 1 + (0 if ended[row] else stepped(agent, range(time + 2))[1])
        assert batch.value_targets[row].item() == pytest.approx(target, abs=1e-3)

    seen = []
    for rank in range(2):
        for which, _ in batch.minibatches(
            3, torch.Generator().manual_seed(0), ProcessGroup(rank, 2)
        ):
            part = batch.select(which)
            pi, _ = agent(part.inputs, None, part.sequences)
            torch.testing.assert_close(pi.log_prob(part.actions), part.proximal_logprobs)
            assert part.sequences.rows.shape[1] <= length
            seen += batch.rows_of(which).tolist()
    assert sorted(seen) == list(range(len(times)))


def test_stale_weights_give_only_a_fragments_first_state():
    fragment, newer = fragments_of(agent_of("lstm", 0), None)[1], agent_of("lstm", 1)
    batch, _ = make_batch(
        [fragment], newer, RunningMeanStd(), GymConfig(env="x", sequence_length=2)
    )
    # The last counter is at steps 7 to 11 of its episode.
    logprobs, _ = stepped(newer, range(7, 12), fragment.states[3])
    wanted = logprobs[batch.actions[-1, 0]]
    assert batch.proximal_logprobs[-1].item() == pytest.approx(wanted, abs=1e-5)
