"""One interface for PettingZoo's turn-based and parallel environments."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from headrace.gym.envs.base import as_number


class AgentView(NamedTuple):
    """What an agent is shown, at its turn or at its end."""

    observation: Any
    info: dict[str, Any]
    terminated: bool = False


class Game(ABC):
    """A PettingZoo environment, which `play` takes from one set of decisions to the next."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.agents: list[Any] = list(env.possible_agents)
        self.acting: dict[Any, AgentView] = {}
        """The agents that must act now. There are none once the game is over."""
        self.ended: dict[Any, AgentView] = {}
        self.totals: dict[Any, float] = {}
        """The sum of each agent's rewards so far."""

    def reset(self, seed: int | None) -> None:
        self.ended, self.totals = {}, dict.fromkeys(self.agents, 0.0)
        self._reset(seed)

    def outcome(self, agent: Any) -> int:
        """Return 1 if the agent has earned more than the others on average, -1 if less, or 0."""
        lead = sum(self.totals[agent] - total for total in self.totals.values())
        return (lead > 0) - (lead < 0)

    @abstractmethod
    def play(self, actions: dict[Any, Any]) -> None:
        """Take the action of each acting agent."""

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...


class _TurnBased(Game):
    def play(self, actions: dict[Any, Any]) -> None:
        self.env.step(*actions.values())
        self._find_turn()

    def _reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._find_turn()

    def _find_turn(self) -> None:
        env, self.acting = self.env, {}
        while env.agents and not self.acting:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                self.acting = {agent: AgentView(observation, info)}
            elif agent in self.ended:
                raise ValueError(f"step(None) did not remove {agent!r}, which has ended")
            else:
                self.ended[agent] = AgentView(observation, info, bool(terminated))
                env.step(None)
            self.totals[agent] += as_number(reward)


class _Parallel(Game):
    def play(self, actions: dict[Any, Any]) -> None:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        for agent, reward in rewards.items():
            self.totals[agent] += as_number(reward)
        for agent, before in self.acting.items():
            is_cut = truncations.get(agent) and not terminations.get(agent)
            if is_cut or terminations.get(agent) or agent not in self.env.agents:
                last = observations.get(agent, before.observation)
                self.ended[agent] = AgentView(last, infos.get(agent, {}), not is_cut)
        self._find_turns(observations, infos)

    def _reset(self, seed: int | None) -> None:
        self._find_turns(*self.env.reset(seed=seed))

    def _find_turns(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> None:
        self.acting = {
            agent: AgentView(observations[agent], infos.get(agent, {}))
            for agent in self.env.agents
            if agent not in self.ended
        }


def as_game(env: Any) -> Game:
    import pettingzoo

    return _TurnBased(env) if isinstance(env, pettingzoo.AECEnv) else _Parallel(env)
