"""Small environments with known answers."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import faults


class Counter(gym.Env):
    """Observes its step count, earns it too, and ends after `length` steps."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, by_time_limit=False):
        self.length, self.by_time_limit = length, by_time_limit
        self.buffer = np.zeros(1, np.float32)  # reused, as many real environments do

    def reset(self, *, seed=None, options=None):
        self.buffer[:] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        over = self.buffer[0] == self.length
        limited = self.by_time_limit
        return self.buffer, float(self.buffer[0]), over and not limited, over and limited, {}


def two_counters(mode):
    """Return a counter that terminates after 2 steps, and one that is truncated after 3."""
    makers = [lambda: Counter(2), lambda: Counter(3, by_time_limit=True)]
    if mode is None:
        return [make() for make in makers]
    # Gymnasium's own vector does not copy a final observation before it resets.
    copying = [lambda m=m: gym.wrappers.TransformObservation(m(), np.copy, None) for m in makers]
    return SyncVectorEnv(copying, autoreset_mode=mode)


class Echo(gym.Env):
    """Shows one of two observations, and pays 1 for the action that goes with it."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.shown = [_corner(observation_space, side) for side in (0, 1)]
        self.wanted = [_corner(action_space, side) for side in (0, 1)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return self.shown[self.side], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        miss = np.abs(np.asarray(action, float) - self.wanted[self.side])
        return self.shown[0], float(1 - np.minimum(miss, 1).mean()), True, False, {}


def _corner(space, side):
    match space:
        case spaces.Dict():
            return {key: _corner(part, side) for key, part in space.items()}
        case spaces.Tuple():
            return tuple(_corner(part, side) for part in space)
        case spaces.Box():
            return space.high if side else space.low
        case spaces.Discrete():
            return space.start + side * (space.n - 1)
        case spaces.MultiDiscrete():
            return space.start + side * (space.nvec - 1)
    return np.full(space.shape, side, np.int8)


class Picky(gym.Env):
    """Allows a random third of its actions, raises on any other, and pays for high ones."""

    action_space = spaces.Discrete(9)

    def __init__(self, where="info"):
        self.where = where
        self.observation_space = plain = spaces.Box(-1, 1, (2,))
        if where in ("observations", "position"):
            self.observation_space = spaces.Dict(
                {where: plain, "action_mask": spaces.MultiBinary(9)}
            )
        if where == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show()

    def step(self, action):
        if not self.mask[action]:
            raise ValueError(f"illegal action {action}")
        self.steps += 1
        observation, info = self._show()
        if over := self.steps == 4:
            self.mask[:] = 0  # nothing is legal once it is over
        return observation, action / 8, over, False, info

    def _show(self):
        self.mask = (self.np_random.permutation(9) < 3).astype(np.int8)
        plain = np.zeros(2, np.float32)
        if self.where in ("info", "method"):
            return plain, {"action_mask": self.mask} if self.where == "info" else {}
        return {self.where: plain, "action_mask": self.mask}, {}


def picky_vector(where, mode):
    return SyncVectorEnv([lambda: Picky(where)] * 3, autoreset_mode=mode)


class Faulty(Counter):
    """An environment that fails at its second step as `how` says, if its seed is odd."""

    def __init__(self, how):
        super().__init__()
        self.how, self.odd = how, False

    def reset(self, *, seed=None, options=None):
        self.odd = self.odd if seed is None else seed % 2 == 1
        return super().reset()[0], {"action_mask": [1, 1]}

    def step(self, action):
        observation, reward, *ends, _ = super().step(action)
        how = self.how if self.odd and reward == 2 else None
        match how:
            case "raises":
                raise ZeroDivisionError("the lever snapped")
            case "crashes":
                os.abort()
            case "hangs":
                time.sleep(600)
        observation = observation * np.nan if how == "nan observation" else observation
        info = {"action_mask": [how != "no legal action"] * 2}
        return observation, np.inf if how == "infinite reward" else reward, *ends, info


class MeetsAFault(Counter):
    """An environment that raises the fault named in `folder/fault`, once that file appears."""

    def __init__(self, folder):
        super().__init__()
        self.trigger = Path(folder, "fault")

    def step(self, action):
        if self.trigger.exists():
            faults.Role(self.trigger.read_text(), self.trigger.parent).work()
        return super().step(action)


def faulty_processes(how):
    return AsyncVectorEnv([lambda: Faulty(how)] * 2, context="fork")


def slow_counter():
    return gym.wrappers.TransformReward(Counter(), lambda reward: time.sleep(0.02) or reward)


def rllib_example(actions, size):
    from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv

    return ActionMaskEnv(
        {"action_space": spaces.Discrete(actions), "observation_space": spaces.Box(-1, 1, (size,))}
    )


class Recall(gym.Env):
    """Shows a cue once. After `delay` steps, it pays for the action that the cue named.

    Each cue has two such actions, of which the mask allows one. An illegal action raises.
    """

    observation_space = spaces.Box(0, 1, (3,))
    action_space = spaces.Discrete(4)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self._show()

    def step(self, action):
        if not self.mask[action]:
            raise ValueError(f"illegal action {action}")
        is_over, self.time = self.time == self.delay, self.time + 1
        observation, info = self._show()
        is_success = bool(is_over and action % 2 == self.cue)
        return observation, float(is_success), is_over, False, info | {"is_success": is_success}

    def _show(self):
        self.mask = np.zeros(4, bool)
        self.mask[2 * self.np_random.integers(2, size=2) + [0, 1]] = True
        cue = [self.time == 0 and self.cue == side for side in (0, 1)]
        return np.array([*cue, self.time == self.delay], np.float32), {"action_mask": self.mask}


class Order(gym.Env):
    """Takes an item, a side and an amount, and pays for a high item and an amount of 700."""

    action_space = spaces.Dict(
        amount=spaces.Box(100, 1000, (1,)),
        choice=spaces.Tuple([spaces.Discrete(4, start=1), spaces.Discrete(2)]),
    )

    def __init__(self, where="info"):
        self.where = where
        self.observation_space = plain = spaces.Box(0, 1, (1,))
        if where == "observation":
            masks = spaces.Dict(choice=spaces.Tuple([spaces.MultiBinary(4), spaces.MultiBinary(2)]))
            self.observation_space = spaces.Dict(observation=plain, action_mask=masks)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.items = (self.np_random.permutation(4) < 2).astype(np.int8)
        return self._show()

    def step(self, action):
        item = action["choice"][0]
        assert self.action_space.contains(action), action
        assert self.items[item - 1], "an illegal item"
        reward = (not self.items[item:].any()) - abs(float(action["amount"][0]) - 700) / 450
        observation, info = self._show()
        return observation, reward, True, False, info

    def _show(self):
        plain, mask = np.ones(1, np.float32), {"choice": (self.items, np.ones(2, np.int8))}
        if self.where == "observation":
            return {"observation": plain, "action_mask": mask}, {}
        return plain, {"action_mask": mask}


class Leveled(Counter):
    """Pays its level for its one step, and reports it."""

    def __init__(self, level=0):
        super().__init__(length=1)
        self.level = level

    def raise_level(self, by=1):
        self.level += int(by)
        return self.level

    def process(self):
        return os.getpid()

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        return observation, float(self.level), *ends, {"level": self.level}


def result_of(generator):
    try:
        while True:
            next(generator)
    except StopIteration as finished:
        return finished.value
