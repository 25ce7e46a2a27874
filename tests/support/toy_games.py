"""Small PettingZoo games with known answers."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Scripted(AECEnv):
    """Agents take the turns in `turns`. Each observes the turn's number, and turn n pays n to "a".

    It costs "b" the same.
    """

    metadata = {}  # noqa: RUF012

    def __init__(self, turns="abab", by_time_limit=False):
        self.possible_agents, self.turns, self.by_time_limit = ["a", "b"], turns, by_time_limit

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.turn], np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.turn, self.agent_selection = ["a", "b"], 0, self.turns[0]
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = (dict.fromkeys("ab", False) for _ in range(2))
        self.infos = {agent: {"is_a": agent == "a"} for agent in "ab"}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self.turn += 1
        self._cumulative_rewards[agent], self.rewards = 0, {"a": self.turn, "b": -self.turn}
        self._accumulate_rewards()
        if self.turn < len(self.turns):
            self.agent_selection = self.turns[self.turn]
        else:
            (self.truncations if self.by_time_limit else self.terminations).update(a=True, b=True)


class HighCard(ParallelEnv):
    """Both agents play one of the three cards that their masks allow, twice. The higher wins."""

    metadata = {}  # noqa: RUF012

    def __init__(self, cards=(6, 6)):
        self.possible_agents = ["north", "south"]
        self.cards = dict(zip(self.possible_agents, cards, strict=True))
        self.rng, self.prize = np.random.default_rng(), 1

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(self.cards[agent])

    def set_prize(self, prize):
        self.prize = prize

    def reset(self, seed=None, options=None):
        self.agents, self.round = list(self.possible_agents), 0
        return self._deal()

    def step(self, actions):
        assert all(self.hand[card] for card in actions.values()), "an illegal card"
        lead = self.prize * float(np.sign(actions["north"] - actions["south"]))
        self.round += 1
        observations, infos = self._deal()
        over, limited = (dict.fromkeys(self.agents, x) for x in (self.round == 2, False))
        self.agents = self.agents if self.round < 2 else []
        return observations, {"north": lead, "south": -lead}, over, limited, infos

    def _deal(self):
        self.hand = self.rng.permutation(6) < 3
        infos = {agent: {"action_mask": self.hand} for agent in self.agents}
        return dict.fromkeys(self.agents, self.round), infos
