"""Episodes that the user's agent runs, by calling the worker's HTTP endpoint."""

import asyncio
import functools
from contextlib import closing
from dataclasses import replace

from headrace.config.llm import LLMConfig
from headrace.config.rollout import RolloutConfig
from headrace.core import clock
from headrace.diagnose.failure import Cause
from headrace.llm.agents.completer import Completer, Exchange
from headrace.llm.agents.plan import AgentPlan
from headrace.llm.agents.processes import Agents
from headrace.llm.agents.session import EpisodeSession
from headrace.llm.agents.types import AGENT, MODEL, AgentResult, Endpoint, RunningAgent
from headrace.llm.data.chat import Chat
from headrace.llm.endpoint.server import EndpointServer
from headrace.llm.endpoint.types import ChatRequest
from headrace.llm.limits import excerpt
from headrace.llm.rollout.event_loop import SteppedLoop
from headrace.llm.rollout.group import Generate, OpenGroup
from headrace.llm.types import Message, RewardResult, Trajectory
from headrace.log import ignoring
from headrace.sandbox.dispatcher import PROCESS_LOST
from headrace.watchdog import heartbeat

_CHECK_EVERY_S = 0.25
_GRACE_S = 2  # for an agent to return once it has had its last reply
_EPISODE_LIMIT = "llm.episode_timeout_s"
_SILENT = "the agent has neither called the model nor returned for"
_ADDED_TEXT = "the chat template has no tool calls, so this is added to the system message:"
_WHEN_FULL = "shorten the conversation, or raise llm.max_episode_tokens"


class AgentEpisodes:
    """Runs the episodes of `llm.agent` or `llm.agent_command`. It owns the endpoint."""

    def __init__(
        self,
        llm: LLMConfig,
        rollout: RolloutConfig,
        plan: AgentPlan,
        chat: Chat,
        loop: SteppedLoop,
        *,
        has_rewards: bool,
        stop_tokens: frozenset[int],
        warn_s: float,
    ) -> None:
        self._llm, self._chat, self._loop, self._stop_tokens = llm, chat, loop, stop_tokens
        self._has_rewards, self._timeout_s = has_rewards, rollout.call_timeout_s
        self._warn_s, self._noted = warn_s, set[str]()
        self._agents = Agents(plan, rollout.reward_processes, rollout.call_timeout_s, warn_s)
        self._server = EndpointServer(MODEL)
        self._sessions: set[EpisodeSession] = set()

    @property
    def max_episodes(self) -> int:
        return self._agents.max_episodes

    @property
    def is_working(self) -> bool:
        """Whether any episode is under way."""
        return bool(self._sessions)

    async def run(
        self, trajectory: Trajectory, group: OpenGroup, index: int, generate: Generate
    ) -> None:
        session, result = await self._attempt(group, index, generate, alone=False)
        if result == PROCESS_LOST:  # alone, only the episode that was at fault fails again
            session, result = await self._attempt(group, index, generate, alone=True)
        _record(trajectory, session.exchanges)
        if session.is_truncated:
            trajectory.finish_reason = "length"
        if isinstance(result, str):
            trajectory.answer = result
        if isinstance(result := self._checked(result, session), RewardResult | Cause):
            trajectory.scores[AGENT] = result
        if isinstance(result, Cause):
            group.incidents |= _failure_note(result)

    def close(self) -> None:
        with closing(self._server):
            self._agents.close()

    async def _attempt(
        self, group: OpenGroup, index: int, generate: Generate, *, alone: bool
    ) -> tuple[EpisodeSession, AgentResult]:
        task = group.task
        completer = Completer(
            self._chat,
            lambda request: generate(group, request, 0),
            task.max_episode_tokens,
            self._stop_tokens,
            fix=_WHEN_FULL,
        )
        defaults = replace(task.request, seed=(*task.request.seed, index))
        on_request = functools.partial(self._note_changes, group)
        session = EpisodeSession(
            completer, defaults, self._llm.max_turns, self._loop.start, on_request
        )
        key = self._server.open(session)
        endpoint = Endpoint(self._server.base_url_for(key), key, MODEL)
        self._sessions.add(session)
        agent = None
        try:
            start = functools.partial(self._agents.start, task.row, endpoint, alone=alone)
            agent = await self._loop.defer(start)
            return session, await self._supervise(agent, session, group)
        except asyncio.CancelledError:
            if agent:
                agent.stop("the episode was cancelled")
            raise
        finally:
            self._server.revoke(key)
            self._sessions.discard(session)
            session.close()

    async def _supervise(
        self, agent: RunningAgent, session: EpisodeSession, group: OpenGroup
    ) -> AgentResult:
        """Wait for the agent's result, and stop it if it hangs. The model's time is no hang."""
        result, began = asyncio.wrap_future(agent.result), clock.now()
        limit_s, has_started = self._llm.episode_timeout_s, False
        while not (await asyncio.wait([result], timeout=_CHECK_EVERY_S))[0]:
            if not has_started:
                began, has_started = clock.now(), agent.has_started
                continue
            silent_s = 0 if session.is_waiting else clock.now() - max(began, session.last_reply_at)
            if is_late := clock.now() - began > limit_s:
                session.stop_answering(f"the episode has had its {limit_s:g} s ({_EPISODE_LIMIT})")
            if is_late and silent_s > _GRACE_S:
                agent.stop(f"the agent did not return in {limit_s:g} s ({_EPISODE_LIMIT})")
                break
            if silent_s > self._timeout_s:
                agent.stop(f"{_SILENT} {self._timeout_s:g} s (rollout.call_timeout_s)")
                break
            if silent_s > self._warn_s and self._is_first("silent"):
                ends = f"it will be ended at {self._timeout_s:g} s (rollout.call_timeout_s)"
                heartbeat.notify(f"{_SILENT} {self._warn_s:g} s; {ends}")
        outcome = await result
        own_s = max(clock.now() - began - session.model_seconds, 0)
        group.agent_times.append((own_s, session.model_seconds))
        return outcome

    def _checked(self, result: AgentResult, session: EpisodeSession) -> AgentResult:
        """The agent's result, or why the episode cannot be trained on."""
        if isinstance(result, Cause):
            return replace(result, message=result.message + self._circumstance(result, session))
        if not session.exchanges:
            fix = "give its client the endpoint's base_url and api_key"
            why = f"its last request was refused: {session.refusal}" if session.refusal else fix
            return Cause("RuntimeError", f"the agent never called the model; {why}")
        if not (self._has_rewards or isinstance(result, RewardResult)):
            fix = "return a number, or set llm.reward to score its answer"
            return Cause("ValueError", f"the agent returned {excerpt(result)}; {fix}")
        return result

    def _circumstance(self, cause: Cause, session: EpisodeSession) -> str:
        """What else the user should know about a failure, to add to its message."""
        if refusal := session.refusal:
            return "" if refusal in cause.message else f"; its last request was refused: {refusal}"
        last = [exchange.reply for exchange in session.exchanges[-1:]]
        if cause.type != "TimeoutError" and last and last[0].finish_reason == "length":
            return f" (after a reply that was cut off at {last[0].completion_tokens} tokens)"
        return ""

    def _note_changes(self, group: OpenGroup, request: ChatRequest) -> None:
        """Say what the run adds to the agent's requests, or changes in them."""
        llm = self._llm
        if request.tools and self._is_first("tools"):
            with ignoring(ValueError, because="the request is refused for it"):
                if text := self._chat.with_tools(request.tools).added_text:
                    group.incidents["added_text"] = f"{_ADDED_TEXT}\n{text}"
        ours = {"temperature": llm.temperature, "top_p": llm.top_p, "top_k": llm.top_k}
        asked = {name: v for name, v in request.sampling.items() if v != ours.get(name, 0)}
        if (request.max_tokens or 0) > llm.max_new_tokens:
            asked["max_tokens"] = request.max_tokens or 0
        if asked and self._is_first("sampling"):
            theirs = ", ".join(f"{name}={value:g}" for name, value in asked.items())
            used = ", ".join(f"llm.{name}={value:g}" for name, value in ours.items())
            group.incidents["agent_sampling"] = (
                f"the agent asks for {theirs}, but the run's sampling settings are used: {used} "
                f"and llm.max_new_tokens={llm.max_new_tokens}"
            )

    def _is_first(self, note: str) -> bool:
        is_first = note not in self._noted
        self._noted.add(note)
        return is_first


def _failure_note(cause: Cause) -> dict[str, str]:
    """An incident for a failed episode. Each type of error is shown once for each place."""
    kind = "/".join(filter(None, ["agent_failed", cause.type, cause.place_and_caller]))
    message = f"an episode is not scored, as its agent failed: {cause}\n{cause.traceback or ''}"
    return {kind: message.rstrip()}


def _record(trajectory: Trajectory, exchanges: list[Exchange]) -> None:
    """Fill in the turns. The messages are the last call's, and other calls are kept apart."""
    if not exchanges:
        return
    *earlier, last = exchanges
    trajectory.turns = [turn for exchange in exchanges for turn in exchange.turns]
    trajectory.messages = messages = [*last.messages, last.reply.message]
    trajectory.answer, trajectory.tools = last.reply.message["content"], last.tools
    is_cut = any(turn.completion.finish_reason == "length" for turn in trajectory.turns)
    trajectory.finish_reason = "length" if is_cut else "stop"
    trajectory.prompt_messages = len(last.messages)
    for exchange in earlier:
        if _continues(messages, exchange):
            trajectory.prompt_messages = min(trajectory.prompt_messages, len(exchange.messages))
        else:
            trajectory.side_calls.append([exchange.messages[-1], exchange.reply.message])
    trajectory.side_calls += [e.corrections for e in exchanges if e.corrections]


def _continues(messages: list[Message], exchange: Exchange) -> bool:
    """Whether a conversation holds the exchange's messages, and then its reply."""
    count, reply = len(exchange.messages), exchange.reply.message
    if messages[:count] != exchange.messages or len(messages) <= count + 1:
        return False
    return bool(messages[count]["content"].strip() == reply["content"].strip())
