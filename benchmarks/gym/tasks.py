"""Registers the tasks that Gymnasium lacks, for Headrace and for the peers."""

import gymnasium
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TransformObservation


def cartpole_without_velocities():
    env = CartPoleEnv()
    high = env.observation_space.high[::2]
    return TransformObservation(env, lambda state: state[::2], spaces.Box(-high, high))


gymnasium.register("CartPoleNoVelocity-v0", cartpole_without_velocities, max_episode_steps=500)
gymnasium.register(
    "MinAtarBreakout-v0",
    "minatar.gym:BaseEnv",
    max_episode_steps=10_000,
    kwargs={"game": "breakout", "use_minimal_action_set": True},
)
