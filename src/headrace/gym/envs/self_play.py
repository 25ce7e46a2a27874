"""PettingZoo games as single-agent environments, in which opponents play the other agents."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from headrace.diagnose.failure import Failure, RunError
from headrace.gym.envs.base import Envs, VectorStep, called
from headrace.gym.envs.codec import Observations, SpaceCodec
from headrace.gym.envs.factory import read_mask
from headrace.gym.envs.games import AgentView, Game, as_game
from headrace.gym.envs.infos import numbers_in
from headrace.gym.envs.spaces import Array
from headrace.watchdog import heartbeat

OUTCOMES = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1}
_MOST_MOVES_WITHOUT_A_TURN = 100_000


class ActionSampler(Protocol):
    """Chooses the actions for a batch of observations."""

    codec: SpaceCodec
    state_size: int
    """The length of the recurrent state, or 0."""

    def seed(self, seed: int) -> None: ...

    def act(
        self, observations: Observations, masks: Array | None, states: Array, *, deterministic: bool
    ) -> tuple[Array, Array]:
        """Return the sampled actions and their logprobs, and advance `states` in place."""


@dataclass
class _Match:
    """The current episode of one game."""

    game: Game
    agent: Any = None
    """The agent that the policy plays."""
    opponent: int = 0
    plays_to_the_end: bool = False
    reported: float = 0.0
    """How much of that agent's total reward earlier steps have returned."""
    actions: dict[Any, Any] = field(default_factory=dict)
    states: dict[Any, Array] = field(default_factory=dict)
    """The recurrent state of each other agent."""

    @property
    def is_over(self) -> bool:
        return not self.game.acting or (self.agent in self.game.ended and not self.plays_to_the_end)

    @property
    def awaits_policy(self) -> bool:
        return self.agent in self.game.acting and self.agent not in self.actions


class GameEnvs(Envs):
    """Games in which the policy plays one agent, and one of `opponents` plays all the others.

    A step lasts from one of that agent's turns to its next, and has the rewards in between. The
    agent and the opponent are chosen anew for each episode.
    """

    plays_to_the_end = False
    """Whether the others play on once the policy's agent has ended, for the final outcome."""

    def __init__(
        self, codec: SpaceCodec, envs: list[Any], opponents: Sequence[ActionSampler]
    ) -> None:
        super().__init__(codec, len(envs), envs)
        self._matches = [_Match(as_game(env)) for env in envs]
        self._opponents = opponents
        self._rng = np.random.default_rng(0)

    def reset(self, seed: int | None = None) -> None:
        if seed is not None:
            self._seed, self._rng = seed, np.random.default_rng(seed)
        for index in range(self.count):
            self._begin(index, None if seed is None else seed + index)
        self._play_opponents(range(self.count))
        self._gather()

    def step(self, actions: Array, active: Array) -> VectorStep:
        valid, given = active & self.live, self.codec.actions.to_envs(actions)
        for index in (playing := valid.nonzero()[0].tolist()):
            match = self._matches[index]
            match.actions[match.agent] = given[index]
        self._play_opponents(playing)
        rewards = np.zeros(self.count)
        terminated, truncated = np.zeros((2, self.count), bool)
        final_obs, ended = {}, {}
        for index in active.nonzero()[0].tolist():
            match = self._matches[index]
            total = match.game.totals[match.agent]
            rewards[index], match.reported = total - match.reported, total
            if match.is_over:
                last = match.game.ended.get(match.agent) or AgentView(None, {}, True)
                if valid[index] and not last.terminated:
                    truncated[index], final_obs[index] = True, self.codec.stack([last.observation])
                terminated[index] = valid[index] and last.terminated
                outcome = match.game.outcome(match.agent)
                rates = {name: float(outcome == value) for name, value in OUTCOMES.items()}
                ended[index], self.on_frame = rates | numbers_in(last.info), None
                self._begin(index, None)
        self._play_opponents(list(ended))
        self._gather()
        return VectorStep(valid, rewards, terminated, truncated, final_obs, ended)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        envs = [match.game.env for match in self._matches]
        owners = [env if hasattr(env, name) else env.unwrapped for env in envs]
        return [called(getattr(owner, name), args, kwargs) for owner in owners]

    def close(self) -> None:
        for match in self._matches:
            match.game.env.close()

    def _begin(self, index: int, seed: int | None) -> None:
        game = self._matches[index].game
        heartbeat.set_context(f"{self.name(index)} was being reset")
        game.reset(seed)
        if self.on_frame:
            self.on_frame(game.env)
        # An evaluation's seeds are consecutive, so it plays each agent equally often.
        turn = int(self._rng.integers(len(game.agents))) if seed is None else seed
        opponent = int(self._rng.integers(len(self._opponents)))
        agent = game.agents[turn % len(game.agents)]
        self._matches[index] = _Match(game, agent, opponent, self.plays_to_the_end)

    def _play_opponents(self, indices: Sequence[int]) -> None:
        """Play these games until the policy must act, or its episode is over."""
        matches = self._matches
        for _ in range(_MOST_MOVES_WITHOUT_A_TURN):
            indices = [i for i in indices if not (matches[i].is_over or matches[i].awaits_policy)]
            if not indices:
                return
            turns: dict[int, list[tuple[int, Any]]] = defaultdict(list)
            for index in indices:
                match = matches[index]
                others = [agent for agent in match.game.acting if agent != match.agent]
                turns[match.opponent] += [(index, agent) for agent in others]
            for opponent, own in turns.items():
                if own:
                    self._choose(self._opponents[opponent], own)
            for index in indices:
                match = matches[index]
                actions, match.actions = match.actions, {}
                heartbeat.set_context(f"{self.name(index)} was last given the actions {actions}")
                match.game.play({agent: actions[agent] for agent in match.game.acting})
                if self.on_frame:
                    self.on_frame(match.game.env)
        summary = f"{self.name(indices[0])} does not give {matches[indices[0]].agent!r} its turn"
        raise RunError(Failure("environment", summary, fix="give the game a limit on its moves"))

    def _choose(self, opponent: ActionSampler, turns: list[tuple[int, Any]]) -> None:
        matches = [(self._matches[index], agent) for index, agent in turns]
        views = [match.game.acting[agent] for match, agent in matches]
        blank = np.zeros(opponent.state_size, np.float32)
        states = np.array([match.states.get(agent, blank) for match, agent in matches])
        observations = opponent.codec.stack([view.observation for view in views])
        masks = self._masks(views)
        if masks is not None and not (legal := self.codec.actions.has_legal_action(masks)).all():
            index, agent = turns[legal.argmin()]
            summary = f"{self.name(index)} has no legal action for {agent!r}, which has not ended"
            fix = "end the agent's episode there, or keep an action such as a pass legal"
            raise RunError(Failure("environment", summary, fix=fix))
        actions, _ = opponent.act(observations, masks, states, deterministic=False)
        given = opponent.codec.actions.to_envs(actions)
        for (match, agent), action, state in zip(matches, given, states, strict=True):
            match.actions[agent], match.states[agent] = action, state

    def _masks(self, views: list[AgentView]) -> Array | None:
        if not (source := self.codec.mask_source):
            return None
        masks = [read_mask(None, source, view.observation, view.info) for view in views]
        return self.codec.actions.stack_masks(masks)

    def _gather(self) -> None:
        """A game that ended before the policy's first turn is not live, and shows zeros."""
        heartbeat.set_context("")
        codec, self.live = self.codec, np.array([not match.is_over for match in self._matches])
        self.observations = [np.zeros((self.count, *x.shape), x.dtype) for x in codec.leaves]
        if codec.mask_source:
            self.masks = np.ones((self.count, codec.actions.options), bool)
        if views := [m.game.acting[m.agent] for m in self._matches if not m.is_over]:
            stacked = codec.stack([view.observation for view in views])
            for leaf, rows in zip(self.observations, stacked, strict=True):
                leaf[self.live] = rows
            if self.masks is not None:
                self.masks[self.live] = self._masks(views)
