"""Episodes, as coroutines that await `generate(...)`."""

from contextlib import closing, nullcontext

from headrace.config.llm import LLMConfig
from headrace.config.rollout import RolloutConfig
from headrace.llm.data.chat import Chat
from headrace.llm.preflight import ScoringSpec
from headrace.llm.rollout.agent_episode import AgentEpisodes
from headrace.llm.rollout.env_episode import EnvEpisodes
from headrace.llm.rollout.event_loop import SteppedLoop, outside_any_loop
from headrace.llm.rollout.group import Generate, OpenGroup
from headrace.llm.rollout.records import GroupRecorder
from headrace.llm.rollout.scoring import EpisodeScorer
from headrace.llm.types import Trajectory
from headrace.sandbox.pool import ProcessPool


class EpisodeRunner:
    """Runs episodes and scores them. It owns the processes of the user's code."""

    def __init__(
        self,
        llm: LLMConfig,
        rollout: RolloutConfig,
        spec: ScoringSpec,
        chat: Chat,
        warn_s: float,
        stop_tokens: frozenset[int] = frozenset(),
        loop: SteppedLoop | None = None,
    ) -> None:
        """Without a `loop` to share, it makes one of its own."""
        is_own, loop = loop is None, loop or SteppedLoop()
        self._own_loop = closing(loop) if is_own else nullcontext()
        self.loop, self.spec, self.recorder = loop, spec, GroupRecorder(spec, chat)
        self._chat = chat
        self.envs: EnvEpisodes | None = None
        self.agents: AgentEpisodes | None = None
        with outside_any_loop():  # with no processes, the user's code is loaded here
            self.scorer = EpisodeScorer(rollout, spec, chat, loop, warn_s)
            if spec.episodes:
                self.envs = EnvEpisodes(
                    llm, rollout, spec.episodes, chat, loop, warn_s, stop_tokens
                )
            if spec.agent:
                self.agents = AgentEpisodes(
                    llm,
                    rollout,
                    spec.agent,
                    chat,
                    loop,
                    has_rewards=bool(spec.rewards.specs) or llm.algorithm == "distill",
                    stop_tokens=stop_tokens,
                    warn_s=warn_s,
                )

    @property
    def waiting_for(self) -> str:
        """What the episodes are waiting for, when it is not the engine."""
        if self.agents and self.agents.is_working:
            return "agent"
        return "environment" if self.envs and self.envs.waiting else "reward"

    @property
    def pools(self) -> list[ProcessPool]:
        return [self.scorer.pool, *(self.envs.pools if self.envs else [])]

    async def run(self, group: OpenGroup, index: int, generate: Generate) -> Trajectory:
        """Run a group's `index`th episode, and apply the rewards that score one at a time."""
        task = group.task
        trajectory = Trajectory(messages=list(task.messages), prompt_messages=len(task.messages))
        if multi_turn := self.envs or self.agents:
            await multi_turn.run(trajectory, group, index, generate)
        else:
            trajectory.add_turn(await generate(group, task.request, index))
            trajectory.answer = self._chat.answer(trajectory.last_text)
        await self.scorer.score(group, trajectory)
        return trajectory

    def close(self) -> None:
        with outside_any_loop(), self._own_loop, closing(self.scorer):
            if multi_turn := self.envs or self.agents:
                multi_turn.close()
